"""The fields that both kinds of completion have."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import Meta

from npu.generation.requests import GenerationRequest, Sampling
from npu.generation.settings import MAX_LOGPROBS
from serving.api.converter import INLINE_TEXT_BYTES
from serving.api.http.call import HttpCall
from serving.api.text.fields import Fields, hold_parsed, invalid, parse_object, read_fields
from serving.api.text.sampling import SamplingFields
from serving.dataplane.call import Call

MAX_CHOICES = 128
# Of all the choices together. Each echoed log probability counts as one more token.
MAX_PROMPT_TOKENS = 2**20
_LOGPROB_BYTES = 128

TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(Fields):
    neutral: ClassVar[Mapping[str, Sequence[object]]] = {"include_obfuscation": [False]}

    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's.


class Options(SamplingFields, kw_only=True):
    neutral: ClassVar[Mapping[str, Sequence[object]]] = {
        **SamplingFields.neutral,
        "response_format": [{"type": "text"}],
        "return_token_ids": [False],
    }
    labels: ClassVar[Sequence[str]] = ("metadata", "prompt_cache_key", "safety_identifier", "user")

    model: str
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: dict[str, Any] | None = None

    def streaming(self) -> StreamOptions | None:
        options = read_fields(StreamOptions, self.stream_options or {}, "stream_options.")
        return options if self.stream else None

    def requests(
        self, call: Call, prompts: Sequence[tuple[int, ...]], sampling: Sampling
    ) -> list[GenerationRequest]:
        """`n` for each prompt in turn. They have successive seeds, or they would all be alike."""
        tokens = self.n * sum(map(len, prompts))
        logprobs = (
            0 if sampling.prompt_logprobs is None else tokens * (1 + sampling.prompt_logprobs)
        )
        if tokens + logprobs > MAX_PROMPT_TOKENS:
            raise invalid(
                "logprobs" if tokens <= MAX_PROMPT_TOKENS else "n",
                f"expected at most {MAX_PROMPT_TOKENS} prompt tokens and echoed log probabilities "
                f"in all the choices, got {tokens + logprobs}",
            )
        call.hold(call.held_bytes + _LOGPROB_BYTES * logprobs)
        scope, seed = call.cache_scope(self.cache_salt), sampling.seed
        seeds = [None if seed is None else (seed + offset) % 2**64 for offset in range(self.n)]
        samplings = [replace(sampling, seed=each) for each in seeds]
        return [GenerationRequest(prompt, each, scope) for prompt in prompts for each in samplings]


_Options = TypeVar("_Options", bound=Options)


async def read_body(call: HttpCall, kind: type[_Options]) -> _Options:
    body = call.body
    hold_parsed(call, len(body))
    return await call.convert(
        len(body) > INLINE_TEXT_BYTES, lambda: read_fields(kind, parse_object(body))
    )
