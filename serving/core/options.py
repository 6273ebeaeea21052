"""How a model is compiled and run. This is the one declaration of each option.

config.pbtxt's parameters and an NPUModel's fields take their names, types and messages from it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from npu.compiler.options import (
    ANY_PRECISION,
    ANY_WEIGHT_FORMAT,
    PRECISIONS,
    WEIGHT_FORMATS,
    CompileOptions,
)
from npu.errors import InputError, quoted

_PRECISION = rf"^({'|'.join(PRECISIONS)})\Z"
_WEIGHTS = rf"^({'|'.join(WEIGHT_FORMATS)})\Z"
TASKS = (
    "embedding",
    "reranking",
    "text-classification",
    "image-classification",
    "transcription",
    "none",
)
POOLINGS = ("mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
_TASK, _POOLING = (rf"^({'|'.join(each)})\Z" for each in (TASKS, POOLINGS))


def _option(expected: str, *, per_model: bool = True) -> Any:
    return field(default=None, metadata={"expected": expected, "per_model": per_model})


@dataclass(frozen=True)
class ModelOptions:
    """An option that is None takes the daemon's value, or else the compiler's default."""

    precision: Annotated[str, Meta(pattern=_PRECISION)] | None = _option(ANY_PRECISION)
    keep_fp32: tuple[str, ...] | None = _option("a list of node names")
    strict_fp16: bool | None = _option("true or false")
    clusters: Annotated[int, Meta(ge=1, le=9999)] | None = _option("a number from 1 to 9999")
    weights: Annotated[str, Meta(pattern=_WEIGHTS)] | None = _option(ANY_WEIGHT_FORMAT)
    kv_cache_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = _option("a positive number")
    task: Annotated[str, Meta(pattern=_TASK)] | None = _option(f"one of {', '.join(TASKS)}")
    pooling: Annotated[str, Meta(pattern=_POOLING)] | None = _option(
        f"one of {', '.join(POOLINGS)}"
    )
    normalise: bool | None = _option("true or false")
    max_length: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = _option("a positive number")
    level: int | None = _option("an optimisation level", per_model=False)

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> "ModelOptions":
        """Validate values, which may be given as text, by the names of their options."""
        parsed = {}
        for option in fields(cls):
            value = values.get(option.name)
            try:
                parsed[option.name] = msgspec.convert(value, option.type, strict=False)
            except msgspec.ValidationError:
                problem = f"expected {option.metadata['expected']}, got {quoted(value)}"
                raise OptionError(option.name, problem) from None
        return cls(**parsed)

    def with_defaults(self, defaults: Self) -> Self:
        own = {name: value for name, value in vars(self).items() if value is not None}
        return replace(defaults, **own)

    def for_compiler(self) -> CompileOptions:
        kept = self.keep_fp32 or ()
        return CompileOptions(self.precision, kept, level=self.level, weights=self.weights)


class OptionError(InputError):
    """An option has a value that it cannot take."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(f"{option}: {problem}")
        self.option, self.problem = option, problem


# The options that one model may set. The others are set only for the whole daemon.
PER_MODEL_OPTIONS = tuple(each.name for each in fields(ModelOptions) if each.metadata["per_model"])
