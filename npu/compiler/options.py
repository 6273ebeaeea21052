"""The options of a compilation: everything besides the model that decides its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from npu.compiler.ir.custom_primitive import CustomOperator
from npu.compiler.ir.edge import Edge
from npu.compiler.ir.graph import Graph
from npu.errors import InputError, quoted
from npu.isa.tile import Shape

PRECISIONS = ("fp16", "fp32", "int8")
ANY_PRECISION = f"{', '.join(PRECISIONS[:-1])} or {PRECISIONS[-1]}"
DEFAULT_PRECISION = "fp32"  # The model's own: nothing is converted.
CARD_PRECISION = "fp16"  # What the real card runs a float model in.
WEIGHT_FORMATS = ("int8", "int4")
ANY_WEIGHT_FORMAT = " or ".join(WEIGHT_FORMATS)
LEVELS = (0, 1, 2, 3)
DEFAULT_LEVEL = 3


class RangeObserver(Protocol):
    """Runs a graph, whose inputs are a model's, on samples. Gives the range of each output."""

    def __call__(self, graph: Graph, *, edge: Edge) -> Mapping[str, tuple[float, float]]: ...


@dataclass(frozen=True)
class CompileOptions:
    """Without a `precision` or `level`, ONNX gets the default, and a compiled model its own.

    Tools that describe the real card make `CARD_PRECISION` their `default_precision`.
    """

    precision: str | None = None
    keep_fp32: tuple[str, ...] = ()  # Nodes whose results and weights are never stored as FP16.
    watch: tuple[str, ...] = ()  # Tensors that become extra outputs.
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # Examples that the graph must take.
    calibration: RangeObserver | None = None
    level: int | None = None  # The optimisation level, -O0 to -O3.
    kernels: tuple[CustomOperator, ...] = ()
    lengths: Mapping[str, int] = field(default_factory=dict)  # By axis name (`--dim`).
    tie_axes: bool = True  # Whether axes with one name share a symbol.
    weights: str | None = None  # What a language model's weights are quantised to.
    default_precision: str = field(default=DEFAULT_PRECISION, repr=False)

    def __post_init__(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise InputError(f"precision must be {ANY_PRECISION}, not {quoted(self.precision)}")
        if self.weights not in (None, *WEIGHT_FORMATS):
            raise InputError(f"weights must be {ANY_WEIGHT_FORMAT}, not {quoted(self.weights)}")
        if self.level is not None and (type(self.level) is not int or self.level not in LEVELS):
            raise InputError(f"the level must be 0, 1, 2 or 3, not {self.level!r}")
        if self.calibration and self.precision != "int8":
            raise InputError("calibration is for the precision int8: ask for that, or leave it out")

    @property
    def chosen_precision(self) -> str:
        return self.precision or self.default_precision

    @property
    def chosen_level(self) -> int:
        return DEFAULT_LEVEL if self.level is None else self.level

    @property
    def key(self) -> str:
        """A cache key: equal for equivalent options, in any process."""
        kept = tuple(sorted(set(self.keep_fp32)))
        chosen = replace(self, precision=self.chosen_precision, level=self.chosen_level)
        return repr(replace(chosen, keep_fp32=kept))


DEFAULT_OPTIONS = CompileOptions()
