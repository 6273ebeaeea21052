"""What a caller asks of the generation engine, and what it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen, and when to stop. A setting that is None is the model's own.

    Without `max_tokens`, the text may fill the context. `logprobs` asks for the log probability of
    each token, and of that many of the likeliest. `prompt_logprobs` asks the same for the prompt.
    """

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None


@dataclass(frozen=True)
class GenerationRequest:
    """A cached prefix is reused only by requests of the same `cache_scope`."""

    prompt: tuple[int, ...]
    sampling: Sampling = field(default_factory=Sampling)
    cache_scope: bytes = b""


class Logprobs(NamedTuple):
    """Of one token, under the model's own distribution. `top` has the likeliest, best first."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Delta:
    """What a sequence has gained. Only its last one has a `finish_reason`.

    `text` may lag behind `tokens`, since part of a character or of a stop string is held back.
    The first one has the `prompt_logprobs`, from the prompt's second token on, if they were asked
    for. `cached_tokens` is how much of the prompt was reused.
    """

    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[Logprobs, ...] = ()
    prompt_logprobs: tuple[Logprobs, ...] = ()
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
