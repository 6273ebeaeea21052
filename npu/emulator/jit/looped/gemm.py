"""The jobs of a GEMM: each accumulates some rows by some panels in scratch, then the epilogue."""

import math

from npu.emulator.jit.calls import winograd
from npu.emulator.jit.calls.call import Location, Predicate, after
from npu.emulator.jit.calls.gemm import gemm_work, im2col
from npu.emulator.jit.calls.vector import copy_work
from npu.emulator.jit.kernels.dot_products import WORD_BYTES
from npu.emulator.jit.kernels.matmul import Sizes
from npu.emulator.jit.llvm.target import Target
from npu.emulator.jit.looped.expressions import compute, over, strides_of
from npu.emulator.jit.looped.grids import GemmGrid
from npu.emulator.jit.looped.jobs import (
    LEFT_READY,
    TRANSFORMED,
    JobBuilder,
    JobPlan,
    Operand,
    job_size,
)
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.instructions import PANEL, Matmul
from npu.isa.looped.program import Product, TileLoop
from npu.isa.tile import Tile, dense_strides, merge_axes

_LEFT, _RIGHT = range(2)
# Rows of a right operand that lie further apart evict each other from the cache.
_MAX_PITCH_IN_PLACE = 128


def gemm_plan(loop: TileLoop, head: Product, cpu: Target) -> JobPlan:
    return _Planner(loop, head, cpu).plan()


