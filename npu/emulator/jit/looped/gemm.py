"""The jobs of a GEMM: each accumulates some rows by some panels in scratch, then the epilogue."""

import math
from collections.abc import Sequence

from npu.emulator.jit.calls import winograd
from npu.emulator.jit.calls.call import Location, Predicate
from npu.emulator.jit.calls.narrow import narrow_work, records_work
from npu.emulator.jit.calls.products import gemm_work
from npu.emulator.jit.calls.rows import Reading, Rows, left_rows
from npu.emulator.jit.kernels.matmul import EPILOGUE_OPERANDS, Sizes
from npu.emulator.jit.llvm.target import Target
from npu.emulator.jit.looped.expressions import compute, over, strides_of
from npu.emulator.jit.looped.grids import GemmGrid
from npu.emulator.jit.looped.jobs import (
    LEFT_READY,
    TRANSFORMED,
    JobBuilder,
    JobPlan,
    Operand,
    Part,
    job_size,
)
from npu.emulator.jit.looped.panels import in_panels, is_in_panels
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.instructions import PANEL, Matmul
from npu.isa.looped.program import Product, TileLoop
from npu.isa.tile import Tile, merge_axes

_LEFT, _RIGHT = range(2)
# A left operand whose depth is not contiguous is unfolded if it has more columns to meet.
_MOST_INDIRECT_COLUMNS = 4 * PANEL
# With fewer, looking for zeros costs more than skipping them saves.
_LEAST_SPARSE_COLUMNS = 2 * PANEL


def gemm_plan(loop: TileLoop, head: Product, cpu: Target, is_rectified: bool) -> JobPlan:
    """A left operand that `is_rectified` comes from a ReLU, so it should have many zeros."""
    return _Planner(loop, head, cpu, is_rectified).plan()


