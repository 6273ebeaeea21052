"""Prepares a job's operands for the GEMM: it reads them in place if it can, or else a copy."""

import math
from typing import NamedTuple

from npu.emulator.jit.calls.call import Location, Predicate, Work, after
from npu.emulator.jit.calls.products import (
    im2col,
    needs_conversion,
    offsets_work,
    unfolded_word_bytes,
)
from npu.emulator.jit.calls.vector import copy_work
from npu.emulator.jit.kernels.dot_products import WORD_BYTES
from npu.emulator.jit.kernels.nonzeros import lists_bytes, nonzeros_kernel
from npu.emulator.jit.llvm.target import MAX_LANES, Target
from npu.emulator.jit.looped.jobs import JobBuilder, Part
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.instructions import BYTE_TYPES, PANEL, QUAD
from npu.isa.tile import Shape, Space, Tile, dense_strides, merge_axes

# Rows of a right operand that lie further apart evict each other from the cache.
_MAX_PITCH_IN_PLACE = 128


class Rows(NamedTuple):
    """A left operand. For an indirect GEMM, `tables` has the offsets of its rows and words.

    A third table lists the words that are not zero.
    """

    location: Location
    row_bytes: int
    tables: tuple[Location, ...] = ()

    @property
    def skips_zeros(self) -> bool:
        return len(self.tables) > 2


def _together(dtype: DType) -> int:
    return QUAD if dtype in BYTE_TYPES else 1


def _merged(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    sizes, (steps,), _ = merge_axes(shape, [strides], [False] * len(shape))
    return sizes, steps


class LeftOperand:
    """The first `rank` axes of `whole` are its rows, of which a job has a range in that order."""

    def __init__(self, job: JobBuilder, cpu: Target, whole: Tile, rank: int, right: DType) -> None:
        self._job, self._cpu, self._whole, self._rank, self._right = job, cpu, whole, rank, right

    def rows(self, part: Part, once: Predicate, may_be_indirect: bool = False) -> Rows:
        """`once` is the predicate of the last call that prepares them."""
        whole, rank = self._whole, self._rank
        if depth := self._words():
            _, pitches = _merged(whole.shape[:rank], whole.strides[:rank])
            if len(pitches) == 1 and depth[1] == (WORD_BYTES,):
                return Rows(part[1], pitches[0] * whole.dtype.size_bytes)
            if may_be_indirect:
                return self._indirect(part, depth, once)
        return self._unfolded(part, once)

    def sparse_rows(self, part: Part, once: Predicate) -> Rows | None:
        """Those of floats, for a GEMM that skips zeros, if their depth comes in whole vectors."""
        job, first, outer = self._job, once._replace(sets=0), part[0].shape[: self._rank]
        count, words = math.prod(outer), math.prod(self._whole.shape[self._rank :])
        depth = self._words()
        if depth and depth[1][-1] == WORD_BYTES and dims.quotient(depth[0][-1], MAX_LANES):
            rows = self._indirect(part, depth, first)
        elif self._whole.dtype is DType.FP16 and dims.quotient(words, MAX_LANES):
            unfolded = Tile.dense(Space.L1, 0, DType.FP32, (*outer, words))
            copy = unfolded, self._unfolded(part, first).location
            rows = self._indirect(copy, ((words,), (WORD_BYTES,)), first)
        else:
            return None
        lists = job.private(lists_bytes(count, words))
        work = Work(nonzeros_kernel(self._cpu), (count, words))
        job.call(work, rows.location, *rows.tables, lists, predicate=once)
        return rows._replace(tables=(*rows.tables, lists))

    def _indirect(self, part: Part, depth: tuple[Shape, Shape], once: Predicate) -> Rows:
        job, (tile, source), rank = self._job, part, self._rank
        strides = [stride * tile.dtype.size_bytes for stride in tile.strides[:rank]]
        rows, words = (job.dense(DType.INT64, shape)[1] for shape in (tile.shape[:rank], depth[0]))
        work = offsets_work(self._cpu, tile.shape[:rank], strides)
        job.call(work, rows, predicate=once._replace(sets=0))
        job.call(offsets_work(self._cpu, *depth), words, predicate=once)
        return Rows(source, 0, (rows, words))

    def _words(self) -> tuple[Shape, Shape] | None:
        """The depth as words, with strides in bytes. None if the GEMM cannot read it as it is."""
        whole, rank, together = self._whole, self._rank, _together(self._right)
        (*sizes, last), (*strides, step) = _merged(whole.shape[rank:], whole.strides[rank:])
        is_whole = together == 1 or (step == 1 and dims.quotient(last, together) is not None)
        if needs_conversion(self._cpu, whole.dtype, self._right) or not is_whole:
            return None
        size = whole.dtype.size_bytes
        return (*sizes, last // together), tuple(x * size for x in (*strides, step * together))

    def _unfolded(self, part: Part, once: Predicate) -> Rows:
        job, (tile, source), together = self._job, part, _together(self._right)
        outer, inner = tile.shape[: self._rank], tile.shape[self._rank :]
        rows, depth = math.prod(outer), math.prod(inner)
        words = (depth + together - 1) // together
        pitch, row_bytes = words * together, words * unfolded_word_bytes(self._cpu, self._right)
        location = job.private(rows * row_bytes)
        strides = dense_strides((*outer, pitch))[:-1] + dense_strides(inner)
        unfolded = tile._replace(address=0, strides=strides)
        padded = 0 if pitch == depth else rows * pitch
        *first, last = im2col(self._cpu, tile, self._right, unfolded, padded, source, location)
        job.add(first, once._replace(sets=0))
        job.add([last], once)
        return Rows(location, row_bytes)


def is_in_panels(right: Tile) -> bool:
    """Whether a right operand that is not packed can be multiplied where it is."""
    *_, pitch, step = right.strides
    is_near = isinstance(pitch, int) and 0 <= pitch <= _MAX_PITCH_IN_PLACE
    is_whole = dims.quotient(right.shape[-1], PANEL) is not None
    return is_near and is_whole and step == 1 and _together(right.dtype) == 1


def in_panels(
    job: JobBuilder, cpu: Target, part: Part, pitch: int, once: Predicate | None = None
) -> Part:
    """(batch..., depth, columns) copied to scratch, with the depths of a quad side by side.

    Gives it as (batch..., words, pitch).
    """
    (source, origin), once = part, once or Predicate()
    (*batch, depth, columns), together = source.shape, _together(source.dtype)
    words = (depth + together - 1) // together
    local, home = job.dense(source.dtype, (*batch, words, pitch))
    for offset in range(together):
        count = (depth + (together - 1 - offset)) // together
        rows = source.sliced(-2, 0, count, together)
        target = local.sliced(-2, 0, count).sliced(-1, 0, columns, together)
        start = after(origin, offset * source.strides[-2] * source.dtype.size_bytes)
        predicate = once if offset == together - 1 else once._replace(sets=0)
        job.call(copy_work(cpu, rows, target), start, after(home, offset), predicate=predicate)
    return local, home
