"""Tiles a contraction: each job sums one box of the result in IM, then finishes it on the VME."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from npu.compiler.primitives import Contract
from npu.compiler.schedule.boxes import box_count, boxes, largest_box
from npu.compiler.schedule.budget import Budget
from npu.compiler.schedule.kernels import Kernel
from npu.compiler.schedule.steps import Job, TileStep, expression_needs, fits
from npu.isa.dtypes import DType
from npu.isa.instructions import BYTE_TYPES, PANEL, QUAD, Matmul
from npu.isa.tile import Box, Shape, Space, Tile, dense_strides

# A box must leave room for this much depth in a step, or it would be mostly loads and stores of IM.
_MIN_STEP_DEPTH = 128
# An estimate of what it costs to start a step's instructions. The vendor publishes none.
_STEP_SETUP_CYCLES = 200
# Each of the MME's units does two INT8 multiply-adds in the time of an FP16 one.
_INT8_SPEEDUP = 2


@dataclass(frozen=True)
class _Tiling:
    outer: Shape  # Of the batch and row axes.
    panels: int
    depth: Shape


def matmul_jobs(kernel: Kernel, contract: Contract, budget: Budget) -> Iterator[Job]:
    return _Tiler(_with_flat_rows(kernel, contract), contract, budget).jobs()


def _with_flat_rows(kernel: Kernel, contract: Contract) -> Kernel:
    """One axis of rows can be cut more evenly than several, if every operand allows it."""
    expression, (left, right) = kernel.expression, kernel.head_operands
    rows = slice(contract.batch_rank, len(expression.shape) - 1)

    def flat(shape: Shape) -> Shape:
        return (*shape[: rows.start], math.prod(shape[rows]), *shape[rows.stop :])

    tiles = []
    for tile in (left, expression.target, *expression.inputs):
        all_or_none = math.prod(tile.shape[rows]) in (1, math.prod(expression.shape[rows]))
        if not all_or_none or (reshaped := tile.reshaped(flat(tile.shape))) is None:
            return kernel
        tiles.append(reshaped)
    left, target, *inputs = tiles
    expression = replace(expression, shape=target.shape, inputs=tuple(inputs), target=target)
    return replace(kernel, expression=expression, head_operands=(left, right))


class _Tiler:
    def __init__(self, kernel: Kernel, contract: Contract, budget: Budget) -> None:
        self._expression, self._budget = kernel.expression, budget
        self._left, self._right = kernel.head_operands
        self._origin = kernel.head_origin
        self._batch_rank, self._packed = contract.batch_rank, contract.packed_columns is not None
        self._outer, self._columns = self._expression.shape[:-1], self._expression.shape[-1]
        self._depth = self._left.shape[len(self._outer) :]
        self._panels = math.ceil(self._columns / PANEL)
        self._of_bytes = self._left.dtype in BYTE_TYPES
        self._sum_type, self._together = (DType.INT32, QUAD) if self._of_bytes else (DType.FP32, 1)

    def jobs(self) -> Iterator[Job]:
        tiling = min(self._candidates(), key=self._cycles)
        for outer in boxes(self._outer, tiling.outer):
            for (panels,) in boxes((self._panels,), (tiling.panels,)):
                yield self._job(outer, panels, tiling.depth)

    def _candidates(self) -> Iterator[_Tiling]:
        """Columns and rows cut into powers of two, and further where they would not fit."""
        npcs = self._budget.spec.npcs_per_cluster
        widths = {math.ceil(self._panels / 2**n) for n in range(self._panels.bit_length() + 1)}
        for panels in sorted(widths, reverse=True):
            if panels == 1 or self._box_fits((1,) * len(self._outer), panels):
                column_pieces = math.ceil(self._panels / panels)
                for row_pieces in {
                    math.ceil(npcs / column_pieces),
                    npcs // math.gcd(npcs, column_pieces),
                }:
                    yield self._tiling(panels, math.ceil(math.prod(self._outer) / row_pieces))

    def _tiling(self, panels: int, most_rows: int) -> _Tiling:
        def outer_fits(box: Shape) -> bool:
            return math.prod(box) <= most_rows and self._box_fits(box, panels)

        outer = largest_box(self._outer, range(len(self._outer)), outer_fits)

        def depth_fits(box: Shape) -> bool:
            return self._step_fits(outer, panels, math.prod(box))

        return _Tiling(outer, panels, largest_box(self._depth, range(len(self._depth)), depth_fits))

    def _box_fits(self, outer: Shape, panels: int) -> bool:
        box = (*outer, panels * PANEL)
        return (
            math.prod(box) * self._sum_type.size_bytes <= self._budget.spec.im_bytes
            and self._step_fits(outer, panels, min(math.prod(self._depth), _MIN_STEP_DEPTH))
            and fits(self._budget, expression_needs(self._expression, box))
        )

    def _step_needs(self, outer: Shape, panels: int, depth: int) -> list[tuple[Tile, int]]:
        columns = math.prod(outer[: self._batch_rank]) * panels * PANEL
        slack = 2 * (self._together - 1)  # A step may start and end inside a quad.
        return [(self._left, math.prod(outer) * depth), (self._right, columns * (depth + slack))]

    def _step_fits(self, outer: Shape, panels: int, depth: int) -> bool:
        return fits(self._budget, self._step_needs(outer, panels, depth))

    def _cycles(self, tiling: _Tiling) -> float:
        """Roughly how long the busiest NPC takes."""
        spec, depth = self._budget.spec, math.prod(self._depth)
        jobs = box_count((*self._outer, self._panels), (*tiling.outer, tiling.panels))
        macs = math.prod(tiling.outer) * tiling.panels * PANEL * depth
        needs = self._step_needs(tiling.outer, tiling.panels, depth)
        loaded_bytes = sum(tile.dtype.size_bytes * elements for tile, elements in needs)
        setup = (box_count(self._depth, tiling.depth) + 1) * _STEP_SETUP_CYCLES
        rate = spec.mme_macs_per_cycle * (_INT8_SPEEDUP if self._of_bytes else 1)
        cycles = macs / rate + loaded_bytes / spec.mte_bytes_per_cycle + setup
        return math.ceil(jobs / spec.npcs_per_cluster) * cycles

    def _job(self, outer: Box, panels: range, depth_box: Shape) -> Job:
        spec, origin = self._budget.spec, self._origin
        sizes, width = tuple(map(len, outer)), len(panels) * PANEL
        batch, rows = math.prod(sizes[: self._batch_rank]), math.prod(sizes[self._batch_rank :])
        sums = Tile.dense(Space.IM, 0, self._sum_type, (batch, rows, width))
        columns = range(panels.start * PANEL, min(panels.stop * PANEL, self._columns))
        job: Job = []
        depth = range(0)
        for part in boxes(self._depth, depth_box):
            depth = range(depth.stop, depth.stop + math.prod(map(len, part)))
            step = TileStep(spec, origin)
            left = step.load(self._left.part((*outer, *part)))
            right = self._load_right(step, outer[: self._batch_rank], depth, panels, columns)
            lead = depth.start % self._together if self._packed else 0
            step.instructions.append(Matmul(left, right, sums, depth.start > 0, origin, lead))
            job.append(step)
        result = Tile.dense(Space.IM, 0, sums.dtype, (*sizes, width)).along(-1, range(len(columns)))
        job.append(TileStep(spec, self._expression.origin))
        job[-1].finish(self._expression, (*outer, columns), result)
        return job

    def _load_right(
        self, step: TileStep, batch: Box, depth: range, panels: range, columns: range
    ) -> Tile:
        """Load part of the right operand, and give it in the panels that the MME takes."""
        right, sizes, together = self._right, tuple(map(len, batch)), self._together
        if self._packed:
            words = range(depth.start // together, math.ceil(depth.stop / together))
            source = right.part((*batch, panels, words, range(PANEL * together)))
            local = step.room(right.dtype, source.shape, right.space)
            step.copy(source, local)
            shape = (math.prod(sizes), *source.shape[-3:])
            return local.viewed(shape, dense_strides(shape))
        count, width = math.ceil(len(depth) / together), len(panels) * PANEL * together
        local = step.room(right.dtype, (*sizes, count, width), right.space)
        for place in range(min(together, len(depth))):
            depths, places = depth[place::together], range(place, len(columns) * together, together)
            target = local.along(-2, range(len(depths))).along(-1, places)
            step.copy(right.part((*batch, depths, columns)), target)
        shape = (math.prod(sizes), len(panels), count, PANEL * together)
        return local.viewed(shape, (count * width, PANEL * together, width, 1))
