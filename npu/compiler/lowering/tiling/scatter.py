"""Tiles a scatter: the NPCs convert its rows to the table's type, and sysDMA stores them."""

import math
from collections.abc import Iterator
from itertools import cycle

from npu.compiler.lowering.budget import Budget
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.tiling.boxes import box_count, largest_box
from npu.compiler.lowering.tiling.iterations import (
    BoxWork,
    DoubleBuffers,
    Iteration,
    L1Need,
    TiledKernel,
    fits,
)
from npu.isa.instructions import Scatter, Vector
from npu.isa.tile import Shape, Space, boxes


def tile_scatter(kernel: Kernel, reduction: str | None, budget: Budget, l1: range) -> TiledKernel:
    """A box is one iteration, so rows reach sysDMA in order, and the last repeated index wins."""
    (indices,), (updates,) = kernel.head_operands, kernel.expression.inputs
    table, origin = kernel.expression.target, kernel.expression.origin
    # On their way out, the indices take room as data even if they came from the weights.
    outgoing = indices.at(Space.DDR, 0)

    def needs(box: Shape) -> list[L1Need]:
        rows = [L1Need.of(each, math.prod(box)) for each in (updates, table)]
        return [*rows, L1Need.of(indices, box[0]), L1Need.of(outgoing, box[0])]

    shape = updates.shape
    size = largest_box(shape, range(len(shape)), lambda box: fits(budget, needs(box)))

    def work() -> Iterator[BoxWork]:
        buffers = [DoubleBuffers(budget, l1, needs(size)) for _ in range(budget.npcs)]
        for npc, box in zip(cycle(range(budget.npcs)), boxes(shape, size)):
            iteration = Iteration(buffers[npc])
            rows = iteration.load(0, updates.part(box), iteration.inputs, origin)
            if rows.dtype is not table.dtype:
                given, rows = rows, iteration.room(1, table.dtype, rows.shape)
                iteration.expression.append(Vector(rows.shape, (given,), (), (), (), rows, origin))
            columns = table.part((range(table.shape[0]), *box[1:]))
            listed = iteration.load(2, indices.part(box[:1]), iteration.inputs, origin)
            iteration.stores.append(Scatter(rows, listed, columns, reduction, origin))
            yield npc, [iteration]

    return TiledKernel(box_count(shape, size), work())
