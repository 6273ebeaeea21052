"""What the text tasks' requests share: prompts, truncation and the limits on their inputs."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Protocol, TypeVar

from msgspec import Meta

from npu.errors import InputError, quoted
from npu.tasks.scores import activation_for
from npu.tokenising.batches import Side, Text, Tokens
from serving.api.converter import INLINE_TEXT_BYTES
from serving.api.http.call import HttpCall
from serving.api.text.fields import Fields, hold_parsed, invalid, parse_object, read_fields
from serving.api.text.prompts import naming_fields
from serving.tasks.text import TextTask
from serving.tasks.tokenising import MAX_REQUEST_TOKENS, LengthLimit

_Fields = TypeVar("_Fields", bound=Fields)

_ADVICE = 'shorten it, or send "truncate": true'
# An id and a type id in lists: two pointers, and an integer object.
_TOKEN_BYTES = 48


class TextRequest(Fields, kw_only=True):
    """`truncate_prompt_tokens` and `truncation_side` are vLLM's. The others are TEI's."""

    truncate: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Side | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None
    prompt_name: str | None = None

    neutral: ClassVar = {"priority": [0], "add_special_tokens": [True]}
    labels: ClassVar = ("model", "user")

    def limit(self, task: TextTask) -> LengthLimit:
        most, asked = task.max_length, self.truncate_prompt_tokens
        if asked is None and not self.truncate:
            return LengthLimit(most, None, _ADVICE)
        if asked is not None and (not asked or asked > most):
            raise invalid("truncate_prompt_tokens", f"expected -1, or 1 to {most}, got {asked}")
        if self.truncate is False:
            raise invalid("truncate", "false contradicts truncate_prompt_tokens")
        sides = {each.lower() for each in (self.truncation_side, self.truncation_direction) if each}
        if len(sides) > 1:
            raise invalid("truncation_side", "it contradicts truncation_direction")
        is_left = "left" in (sides or {task.truncation_side})
        return LengthLimit(asked if asked and asked > 0 else most, "left" if is_left else "right")

    def prompt(self, task: TextTask) -> str:
        if self.prompt_name is None:
            return task.text.default_prompt
        if self.prompt_name not in (prompts := task.text.prompts):
            known = ", ".join(map(quoted, prompts)) or "none"
            raise invalid("prompt_name", f"the model has {known}, not {quoted(self.prompt_name)}")
        return prompts[self.prompt_name]


class ScoreRequest(TextRequest, kw_only=True):
    """Both of these choose whether scores are logits. The first is vLLM's, and the second TEI's."""

    use_activation: bool | None = None
    raw_scores: bool | None = None


class _Scoring(Protocol):
    use_activation: bool | None
    raw_scores: bool | None


def chosen_activation(request: _Scoring, own: str, label_count: int) -> str:
    """If the model's `own` is none, and one is asked for, it is the usual one."""
    if request.use_activation is request.raw_scores is None:
        return own
    if request.use_activation is request.raw_scores:
        raise invalid("raw_scores", "it contradicts use_activation")
    if request.raw_scores or request.use_activation is False:
        return "raw"
    return activation_for(None, label_count) if own == "raw" else own


async def read_request(kind: type[_Fields], call: HttpCall) -> _Fields:
    hold_parsed(call, len(call.body))
    is_long = len(call.body) > INLINE_TEXT_BYTES
    return await call.convert(is_long, lambda: read_fields(kind, parse_object(call.body)))


async def tokenised(
    task: TextTask, call: HttpCall, request: TextRequest, texts: Sequence[Text], param: str
) -> list[Tokens]:
    limit, prompt = request.limit(task), request.prompt(task)
    with naming_fields(param):
        # A query, or a prompt, is tokenised again for each text, so the body's size is no bound.
        most_tokens = min(len(texts) * limit.tokens, MAX_REQUEST_TOKENS + limit.tokens)
        call.hold(call.held_bytes + most_tokens * _TOKEN_BYTES)
        tokens = await task.tokenising.tokenise(texts, limit, prompt)
        if empty := [number for number, each in enumerate(tokens) if not each.ids]:
            raise InputError(f"input {empty[0]} has no tokens")
        return tokens
