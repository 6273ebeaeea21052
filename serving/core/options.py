"""How a model is compiled and run. This is the one declaration of each option.

config.pbtxt's parameters and an NPUModel's fields take their names, types and messages from it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from npu.compiler.options import ANY_PRECISION, PRECISIONS, CompileOptions
from npu.errors import InputError, quoted


def _option(expected: str, *, per_model: bool = True, **constraints: object) -> Any:
    """pydantic reads the constraints from the field's metadata."""
    metadata = {"expected": expected, "per_model": per_model, **constraints}
    return field(default=None, metadata=metadata)


@dataclass(frozen=True)
class ModelOptions:
    """An option that is None takes the daemon's value, or else the compiler's default."""

    precision: str | None = _option(ANY_PRECISION, pattern=f"^({'|'.join(PRECISIONS)})$")
    keep_fp32: tuple[str, ...] | None = _option("a list of node names")
    strict_fp16: bool | None = _option("true or false")
    clusters: int | None = _option("a number from 1 to 9999", ge=1, le=9999)  # For one run.
    level: int | None = _option("an optimisation level", per_model=False)

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> "ModelOptions":
        """Validate values, which may be given as text, by the names of their options."""
        from pydantic import TypeAdapter, ValidationError  # The compiler's processes do without it.

        try:
            return TypeAdapter(ModelOptions).validate_python(values)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            expected = cls.__dataclass_fields__[name].metadata["expected"]
            raise OptionError(name, f"expected {expected}, got {quoted(values[name])}") from None

    def with_defaults(self, defaults: Self) -> Self:
        own = {name: value for name, value in vars(self).items() if value is not None}
        return replace(defaults, **own)

    def for_compiler(self) -> CompileOptions:
        return CompileOptions(self.precision, self.keep_fp32 or (), level=self.level)


class OptionError(InputError):
    """An option has a value that it cannot take."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(f"{option}: {problem}")
        self.option, self.problem = option, problem


# The options that one model may set. The others are set only for the whole daemon.
PER_MODEL_OPTIONS = tuple(each.name for each in fields(ModelOptions) if each.metadata["per_model"])