class _Planner:
    def __init__(self, loop: TileLoop, head: Product, cpu: Target, is_rectified: bool) -> None:
        self._expression, self._head, self._cpu = loop.expression, head, cpu
        self._job, self._is_rectified = JobBuilder(), is_rectified
        *outer, self._columns = loop.expression.shape
        rank, first_row = len(outer), head.batch_rank
        whole = list(map(strides_of, loop.tiles))
        whole[_RIGHT][first_row:first_row] = [0] * (rank - first_row)
        is_row = [axis >= first_row for axis in range(rank)]
        self._outer, merged, flags = merge_axes(tuple(outer), [x[:rank] for x in whole], is_row)
        self._batch_rank = batch_rank = flags.count(False)
        self._depth_shape = head.left.shape[rank:]
        together = 1 if head.encoding else head.word.depth  # In a word of the rows.
        self._words = (math.prod(self._depth_shape) + together - 1) // together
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
        self._width = job_size(len(cut))
        self._panels = 1 if in_lines else job_size(len(cut) + 1)
        left, source = job.part(_LEFT, self._left, [*cut, None])
        sizes = left.shape[: len(outer)]
        batch, rows = math.prod(sizes[: self._batch_rank]), math.prod(sizes[self._batch_rank :])
        packs_right = not (head.packed or is_in_panels(self._right))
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
        parts = [job.part(n, x, [*cut, len(outer)]) for n, x in enumerate(self._others, 2)]
        prepared = self._rows((left, source))
        self._multiply(matmul, prepared, (panels, home, ahead), packs_right, parts)

        shape = (*sizes, self._width)
        result = Tile.dense(sums.space, 0, sums.dtype, (*sizes, sums.shape[2]))
        may_stage = dims.may_reach(self._columns, PANEL // 4)
        first = (result.sliced(-1, 0, shape[-1]), home)
        compute(job, self._cpu, self._expression, shape, (), [first, *parts], may_stage)
        single = 0 if packs_right else max(self._batch_rank - 1, 0)
        lengths, pixels = (*outer[: len(cut)], self._columns), outer[-1] if in_lines else 0
        form = self._batch_rank, single, packs_right, pixels, prepared.skips_zeros
        bits = head.encoding.codes.bits if head.encoding else 32
        return job.plan(GemmGrid(lengths, self._words, *form, bits))

    def _has_lines(self) -> bool:
        head = self._head
        is_allowed = head.approximate and head.left.dtype is head.right.dtype is DType.FP16
        is_plain = head.packed and not self._batch_rank and len(self._depth_shape) == 3
        return is_allowed and is_plain and winograd.has_lines(self._left)

    def _in_place(self, cut: list[int]) -> tuple[Tile, Location, Location]:
        """The right operand as the GEMM takes it, its location, and that of the next job's."""
        right, rank, size = self._right, self._batch_rank, self._right.dtype.size_bytes
        panel_stride = right.strides[-3] if self._head.packed else PANEL
        column = panel_stride // PANEL * size
        outer = [stride * size for stride in right.strides[:rank]] + [0] * (len(cut) - rank)
        batch = math.prod(1 if self._outer[n] == 1 else job_size(n) for n in range(rank))
        words = right.shape[-2] if self._head.encoding else self._words
        shape = (batch, self._panels, words, self._head.word.size)
        strides = (right.strides[rank - 1] if rank else 0, panel_stride, right.strides[-2], 1)
        here = self._job.location(Operand(_RIGHT, (*outer, column, 0)))
        ahead = self._job.location(Operand(_RIGHT, (*outer, 0, column)))
        return right._replace(shape=shape, strides=strides), here, ahead

    def _packed(self, cut: list[int]) -> tuple[Tile, Location, Location]:
        axes = [axis if axis < self._batch_rank else None for axis in cut]
        part = self._job.part(_RIGHT, self._right, [*axes, self._batch_rank + 1])
        width = self._head.word.size
        right, home = in_panels(self._job, self._cpu, part, pitch := self._panels * width)
        shape = (math.prod(right.shape[:-2]), self._panels, self._words, width)
        return right.viewed(shape, (self._words * pitch, width, pitch, 1)), home, home

    def _rows(self, part: Part) -> Rows:
        left, right = self._left, self._right
        is_narrow = not dims.may_reach(self._columns, _MOST_INDIRECT_COLUMNS + 1)
        is_wide = dims.may_reach(self._columns, _LEAST_SPARSE_COLUMNS)
        reading = Reading.DIRECT
        dtype = DType.FP32 if self._head.encoding else right.dtype
        if self._head.packed and not self._head.encoding and right.strides[-2] == right.shape[-1]:
            if self._is_rectified and is_wide and not self._batch_rank and left.strides[-1] == 1:
                reading = Reading.SPARSE
            elif left.strides[-1] == 1 or is_narrow:
                reading = Reading.INDIRECT
        depth = math.prod(self._depth_shape)
        rows = left_rows(self._cpu, left, part[0].shape, depth, dtype, reading)
        once = Predicate(unless=LEFT_READY | TRANSFORMED, sets=LEFT_READY)
        return self._job.prepare(rows, part[1], once)

    def _multiply(
        self,
        matmul: Matmul,
        rows: Rows,
        locations: tuple[Location, ...],
        packs_right: bool,
        epilogue: Sequence[Part],
    ) -> None:
        """The plain GEMM, unless Winograd's method or the narrow GEMM has given the result."""
        job, right, sums = self._job, matmul.right, matmul.target
        strides = right.strides[:3], sums.strides[:2], rows.row_bytes
        sizes = Sizes(sums.shape[0], sums.shape[1], self._words, self._width, *strides)
        if encoding := self._head.encoding:
            prepare = records_work(self._cpu, encoding, sizes)
            records = job.private(prepare.scratch_bytes)
            once = Predicate(unless=TRANSFORMED, sets=TRANSFORMED)
            job.call(prepare._replace(scratch_bytes=0), rows.location, records, predicate=once)
            multiply = narrow_work(self._cpu, encoding, sizes)
            job.call(multiply, records, *locations[:2], predicate=Predicate(needs=TRANSFORMED))
            if encoding.quantises_rows:
                return
        ahead_bytes = 1 if packs_right else math.prod(right.shape[2:]) * right.dtype.size_bytes
        streamed = [(x, at) for x, at in epilogue if x.strides[-1] == 1 and 1 not in x.shape[-2:]]
        streamed = streamed[-EPILOGUE_OPERANDS:]
        types, tiles = (matmul.left.dtype, right.dtype), [tile for tile, _ in streamed]
        work = gemm_work(self._cpu, *types, sizes, ahead_bytes, False, rows, tiles, encoding)
        optional = (job.private(work.scratch_bytes), *rows.tables, *(at for _, at in streamed))
        operands = (rows.location, *locations, *optional)
        job.call(work._replace(scratch_bytes=0), *operands, predicate=Predicate(unless=TRANSFORMED))
