"""What an analysis finds. Of several runs, each figure is the worst."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from npu.tools.hpaa.distance import Distance

FP16_MAX = float(np.finfo(np.float16).max)
# Other inputs may make a tensor this many times larger than the samples did.
HEADROOM = 4

Cause = Literal["nan", "overflow", "rounding", "amplification"]
_GRAVEST_FIRST = (*get_args(Cause), None)


@dataclass(frozen=True)
class Figures:
    """Of one tensor. The counts are those of the FP16 run."""

    nans: int
    infinities: int
    error: Distance
    own_error: float
    inherited_error: float

    def worst(self, other: "Figures") -> "Figures":
        return Figures(
            max(self.nans, other.nans),
            max(self.infinities, other.infinities),
            self.error.worst(other.error),
            max(self.own_error, other.own_error),
            max(self.inherited_error, other.inherited_error),
        )


@dataclass(frozen=True)
class NodeReport:
    """A tensor has no figures if it is a constant, or is never computed."""

    name: str
    operator: str
    tensors: Mapping[str, Figures | None]
    peak: float | None  # The largest magnitude that it stores as FP16, if it stores any.
    cause: Cause | None  # Of the trouble that starts here.
    culprits: Sequence[str]  # The nodes whose roundings that trouble comes from.

    def worst(self, later: "NodeReport") -> "NodeReport":
        """The peak of the `later` run is that of both."""
        pairs = ((name, x, later.tensors[name]) for name, x in self.tensors.items())
        tensors = {name: a.worst(b) if a and b else a or b for name, a, b in pairs}
        graver = min(self, later, key=lambda each: _GRAVEST_FIRST.index(each.cause))
        return replace(graver, tensors=tensors, peak=later.peak)


@dataclass(frozen=True)
class Report:
    nodes: Sequence[NodeReport]
    outputs: Mapping[str, Distance]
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
