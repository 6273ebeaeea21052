"""Alias analysis: which operations may touch the same bytes."""

from collections import defaultdict
from functools import lru_cache

from npu.emulator.jit.operations import Operation
from npu.isa.tile import SHARED_SPACES, Shape, Space, Tile

# Looking further would take time that grows with the square of a program's length.
_MAX_PHASES_APART = 16


class AccessLog:
    """Some of a program's reads and writes of the memories that its lists share, by phase."""

    def __init__(self) -> None:
        self._by_phase: defaultdict[tuple[int, Space], list[tuple[int, int, Tile, Operation]]]
        self._by_phase = defaultdict(list)

    def add(self, operation: Operation, tile: Tile) -> None:
        if tile.space in SHARED_SPACES:
            self._by_phase[operation.phase, tile.space].append((*tile.extent, tile, operation))

    def may_touch(
        self, tile: Tile, first: Operation, last: Operation, copy: Operation | None = None
    ) -> bool:
        """Whether any might do so after `first` starts and before `last` ends.

        One of those two may be a `copy` of this tile. It does not count, and neither do the other
        lists of its phase: the verifier has shown that they do not race with it.
        """
        if last.phase - first.phase > _MAX_PHASES_APART:
            return True
        start, end = tile.extent
        for phase in range(first.phase, last.phase + 1):
            for low, high, other, by in self._by_phase.get((phase, tile.space), ()):
                if high <= start or end <= low or by is copy:
                    continue
                if copy and phase == copy.phase and by.owner != copy.owner:
                    continue
                is_earlier = by.owner == first.owner and by.position <= first.position
                is_later = by.owner == last.owner and by.position > last.position
                if not (is_earlier or is_later or are_disjoint(tile, other)):
                    return True
        return False


def are_disjoint(a: Tile, b: Tile) -> bool:
    """True only if they share no byte. It can tell different columns of one array apart."""
    (start, end), (low, high) = a.extent, b.extent
    if a.space is not b.space or high <= start or end <= low:
        return True
    for stride in a.strides:
        if (pitch := stride * a.dtype.size_bytes) > 0:
            ours, theirs = (_width(t.shape, t.strides, t.dtype.size_bytes, pitch) for t in (a, b))
            if ours <= (low - start) % pitch <= pitch - theirs:
                return True
    return False


@lru_cache(maxsize=4096)
def _width(shape: Shape, strides: tuple[int, ...], element_bytes: int, pitch: int) -> int:
    """The bytes that a tile spans, leaving out its steps of whole pitches."""
    steps = (abs(stride) * element_bytes for stride in strides)
    axes = zip(shape, steps, strict=True)
    return element_bytes + sum((size - 1) * step for size, step in axes if step % pitch)
