"""Prepares the GEMM's left operand: it is read in place if it can be, or else after im2col."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache, partial
from typing import NamedTuple

from npu.emulator.jit.calls.call import Call, Location, Predicate, Work, after
from npu.emulator.jit.calls.vector import copy_work, layout_of, loop_work
from npu.emulator.jit.kernels.dot_products import SIGN_BIT, WORD_BYTES, flips_rows, widens_bytes
from npu.emulator.jit.kernels.nonzeros import lists_bytes, nonzeros_kernel
from npu.emulator.jit.kernels.offsets import offsets_kernel
from npu.emulator.jit.llvm.target import MAX_LANES, Target
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.instructions import BYTE_TYPES, QUAD, Scalar, Step
from npu.isa.tile import Shape, Tile, dense_strides, merge_axes

# With fewer rows or words, looking for zeros costs more than skipping them saves.
_LEAST_SPARSE_ROWS, _LEAST_SPARSE_WORDS = 16, 64
_SOURCE = (0, 0)
_Axes = tuple[Shape, Shape]  # Their sizes, and their strides in bytes.


class Reading(Enum):
    """The most that the GEMM may do for its rows. The last two need dense panels."""

    DIRECT = auto()
    INDIRECT = auto()
    SPARSE = auto()


class Rows(NamedTuple):
    """A left operand as the GEMM takes it, after the `calls` that prepare it.

    Until it is placed, the memory of a location is 0 for the operand, or counts its areas from 1.
    """

    location: Location
    row_bytes: int
    # The offsets of the rows and of the words, and perhaps the lists of those that are not zero.
    tables: tuple[Location, ...] = ()
    calls: tuple[Call, ...] = ()
    area_bytes: tuple[int, ...] = ()

    @property
    def skips_zeros(self) -> bool:
        return len(self.tables) > 2

    def placed(self, source: Location, areas: Sequence[Location], once: Predicate) -> "Rows":
        """`once` is the predicate of the last call. The others set no flag."""
        homes = (source, *areas)

        def moved(locations: Sequence[Location]) -> tuple[Location, ...]:
            return tuple([after(homes[number], offset) for number, offset in locations])

        calls = tuple(
            Call(work, moved(operands), once if number == len(self.calls) else Predicate(*once[:2]))
            for number, (work, operands, _) in enumerate(self.calls, 1)
        )
        (location,) = moved([self.location])
        return Rows(location, self.row_bytes, moved(self.tables), calls)


@lru_cache(maxsize=4096)
def left_rows(
    cpu: Target, whole: Tile, part: Shape, depth: int, right: DType, reading: Reading, lead: int = 0
) -> Rows:
    """Those of a `part` of `whole`, which is a range of its rows in row-major order."""
    return _Preparation(cpu, whole, part, depth, right, lead).rows(reading)


def _merged(shape: Shape, strides: Shape, size_bytes: int) -> _Axes:
    sizes, (steps,), _ = merge_axes(shape, [strides], [False] * len(shape))
    return sizes, tuple(step * size_bytes for step in steps)


class _Preparation:
    def __init__(
        self, cpu: Target, whole: Tile, part: Shape, depth: int, right: DType, lead: int
    ) -> None:
        self._cpu, self._whole, self._part = cpu, whole, whole._replace(shape=part)
        self._depth, self._right, self._lead = depth, right, lead
        # Of the rows. An instruction on floats may have an axis that is part rows and part depth.
        tails = [math.prod(whole.shape[axis:]) for axis in range(len(part) + 1)]
        self._rank = tails.index(depth) if depth in tails else None
        self._count = math.prod(part) // depth
        self._together = QUAD if right in BYTE_TYPES else 1
        self._calls: list[Call] = []
        self._area_bytes: list[int] = []

    def rows(self, reading: Reading) -> Rows:
        rows = (reading is Reading.SPARSE and self._sparse()) or self._in_place(reading)
        rows = rows or self._unfolded()
        return rows._replace(calls=tuple(self._calls), area_bytes=tuple(self._area_bytes))

    def _area(self, size_bytes: int) -> Location:
        self._area_bytes.append(size_bytes)
        return len(self._area_bytes), 0

    def _words(self) -> _Axes | None:
        """The depth as words. None if the GEMM cannot read it as it is."""
        cpu, (_, _, dtype, shape, strides), rank = self._cpu, self._whole, self._rank
        converts = widens_bytes(cpu, self._right) or flips_rows(cpu, dtype, self._right)
        if converts or dtype is DType.FP16 or rank is None or self._lead:
            return None
        (*sizes, last), (*steps, step) = _merged(shape[rank:], strides[rank:], dtype.size_bytes)
        count = dims.quotient(last, self._together)
        if count is None or (self._together > 1 and step != 1):
            return None
        return (*sizes, last // self._together), (*steps, step * self._together)

    def _outer(self, tile: Tile) -> _Axes:
        return _merged(tile.shape[: self._rank], tile.strides[: self._rank], tile.dtype.size_bytes)

    def _in_place(self, reading: Reading) -> Rows | None:
        if (words := self._words()) is None:
            return None
        _, pitches = self._outer(self._whole)
        if len(pitches) == 1 and words[1] == (WORD_BYTES,):
            return Rows(_SOURCE, pitches[0])
        if reading is Reading.DIRECT:
            return None
        return Rows(_SOURCE, 0, self._offsets(self._outer(self._part), words))

    def _sparse(self) -> Rows | None:
        """Floats, whose depth comes in whole vectors."""
        count, depth, words = self._count, self._depth, self._words()
        is_tall = dims.may_reach(self._whole.size // depth, _LEAST_SPARSE_ROWS)
        if self._together > 1 or not (is_tall and dims.may_reach(depth, _LEAST_SPARSE_WORDS)):
            return None
        if words and words[1][-1] == WORD_BYTES and dims.quotient(words[0][-1], MAX_LANES):
            location, tables = _SOURCE, self._offsets(self._outer(self._part), words)
        elif self._whole.dtype is DType.FP16 and dims.quotient(depth, MAX_LANES):
            location, row_bytes, *_ = self._unfolded()
            tables = self._offsets(((count,), (row_bytes,)), ((depth,), (WORD_BYTES,)))
        else:
            return None
        tables += (self._area(lists_bytes(count, depth)),)
        work = Work(nonzeros_kernel(self._cpu), (count, depth))
        self._calls.append(Call(work, (location, *tables)))
        return Rows(location, 0, tables)

    def _offsets(self, *lists: _Axes) -> tuple[Location, ...]:
        tables = tuple(self._area(math.prod(x) * DType.INT64.size_bytes) for x, _ in lists)
        for table, (sizes, strides) in zip(tables, lists, strict=True):
            work = Work(offsets_kernel(self._cpu, len(sizes)), (*sizes, *strides))
            self._calls.append(Call(work, (table,)))
        return tables

    def _unfolded(self) -> Rows:
        """im2col. Floats become FP32, and for bytes K is zero-padded to a multiple of 4."""
        left, together, widens = self._part, self._together, widens_bytes(self._cpu, self._right)
        words = (self._lead + self._depth + together - 1) // together
        row_bytes, pitch = words * WORD_BYTES * (1 + widens), words * together
        target, strides = self._area(self._count * row_bytes), dense_strides(left.shape)
        if together > 1:
            outer, inner = left.shape[: self._rank], left.shape[self._rank :]
            strides = dense_strides((*outer, pitch))[:-1] + dense_strides(inner)
            self._unfold_bytes(strides, 0 if pitch == self._depth else self._count * pitch, target)
        elif left.dtype is DType.FP32:
            work = copy_work(self._cpu, left, left._replace(strides=strides))
            self._calls.append(Call(work, (_SOURCE, target)))
        else:
            layouts = layout_of(left), (DType.FP32, left.shape, strides)
            self._calls.append(Call(loop_work(self._cpu, left.shape, layouts), (_SOURCE, target)))
        return Rows(target, row_bytes)

    def _unfold_bytes(self, strides: Shape, padded: int, target: Location) -> None:
        """All `padded` elements are cleared first."""
        cpu, left = self._cpu, self._part
        flipped, widens = flips_rows(cpu, left.dtype, self._right), widens_bytes(cpu, self._right)
        given, dtype = (left.dtype, DType.INT16) if widens else (DType.UINT8, DType.UINT8)
        zero = (Scalar(dtype, SIGN_BIT if flipped else 0),)
        if padded != 0:
            clear = loop_work(cpu, (padded,), ((dtype, (padded,), (1,)),), zero)
            self._calls.append(Call(clear, (target,)))
        layouts = (given, left.shape, left.strides), (dtype, left.shape, strides)
        unfold = partial(loop_work, cpu, left.shape, layouts)
        if flipped:
            work = unfold(zero, (Step("xor", dtype, (0, 1)),))
        else:
            work = unfold((), (Step("cast", dtype, (0,)),) if widens else ())
        self._calls.append(Call(work, (_SOURCE, after(target, self._lead * dtype.size_bytes))))
