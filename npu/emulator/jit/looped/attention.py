"""The jobs of fused attention: each takes a block of one head's queries through both products.

Its scores stay in scratch. The keys and values are packed once for all the thread's jobs on a head.
"""

import math
from typing import cast

from npu.emulator.jit.calls.call import Predicate
from npu.emulator.jit.calls.masking import masking_work
from npu.emulator.jit.calls.products import gemm_work
from npu.emulator.jit.calls.rows import Reading, Rows, left_rows
from npu.emulator.jit.calls.vector import layout_of, loop_work
from npu.emulator.jit.kernels.matmul import Sizes
from npu.emulator.jit.llvm.target import MAX_LANES, Target
from npu.emulator.jit.looped.expressions import compute
from npu.emulator.jit.looped.grids import AttentionGrid
from npu.emulator.jit.looped.jobs import (
    KEYS_READY,
    VALUES_READY,
    JobBuilder,
    JobPlan,
    Part,
    job_size,
)
from npu.emulator.jit.looped.panels import in_panels, is_in_panels
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.instructions import PANEL
from npu.isa.looped.program import Attention, TileLoop

_QUERIES, _KEYS, _VALUES, _MASKS = range(4)
# The first axis of the grid, which is never cut. A job that skips masked keys shortens it.
_KEY_COUNT = job_size(0)


def attention_plan(loop: TileLoop, head: Attention, cpu: Target) -> JobPlan:
    return _Planner(loop, head, cpu).plan()


def _pitch(columns: int) -> int:
    """Whole panels, and a vector more so that the rows spread over the sets of the cache."""
    return (columns + PANEL - 1) // PANEL * PANEL + MAX_LANES


class _Planner:
    def __init__(self, loop: TileLoop, head: Attention, cpu: Target) -> None:
        self._loop, self._head, self._cpu, self._job = loop, head, cpu, JobBuilder()
        *self._outer, self._depth = head.queries.shape
        self._keys, self._columns = head.values.shape[-2:]
        self._queries = self._part(_QUERIES, len(self._outer))
        self._rows = self._queries[0].shape[:-1]

    def plan(self) -> JobPlan:
        job, head, rank = self._job, self._head, len(self._outer)
        queries = self._left(self._queries)
        keys = self._right(_KEYS, Predicate(KEYS_READY, sets=KEYS_READY))
        values = self._right(_VALUES, Predicate(VALUES_READY, sets=VALUES_READY))
        others = [self._part(n, rank) for n in range(_MASKS, len(self._loop.tiles))]
        masks, epilogue = others[: len(head.masks)], others[len(head.masks) :]

        sums = self._by_key(DType.FP32)
        if work := masking_work(
            self._cpu,
            head,
            [sums[0], *(x for x, _ in masks)],
            queries.row_bytes,
            keys[0],
            values[0],
        ):
            job.call(work, sums[1], *(at for _, at in masks), queries.location, keys[1], values[1])
        self._multiply(queries, keys, sums, self._depth, _KEY_COUNT)
        weights = self._softmax(sums, masks)

        result, home = job.dense(DType.FP32, (*self._rows, _pitch(self._columns)))
        self._multiply(weights, values, (result, home), _KEY_COUNT, self._columns)
        parts = [(result.sliced(-1, 0, self._columns), home), *epilogue]
        shape, may_stage = (*self._rows, self._columns), self._columns >= PANEL // 4
        compute(job, self._cpu, self._loop.expression, shape, (), parts, may_stage)
        lengths = (self._keys, *self._outer)
        return job.plan(AttentionGrid(lengths, self._depth + self._columns, head.batch_rank))

    def _part(self, number: int, cut: int) -> Part:
        """A job's part of a tile whose first `cut` axes are the grid's, without the batch's."""
        axes = [None, *(n if n < cut else None for n in range(len(self._outer)))]
        tile, location = self._job.part(number, self._loop.tiles[number], axes)
        rank = self._head.batch_rank
        return tile.viewed(tile.shape[rank:], tile.strides[rank:]), location

    def _left(self, part: Part) -> Rows:
        tile, source = part
        whole = tile._replace(shape=self._head.queries.shape[self._head.batch_rank :])
        rows = left_rows(self._cpu, whole, tile.shape, self._depth, DType.FP32, Reading.DIRECT)
        return self._job.prepare(rows, source, Predicate())

    def _right(self, number: int, once: Predicate) -> Part:
        """As (depth, columns), whose rows are contiguous and padded to whole panels."""
        tile, _ = part = self._part(number, self._head.batch_rank)
        if is_in_panels(tile):
            return part
        packed, location = in_panels(self._job, self._cpu, part, _pitch(tile.shape[-1]), once)
        return packed.sliced(-1, 0, tile.shape[-1]), location

    def _by_key(self, dtype: DType) -> Part:
        """Scratch with an element for each score."""
        tile, location = self._job.dense(dtype, (*self._rows, _pitch(self._keys)))
        return tile.sliced(-1, 0, _KEY_COUNT), location

    def _multiply(self, left: Rows, right: Part, sums: Part, depth: int, columns: int) -> None:
        job, (tile, at) = self._job, right
        strides = (0, PANEL, tile.strides[0]), (0, sums[0].strides[-2]), left.row_bytes
        sizes = Sizes(1, math.prod(self._rows), depth, columns, *strides)
        work = gemm_work(self._cpu, DType.FP32, tile.dtype, sizes, ahead_bytes=1)
        widened = job.private(work.scratch_bytes)
        job.call(work._replace(scratch_bytes=0), left.location, at, sums[1], at, widened)

    def _softmax(self, sums: Part, masks: list[Part]) -> Rows:
        """The weights replace the sums. What the card holds in FP16 is rounded on the way."""
        head = self._head
        scores = sums if head.score_type is DType.FP32 else self._by_key(head.score_type)
        weights = sums if head.weight_type is DType.FP32 else self._by_key(head.weight_type)
        self._convert(sums, scores)
        shape, parts = sums[0].shape, [scores, *masks, weights]
        layouts = tuple(layout_of(tile) for tile, _ in parts)
        work = loop_work(self._cpu, shape, layouts, head.scalars, head.steps, (len(shape) - 1,))
        most = dims.substitute(work.scratch_bytes, {repr(_KEY_COUNT): self._keys})
        self._job.call(work._replace(scratch_bytes=cast(int, most)), *(at for _, at in parts))
        self._convert(weights, sums)
        return Rows(sums[1], sums[0].strides[-2] * DType.FP32.size_bytes)

    def _convert(self, source: Part, target: Part) -> None:
        if source is not target:
            layouts = layout_of(source[0]), layout_of(target[0])
            self._job.call(loop_work(self._cpu, source[0].shape, layouts), source[1], target[1])
