"""Sets of the bytes of one memory, which are added and looked up a tile at a time."""

import math
from bisect import bisect_left, bisect_right
from functools import cached_property, lru_cache

import numpy as np

from npu.isa.dtypes import Array
from npu.isa.memory import allocate
from npu.isa.tile import Shape, Tile

# A tile whose axes overlap can have far more elements than bytes. This bounds the work for one.
_MAX_OVERLAPPING_BYTES = 1 << 29
# For each width of element, one whose bytes are all marked.
_MARKED = {size: np.ones(size, np.uint8).view(f"u{size}")[0] for size in (1, 2, 4, 8)}


class _Intervals:
    """Disjoint intervals, as the sorted list of their starts and ends."""

    def __init__(self) -> None:
        self.bounds: list[int] = []

    def first_outside(self, address: int) -> int:
        """The lowest address, from this one on, that is in no interval."""
        position = bisect_right(self.bounds, address)
        return self.bounds[position] if position & 1 else address

    def next_start(self, address: int, limit: int) -> int:
        """Where the first interval after this address starts, or else `limit`."""
        position = bisect_right(self.bounds, address)
        return min([*self.bounds[position : position + 1], limit])

    def add(self, start: int, end: int) -> None:
        first, last = bisect_left(self.bounds, start), bisect_right(self.bounds, end)
        self.bounds[first:last] = [start] * (first % 2 == 0) + [end] * (last % 2 == 0)

    def remove(self, start: int, end: int) -> list[tuple[int, int]]:
        """Returns the intervals that were removed."""
        first, last = bisect_left(self.bounds, start), bisect_right(self.bounds, end)
        before, after = [start] * (first % 2), [end] * (last % 2)
        removed = before + self.bounds[first:last] + after
        self.bounds[first:last] = before + after
        return list(zip(removed[::2], removed[1::2], strict=True))


class ByteSet:
    """Tiles without gaps are kept as intervals, which cost the same whatever their size.

    Tiles with gaps are marked in a map with a flag for each byte, whose pages take RAM only once
    they are touched. A stretch of the map that turns out to be full becomes an interval too, so
    nearly every query is one binary search. All tiles must lie inside the memory.
    """

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._intervals = _Intervals()
        self._unmarked = _Intervals()  # The parts of the intervals that the map may lack.
        self._members: set[Tile] = set()  # Programs use the same tiles again and again.

    @cached_property
    def _map(self) -> Array:
        return allocate(self._size_bytes)

    def add(self, tile: Tile) -> None:
        """The tile must not overlap itself."""
        if tile in self._members:
            return
        self._members.add(tile)
        start, end = tile.extent
        if self._intervals.first_outside(start) >= end:
            return
        if tile.size_bytes == end - start:
            self._intervals.add(start, end)
            self._unmarked.add(start, end)
        else:
            flags = self._flags(start, *_footprint(tile.shape, tile.strides, tile.dtype.size_bytes))
            flags[...] = _MARKED[flags.itemsize]

    def covers(self, tile: Tile) -> bool:
        """Exact, but that a huge tile which overlaps itself must have its whole extent covered."""
        if tile in self._members:
            return True
        start, end = tile.extent
        if self._intervals.first_outside(start) < end and self.first_missing(start, end) < end:
            shape, strides = _footprint(tile.shape, tile.strides, tile.dtype.size_bytes)
            if len(shape) == 1 or math.prod(shape) > max(end - start, _MAX_OVERLAPPING_BYTES):
                return False
            self._mark_intervals(start, end)
            flags = self._flags(start, shape, strides)
            if flags.min() != _MARKED[flags.itemsize]:
                return False
        self._members.add(tile)
        return True

    def first_missing(self, start: int, end: int) -> int:
        """The lowest address in this range that is not in the set, or else `end`."""
        while (start := self._intervals.first_outside(start)) < end:
            flags = self._map[start : self._intervals.next_start(start, end)].view(np.bool_)
            if not flags[0]:
                return start
            self._intervals.add(start, start + (int(flags.argmin()) or len(flags)))
        return end

    def elements(self, tile: Tile) -> Array:
        """For each element of the tile, whether all its bytes are in the set."""
        self._mark_intervals(*tile.extent)
        present: Array = self._element_flags(tile) == _MARKED[tile.dtype.size_bytes]
        return present

    def assign(self, tile: Tile, present: Array) -> None:
        """Add the elements of the tile where `present` is true, and remove the others."""
        self._mark_intervals(*tile.extent)
        self._intervals.remove(*tile.extent)
        self._members.clear()
        self._element_flags(tile)[...] = present * _MARKED[tile.dtype.size_bytes]

    def _mark_intervals(self, start: int, end: int) -> None:
        for low, high in self._unmarked.remove(start, end):
            self._map[low:high] = 1

    def _element_flags(self, tile: Tile) -> Array:
        return tile.array(self._map).view(f"u{tile.dtype.size_bytes}")

    def _flags(self, start: int, shape: Shape, strides: tuple[int, ...]) -> Array:
        """Those of a footprint, in words: NumPy is slow on a short last axis."""
        width = math.gcd(shape[-1], max(_MARKED))
        words = (*shape[:-1], shape[-1] // width)
        return np.ndarray(words, f"u{width}", self._map, start, (*strides[:-1], width))


@lru_cache(maxsize=4096)
def _footprint(
    shape: Shape, strides: tuple[int, ...], element_bytes: int
) -> tuple[Shape, tuple[int, ...]]:
    """The shape and strides of a tile's bytes, from the lowest on. The last axis is contiguous.

    Order and repeats do not matter to a set, so axes that abut or overlap are merged.
    """
    sizes, steps = [element_bytes], [1]
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        step = stride * element_bytes
        if size == 1 or (step % steps[-1] == 0 and step <= sizes[-1] * steps[-1]):
            sizes[-1] += (size - 1) * step // steps[-1]
        else:
            sizes.append(size)
            steps.append(step)
    return tuple(reversed(sizes)), tuple(reversed(steps))
