"""Tiles a GEMM: each box of the result accumulates in IM, and its epilogue runs on the VME."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from npu.compiler.ir.primitives import Contract
from npu.compiler.lowering.budget import Budget
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.tiling.gemm_search import Gemm, Tiling, choose_tiling
from npu.compiler.lowering.tiling.geometry import box_count
from npu.compiler.lowering.tiling.iterations import (
    BoxWork,
    DoubleBuffers,
    Iteration,
    L1Need,
    TiledKernel,
    copied_tiles,
)
from npu.isa.costs import vector_cycles
from npu.isa.dtypes import DType
from npu.isa.instructions import BYTE_TYPES, PANEL, Copy, Matmul
from npu.isa.tile import Box, Shape, Space, Tile, boxes, dense_strides

_LEFT, _RIGHT, _EPILOGUE = range(3)


def tile_gemm(kernel: Kernel, budget: Budget, l1: range, host: HostCosts | None) -> TiledKernel:
    flat = _with_flat_rows(kernel)
    gemm = _described(flat, budget)
    tiling, cost = choose_tiling(gemm, host)

    def work(share: Kernel) -> Iterator[BoxWork]:
        return _Tiler(share if flat is kernel else _with_flat_rows(share), gemm, tiling).work(l1)

    whole, box = ((*x.outer, x.panels, *x.depth) for x in (gemm, tiling))
    return TiledKernel(box_count(whole, box), cost, work)


def _with_flat_rows(kernel: Kernel) -> Kernel:
    """One axis of rows can be cut more evenly than several, if every operand allows it."""
    expression, (left, right) = kernel.expression, kernel.head_operands
    rows = slice(cast(Contract, kernel.head).batch_rank, len(expression.shape) - 1)
    if rows.stop - rows.start == 1:
        return kernel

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


def _sum_type(left: Tile) -> DType:
    return DType.INT32 if left.dtype in BYTE_TYPES else DType.FP32


def _described(kernel: Kernel, budget: Budget) -> Gemm:
    expression, (left, right) = kernel.expression, kernel.head_operands
    contract = cast(Contract, kernel.head)
    in_panels = expression.shape[-1] % PANEL == 0 and right.strides[-1] == 1
    in_place = right.space is Space.L1 and in_panels and _sum_type(left) is DType.FP32
    in_place = in_place and contract.packed_columns is None
    in_place &= right.reshaped((math.prod(right.shape[:-2]), *right.shape[-2:])) is not None
    sums = Tile.dense(Space.IM, 0, _sum_type(left), expression.shape)
    inputs = (sums, *(tile.at(Space.L1, 0) for tile in expression.inputs))
    return Gemm(
        expression.shape,
        contract.batch_rank,
        left.at(left.space, 0),
        right.at(right.space, 0),
        not in_place,
        copied_tiles(expression),
        vector_cycles(replace(expression, inputs=inputs), budget.spec),
        budget,
        contract.approximate,
        contract.encoding,
    )


class _Tiler:
    """The kernel may have fewer rows than `gemm`."""

    def __init__(self, kernel: Kernel, gemm: Gemm, tiling: Tiling) -> None:
        self._expression, self._gemm, self._tiling = kernel.expression, gemm, tiling
        self._left, self._right = kernel.head_operands
        self._origin, self._form = kernel.head_origin, (gemm.approximate, gemm.encoding)
        self._batch_rank = gemm.batch_rank
        self._packed = cast(Contract, kernel.head).packed_columns is not None
        self._columns, self._sum_type = gemm.shape[-1], _sum_type(gemm.left)

    def work(self, l1: range) -> Iterator[BoxWork]:
        gemm, tiling, budget = self._gemm, self._tiling, self._gemm.budget
        needs = self._needs()
        buffers = [DoubleBuffers(budget, l1, needs) for _ in range(budget.npcs)]
        outers = list(boxes(self._expression.shape[:-1], tiling.outer))
        widths = [panels for (panels,) in boxes((gemm.panels,), (tiling.panels,))]
        pairs = ((outer, panels) for outer in outers for panels in widths)
        if tiling.rows_first:
            pairs = ((o, panels) for panels in widths for o in outers)
        for number, (outer, panels) in enumerate(pairs):
            turn, npc = divmod(number, budget.npcs)
            yield npc, self._box_work(buffers[npc], turn % 2 * budget.sums_bytes, outer, panels)

    def _needs(self) -> list[L1Need]:
        """The most L1 that any iteration needs. At an edge, sliding windows may overlap less."""
        gemm, tiling, rank = self._gemm, self._tiling, len(self._tiling.outer)
        axes = zip(gemm.left.shape, tiling.outer + tiling.depth, strict=True)
        sizes = itertools.product(*({step, size % step or step} for size, step in axes))
        every = (gemm.needs(size[:rank], tiling.panels, size[rank:]) for size in sizes)
        return [max(each) for each in zip(*every, strict=True)]

    def _box_work(
        self, buffers: DoubleBuffers, im: int, outer: Box, panels: range
    ) -> list[Iteration]:
        sizes, width = tuple(map(len, outer)), len(panels) * PANEL
        batch, rows = math.prod(sizes[: self._batch_rank]), math.prod(sizes[self._batch_rank :])
        sums = Tile.dense(Space.IM, im, self._sum_type, (batch, rows, width))
        columns = range(panels.start * PANEL, min(panels.stop * PANEL, self._columns))
        iterations: list[Iteration] = []
        depth = range(0)
        for part in boxes(self._gemm.depth, self._tiling.depth):
            depth = range(depth.stop, depth.stop + math.prod(map(len, part)))
            iteration = Iteration(buffers)
            source = self._left.part((*outer, *part))
            left = iteration.load(_LEFT, source, iteration.operands, self._origin)
            right = self._load_right(iteration, outer[: self._batch_rank], depth, panels, columns)
            lead = depth.start % self._gemm.word.depth if self._packed else 0
            iteration.product.append(
                Matmul(left, right, sums, depth.start > 0, self._origin, lead, *self._form)
            )
            iterations.append(iteration)
        padded = Tile.dense(Space.IM, im, sums.dtype, (*sizes, width))
        result = padded.along(-1, range(len(columns)))
        iterations[-1].finish(self._expression, (*outer, columns), _EPILOGUE, result)
        return iterations

    def _load_right(
        self, iteration: Iteration, batch: Box, depth: range, panels: range, columns: range
    ) -> Tile:
        """Load part of the right operand, and give it in the panels that the MME takes."""
        right, sizes, word = self._right, tuple(map(len, batch)), self._gemm.word
        if self._packed:
            source = right.part((*batch, panels, word.holding(depth), range(word.size)))
            address, is_there = iteration.buffers.slot(_RIGHT, source)
            local = Tile.dense(Space.L1, address, right.dtype, source.shape)
            if not is_there:
                iteration.operands.append(Copy(source, local, self._origin))
            shape = (math.prod(sizes), *source.shape[-3:])
            return local.viewed(shape, dense_strides(shape))
        source, together = right.part((*batch, depth, columns)), word.depth
        count, width = math.ceil(len(depth) / together), len(panels) * PANEL * together
        shape = (math.prod(sizes), len(panels), count, PANEL * together)
        if not self._gemm.copies_right:
            flat = source.reshaped((shape[0], count, width))
            assert flat, "the batch axes of an operand that is used in place merge"
            return flat.viewed(shape, (flat.strides[0], PANEL, flat.strides[1], 1))
        address, is_there = iteration.buffers.slot(_RIGHT, source)
        local = Tile.dense(Space.L1, address, right.dtype, (*sizes, count, width))
        for place in range(0 if is_there else min(together, len(depth))):
            depths = range(place, len(depth), together)
            places = range(place, len(columns) * together, together)
            target = local.along(-2, range(len(depths))).along(-1, places)
            iteration.operands.append(Copy(source.along(-2, depths), target, self._origin))
        return local.viewed(shape, (count * width, PANEL * together, width, 1))
