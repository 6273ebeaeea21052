"""Error metrics, and the results of an analysis. Of several runs, each error is the worst."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal, NamedTuple, get_args

import numpy as np

from npu.isa.dtypes import Array

FP16_MAX = float(np.finfo(np.float16).max)
# Other inputs may make a tensor this many times larger than the samples did.
HEADROOM = 4

Feeds = Mapping[str, Array]
Cause = Literal["nan", "overflow", "clipping", "rounding", "amplification"]
_MOST_SEVERE_FIRST = (*get_args(Cause), None)
# Sums are taken in doubles, of this many elements at a time.
_CHUNK = 1 << 16


@dataclass(frozen=True)
class ErrorMetrics:
    """`relative` is in the L2 norm or, for integers, the fraction of elements that differ.

    An infinity that both tensors have is no error. A NaN makes them incomparable, even if both have
    it.
    """

    relative: float = 0.0
    largest: float = 0.0
    mean: float = 0.0
    cosine: float = 1.0

    def worst(self, other: "ErrorMetrics") -> "ErrorMetrics":
        return ErrorMetrics(
            max(self.relative, other.relative),
            max(self.largest, other.largest),
            max(self.mean, other.mean),
            float(np.minimum(self.cosine, other.cosine)),
        )


INCOMPARABLE = ErrorMetrics(math.inf, math.inf, math.inf, math.nan)


def distance(found: Array | None, exact: Array) -> ErrorMetrics:
    """None stands for a tensor that could not be computed."""
    if found is None or found.shape != exact.shape:
        return INCOMPARABLE
    if not exact.size:
        return ErrorMetrics()
    sums, largest = np.zeros(5), 0.0
    found, exact = found.ravel(), exact.ravel()
    for start in range(0, exact.size, _CHUNK):
        a, b = (x[start : start + _CHUNK].astype(np.float64) for x in (found, exact))
        if not (finite := np.isfinite(a) & np.isfinite(b)).all():
            if not np.array_equal(a[~finite], b[~finite]):
                return INCOMPARABLE
            a, b = a[finite], b[finite]
        error = np.abs(a - b)
        sums += [
            error.sum(),
            *(np.einsum("i,i", *x) for x in ((error, error), (a, a), (b, b), (a, b))),
        ]
        largest = max(largest, float(error.max(initial=0)))
    if not largest:
        return ErrorMetrics()
    total, *squares, product = sums.tolist()
    error_norm, found_norm, exact_norm = map(math.sqrt, squares)
    cosine = product / (found_norm * exact_norm or math.inf)
    is_float = exact.dtype.kind == "f"
    relative = error_norm / (exact_norm or 1) if is_float else float(np.mean(found != exact))
    return ErrorMetrics(relative, largest, total / exact.size, min(cosine, 1.0))


@dataclass(frozen=True)
class TensorErrors:
    """The errors of one tensor. The counts are those of the lossy run."""

    nans: int
    infinities: int
    error: ErrorMetrics
    own_error: float
    inherited_error: float

    def worst(self, other: "TensorErrors") -> "TensorErrors":
        return TensorErrors(
            max(self.nans, other.nans),
            max(self.infinities, other.infinities),
            self.error.worst(other.error),
            max(self.own_error, other.own_error),
            max(self.inherited_error, other.inherited_error),
        )


class Clipping(NamedTuple):
    """How many of the activations that were quantised lay outside their range."""

    clipped: int = 0
    quantised: int = 0

    def plus(self, other: "Clipping") -> "Clipping":
        return Clipping(self.clipped + other.clipped, self.quantised + other.quantised)

    @property
    def share(self) -> float:
        return self.clipped / (self.quantised or 1)


@dataclass(frozen=True)
class NodeReport:
    """One ONNX node. A tensor has no errors if it is a constant, or is never computed."""

    name: str
    operator: str
    tensors: Mapping[str, TensorErrors | None]
    peak: float | None  # The largest magnitude that it stores as FP16, if it stores any.
    cause: Cause | None  # Of the error that starts here.
    culprits: Sequence[str]  # The nodes whose rounding causes that error.
    clipping: Clipping

    @property
    def own_error(self) -> float:
        return max((each.own_error for each in self.tensors.values() if each), default=0)

    def worst(self, later: "NodeReport") -> "NodeReport":
        """Peaks accumulate, so the `later` run's covers both."""
        pairs = ((name, x, later.tensors[name]) for name, x in self.tensors.items())
        tensors = {name: a.worst(b) if a and b else a or b for name, a, b in pairs}
        worse = min(self, later, key=lambda each: _MOST_SEVERE_FIRST.index(each.cause))
        clipping = self.clipping.plus(later.clipping)
        return replace(worse, tensors=tensors, peak=later.peak, clipping=clipping)


@dataclass(frozen=True)
class Report:
    nodes: Sequence[NodeReport]
    outputs: Mapping[str, ErrorMetrics]
    overflow: str | None
    fp16_share: float | None
    int8_share: float | None
    lacking_headroom: Sequence[str]
    tolerance: float
    is_nan_in_fp32: bool  # Whether an output is, so that no choice of precision could save it.
    precision: Literal["fp16", "int8"]
    fp16_sums: bool
    is_quantised_already: bool  # Its weights then have no float values, and it has no fix.
    has_reference: bool  # Whether the outputs are compared with another model's.

    @property
    def clipping(self) -> Clipping:
        return reduce(Clipping.plus, (each.clipping for each in self.nodes), Clipping())

    @property
    def is_sound(self) -> bool:
        close = all(each.relative <= self.tolerance for each in self.outputs.values())
        return close and self.overflow is None

    @property
    def starts(self) -> list[NodeReport]:
        return [each for each in self.nodes if each.cause]
