"""`/v1/embeddings`."""

import base64
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web

from npu.errors import InputError
from npu.isa.dtypes import Array
from npu.tasks.text.encoder import RowOptions
from npu.tokenising.batches import BatchTokeniser, Tokens
from serving.api.converter import INLINE_TEXT_BYTES, steps
from serving.api.http.call import HttpCall
from serving.api.tasks.answers import hold_values, listing, usage
from serving.api.tasks.inputs import TextRequest, read_request, tokenised
from serving.api.text.fields import invalid
from serving.api.text.prompts import naming_fields
from serving.models.served import ServedModel
from serving.tasks.text import Embedding
from serving.tasks.tokenising import LengthLimit, check_count, check_total

_FORMS = "expected a text, a list of texts, a list of token ids or a list of such lists"
_OWN_TOKENISER = (
    "send text, or use the model's own tokeniser. "
    "LangChain's OpenAIEmbeddings needs check_embedding_ctx_length=False"
)


class _Request(TextRequest, kw_only=True):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    normalize: bool | None = None


async def embed(model: ServedModel, call: HttpCall) -> web.StreamResponse:
    task = model.task_of(Embedding, "embed text")
    request = await read_request(_Request, call)
    if (width := request.dimensions or task.width) > task.width:
        raise invalid("dimensions", f"expected 1 to {task.width}, got {width}")
    given = request.input
    inputs = [given] if isinstance(given, str) or (given and type(given[0]) is int) else given
    with naming_fields("input"):
        check_count(len(inputs))
    hold_values(call, len(inputs), width, "input")
    if texts := [each for each in inputs if isinstance(each, str)]:
        if len(texts) < len(inputs):
            raise invalid("input", _FORMS)
        tokens = await tokenised(task, call, request, texts, "input")
        unpooled = await task.unpooled_tokens(request.prompt(task))
    else:
        if request.prompt_name is not None:
            raise invalid("prompt_name", "a prompt needs text, not token ids")
        limit, tokeniser = request.limit(task), task.tokenising.tokeniser
        is_long, unpooled = len(call.body) > INLINE_TEXT_BYTES, 0
        with naming_fields("input"):
            tokens = await call.convert(is_long, _checked_ids, inputs, limit, tokeniser)
    activation = {None: None, True: "normalise", False: "raw"}[request.normalize]
    rows = await task.rows(tokens, RowOptions(request.dimensions, activation, unpooled))
    written = _base64 if request.encoding_format == "base64" else lambda row: row.tolist()
    data = (
        {"object": "embedding", "index": n, "embedding": written(x)} for n, x in enumerate(rows)
    )
    fields = {"object": "list", "model": model.name, "usage": usage(tokens)}
    return await listing(call, fields, "data", data, rows.size)


def _base64(row: Array) -> str:
    return base64.b64encode(row.astype("<f4").tobytes()).decode()


def _checked_ids(inputs: list[Any], limit: LengthLimit, tokeniser: BatchTokeniser) -> list[Tokens]:
    """They have their special tokens already, which tells them from another tokeniser's."""
    tokens, total = [], 0
    vocabulary, around = tokeniser.vocabulary, tokeniser.around_text
    for number, each in enumerate(steps(inputs)):
        try:
            ids = msgspec.convert(each, list[int])
        except msgspec.ValidationError:
            raise InputError(_FORMS) from None
        if not ids:
            raise InputError(f"input {number} has no tokens")
        if not 0 <= min(ids) <= max(ids) < vocabulary:
            raise InputError(
                f"input {number} has the token id {min(ids) if min(ids) < 0 else max(ids)}, but "
                f"the model's are 0 to {vocabulary - 1}; {_OWN_TOKENISER}"
            )
        if (leading := _leading_count(ids, around)) is None:
            raise InputError(
                f"input {number} lacks the special tokens {around} that the model has around a "
                f"text; {_OWN_TOKENISER}"
            )
        if (excess := len(ids) - limit.tokens) > 0:
            if not limit.cut:
                raise limit.refusal(number)
            limit.check_room(len(around))
            start = leading if limit.cut == "left" else limit.tokens - len(around) + leading
            ids = ids[:start] + ids[start + excess :]
        check_total(total := total + len(ids))
        tokens.append(Tokens(ids, [0] * len(ids)))
    return tokens


def _leading_count(ids: list[int], around: list[int]) -> int | None:
    """How many of `around` they start with, if they end with the rest."""
    inner = len(ids) - len(around)
    counts = range(len(around) + 1) if inner >= 0 else ()
    return next((n for n in counts if ids[:n] + ids[n + inner :] == around), None)