class _Planner:
    def __init__(self, loop: TileLoop, head: Product, cpu: Target) -> None:
        self._expression, self._head, self._cpu = loop.expression, head, cpu
        self._job = JobBuilder()
        *outer, self._columns = loop.expression.shape
        rank, first_row = len(outer), head.batch_rank
        whole = list(map(strides_of, loop.tiles))
        whole[_RIGHT][first_row:first_row] = [0] * (rank - first_row)
        is_row = [axis >= first_row for axis in range(rank)]
        self._outer, merged, flags = merge_axes(tuple(outer), [x[:rank] for x in whole], is_row)
        self._batch_rank = batch_rank = flags.count(False)
        self._depth_shape = head.left.shape[rank:]
        self._depth = math.prod(self._depth_shape)
        self._words = (self._depth + head.together - 1) // head.together
        self._left = head.left._replace(
            shape=self._outer + self._depth_shape, strides=merged[_LEFT] + head.left.strides[rank:]
        )
        self._right = head.right._replace(
            shape=self._outer[:batch_rank] + head.right.shape[first_row:],
            strides=merged[_RIGHT][:batch_rank] + head.right.strides[first_row:],
        )
        self._others = [
            over(tile, (*self._outer, self._columns), (*own, before[-1]))
            for tile, own, before in list(zip(loop.tiles, merged, whole, strict=True))[2:]
        ]

    def plan(self) -> JobPlan:
        job, outer, head = self._job, self._outer, self._head
        in_lines = self._has_lines()
        cut = list(range(len(outer) - in_lines))
        self._panels = 1 if in_lines else job_size(len(cut) + 1)
        left, source = job.part(_LEFT, self._left, [*cut, None])
        sizes = left.shape[: len(outer)]
        batch, rows = math.prod(sizes[: self._batch_rank]), math.prod(sizes[self._batch_rank :])
        packs_right = not (head.packed or self._is_in_panels())
        right, panels, ahead = (self._packed if packs_right else self._in_place)(cut)
        sums, home = job.dense(head.sum_type, (batch, rows, self._panels * PANEL))
        matmul = Matmul(left, right, sums, False, approximate=head.approximate)
        if in_lines:
            lines = winograd.lines_in(left)
            location = job.private(lines.transformed_bytes)
            once = Predicate(unless=TRANSFORMED, sets=TRANSFORMED)
            job.call(winograd.input_work(self._cpu, lines), source, location, predicate=once)
            locations = (location, panels, home, ahead)
            calls = winograd.calls(self._cpu, lines, matmul, right, locations, job)
            job.add(calls, Predicate(needs=TRANSFORMED))
        self._multiply(matmul, source, (panels, home, ahead), packs_right)

        shape = (*sizes, job_size(len(cut)))
        result = Tile.dense(sums.space, 0, sums.dtype, (*sizes, sums.shape[2]))
        parts = [job.part(n, x, [*cut, len(outer)]) for n, x in enumerate(self._others, 2)]
        may_stage = dims.may_reach(self._columns, PANEL // 4)
        first = (result.sliced(-1, 0, shape[-1]), home)
        compute(job, self._cpu, self._expression, shape, (), [first, *parts], may_stage)
        single = 0 if packs_right else max(self._batch_rank - 1, 0)
        lengths, pixels = (*outer[: len(cut)], self._columns), outer[-1] if in_lines else 0
        return job.plan(
            GemmGrid(lengths, self._words, self._batch_rank, single, packs_right, pixels)
        )

    def _has_lines(self) -> bool:
        head = self._head
        is_allowed = head.approximate and head.left.dtype is head.right.dtype is DType.FP16
        is_plain = head.packed and not self._batch_rank and len(self._depth_shape) == 3
        return is_allowed and is_plain and winograd.has_lines(self._left)

    def _is_in_panels(self) -> bool:
        """Whether a right operand that is not packed can be multiplied where it is."""
        *_, pitch, step = self._right.strides
        is_near = isinstance(pitch, int) and 0 <= pitch <= _MAX_PITCH_IN_PLACE
        is_whole = dims.quotient(self._columns, PANEL) is not None
        return is_near and is_whole and step == 1 and self._head.together == 1

    def _in_place(self, cut: list[int]) -> tuple[Tile, Location, Location]:
        """The right operand as the GEMM takes it, its location, and that of the next job's."""
        right, rank, size = self._right, self._batch_rank, self._right.dtype.size_bytes
        panel_stride = right.strides[-3] if self._head.packed else PANEL
        column = panel_stride // PANEL * size
        outer = [stride * size for stride in right.strides[:rank]] + [0] * (len(cut) - rank)
        batch = math.prod(1 if self._outer[n] == 1 else job_size(n) for n in range(rank))
        shape = (batch, self._panels, self._words, PANEL * self._head.together)
        strides = (right.strides[rank - 1] if rank else 0, panel_stride, right.strides[-2], 1)
        here = self._job.location(Operand(_RIGHT, (*outer, column, 0)))
        ahead = self._job.location(Operand(_RIGHT, (*outer, 0, column)))
        return right._replace(shape=shape, strides=strides), here, ahead

    def _packed(self, cut: list[int]) -> tuple[Tile, Location, Location]:
        """The right operand packed into scratch, with the depths of a quad side by side."""
        job, rank, together = self._job, self._batch_rank, self._head.together
        axes = [axis if axis < rank else None for axis in cut]
        source, origin = job.part(_RIGHT, self._right, [*axes, rank + 1])
        pitch, size = PANEL * together, source.dtype.size_bytes
        local, home = job.dense(
            source.dtype, (*source.shape[:-2], self._words, self._panels * pitch)
        )
        for offset in range(together):
            count = (self._depth + (together - 1 - offset)) // together
            rows = source.sliced(-2, 0, count, together)
            target = local.sliced(-2, 0, count).sliced(-1, 0, source.shape[-1], together)
            start = after(origin, offset * source.strides[-2] * size)
            job.call(copy_work(self._cpu, rows, target), start, after(home, offset))
        shape = (math.prod(source.shape[:-2]), self._panels, self._words, pitch)
        row = self._panels * pitch
        return local.viewed(shape, (self._words * row, pitch, row, 1)), home, home

    def _multiply(
        self, matmul: Matmul, source: Location, locations: tuple[Location, ...], packs_right: bool
    ) -> None:
        """im2col and the plain GEMM, unless Winograd's method has given the result."""
        job, left, right, sums = self._job, matmul.left, matmul.right, matmul.target
        batch, rows, _ = sums.shape
        if left.dtype is not DType.FP32 or not self._left.is_dense:
            location = job.private(batch * rows * self._words * WORD_BYTES)
            pitch = self._words * self._head.together
            outer = dense_strides((*left.shape[: len(self._outer)], pitch))[:-1]
            unfolded = left._replace(address=0, strides=outer + dense_strides(self._depth_shape))
            padded = 0 if pitch == self._depth else batch * rows * pitch
            *first, last = im2col(self._cpu, left, right.dtype, unfolded, padded, source, location)
            job.add(first, Predicate(unless=LEFT_READY | TRANSFORMED))
            job.add([last], Predicate(unless=LEFT_READY | TRANSFORMED, sets=LEFT_READY))
            source = location
        sizes = Sizes(batch, rows, self._words, self._panels, right.strides[:3], sums.strides[:2])
        ahead_bytes = 1 if packs_right else math.prod(right.shape[2:]) * right.dtype.size_bytes
        work = gemm_work(self._cpu, left.dtype, right.dtype, sizes, False, ahead_bytes)
        widened = job.private(work.scratch_bytes)
        work = work._replace(scratch_bytes=0)
        job.call(work, source, *locations, widened, predicate=Predicate(unless=TRANSFORMED))
