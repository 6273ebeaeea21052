"""Shape guards: what lowering assumes about lengths. Each becomes a condition of launch."""

from collections.abc import Mapping

from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.looped.program import Conditions

_USUAL_LENGTH = 64
# A scan takes a pass for each doubling of its bound, and a new program beyond that.
_LEAST_BOUND, _BOUND_GROWTH = 4096, 16
# A sort is padded to its bound.
_LEAST_CLOSE_BOUND, _MOST_PADDING = 128, 4


class NotLoopableError(Exception):
    """There is no looped program for this graph, at least not without knowing its lengths."""


class Assumptions(Conditions):
    """They hold for the `example` of the sizes or, without one, for typical sizes."""

    def __init__(self, example: Mapping[str, int] | None) -> None:
        super().__init__()
        self._example = example

    def value(self, name: str) -> int:
        """Specialise a symbol to its value in the example."""
        if self._example is None:
            raise NotLoopableError
        self.equal(dims.symbol(name), self._example[name])
        return self._example[name]

    def estimate(self, dim: Dim) -> int:
        """A length to plan for."""
        if self._example is None:
            return dim if isinstance(dim, int) else _USUAL_LENGTH
        return dims.evaluate(dim, self._example)

    def bound(self, dim: Dim) -> int:
        """A generous upper bound on the length, which becomes a guard."""
        if isinstance(dim, int):
            return dim
        bound = _LEAST_BOUND
        while bound < self.estimate(dim):
            bound *= _BOUND_GROWTH
        self.at_least(bound, dim)
        return bound

    def close_bound(self, dim: Dim) -> int:
        """As `bound`, for work that is in proportion to the bound and not to the length."""
        if isinstance(dim, int):
            return dim
        bound = max(1 << (self.estimate(dim) - 1).bit_length(), _LEAST_CLOSE_BOUND)
        self.at_least(bound, dim)
        if bound > _LEAST_CLOSE_BOUND:
            self.at_least(dim, bound // _MOST_PADDING)
        return bound
