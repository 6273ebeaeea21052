"""The results of an analysis. Over several runs, each value is the worst."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from npu.tools.hpaa.distance import ErrorMetrics

FP16_MAX = float(np.finfo(np.float16).max)
# Other inputs may make a tensor this many times larger than the samples did.
HEADROOM = 4

Cause = Literal["nan", "overflow", "rounding", "amplification"]
_MOST_SEVERE_FIRST = (*get_args(Cause), None)


@dataclass(frozen=True)
class TensorErrors:
    """The errors of one tensor. The counts are those of the FP16 run."""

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


@dataclass(frozen=True)
class NodeReport:
    """One ONNX node. A tensor has no errors if it is a constant, or is never computed."""

    name: str
    operator: str
    tensors: Mapping[str, TensorErrors | None]
    peak: float | None  # The largest magnitude that it stores as FP16, if it stores any.
    cause: Cause | None  # Of the error that starts here.
    culprits: Sequence[str]  # The nodes whose rounding causes that error.

    def worst(self, later: "NodeReport") -> "NodeReport":
        """Peaks accumulate, so the `later` run's covers both."""
        pairs = ((name, x, later.tensors[name]) for name, x in self.tensors.items())
        tensors = {name: a.worst(b) if a and b else a or b for name, a, b in pairs}
        worse = min(self, later, key=lambda each: _MOST_SEVERE_FIRST.index(each.cause))
        return replace(worse, tensors=tensors, peak=later.peak)


@dataclass(frozen=True)
class Report:
    nodes: Sequence[NodeReport]
    outputs: Mapping[str, ErrorMetrics]
    overflow: str | None
    fp16_share: float | None
    lacking_headroom: Sequence[str]
    tolerance: float
    is_nan_in_fp32: bool  # Whether an output is, so that no choice of precision could save it.

    @property
    def is_sound(self) -> bool:
        close = all(each.relative <= self.tolerance for each in self.outputs.values())
        return close and self.overflow is None

    @property
    def starts(self) -> list[NodeReport]:
        return [each for each in self.nodes if each.cause]
