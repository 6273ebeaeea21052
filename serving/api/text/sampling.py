"""The fields that say how to generate, under vLLM's names. The engine checks their ranges."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

from msgspec import Meta

from npu.generation.requests import Sampling
from serving.api.text.fields import Fields

MAX_BIASED_TOKENS = 300


class SamplingFields(Fields, kw_only=True):
    neutral: ClassVar[Mapping[str, Sequence[object]]] = {
        "bad_words": [[]],
        "best_of": [1],
        "include_stop_str_in_output": [False],
        "length_penalty": [1],
        "priority": [0],
        "skip_special_tokens": [True],
        "spaces_between_special_tokens": [True],
        "stop_token_ids": [[]],
        "use_beam_search": [False],
    }

    # The default of OpenAI's completions, and of Triton's vLLM backend.
    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Annotated[dict[int, float], Meta(max_length=MAX_BIASED_TOKENS)] | None = None
    seed: int | None = None
    stop: str | list[str] = ""
    ignore_eos: bool = False
    cache_salt: str = ""

    def sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias or {},
            seed=self.seed,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            ignore_eos=self.ignore_eos,
        )
