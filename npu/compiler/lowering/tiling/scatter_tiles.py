"""Tiles a scatter: the NPCs bring its rows to the table's type, and sysDMA puts them in place."""

import math
from collections.abc import Iterator
from itertools import cycle

from npu.compiler.lowering.budget import Budget
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.tiling.boxes import box_count, largest_box
from npu.compiler.lowering.tiling.steps import Job, Jobs, Need, TileStep, Workspace, fits
from npu.isa.instructions import Scatter, Vector
from npu.isa.tile import Shape, Space, boxes


def scatter_jobs(kernel: Kernel, reduction: str | None, budget: Budget, l1: range) -> Jobs:
    """Jobs of one step reach sysDMA's list in order, which decides between repeated indices."""
    (indices,), (updates,) = kernel.head_operands, kernel.expression.inputs
    table, origin = kernel.expression.target, kernel.expression.origin
    # On their way out, the indices take room as data even if they came from the weights.
    outgoing = indices.at(Space.DDR, 0)

    def needs(box: Shape) -> list[Need]:
        rows = [Need.of(each, math.prod(box)) for each in (updates, table)]
        return [*rows, Need.of(indices, box[0]), Need.of(outgoing, box[0])]

    shape = updates.shape
    size = largest_box(shape, range(len(shape)), lambda box: fits(budget, needs(box)))

    def jobs() -> Iterator[Job]:
        workspaces = [Workspace(budget, l1, needs(size)) for _ in range(budget.npcs)]
        for npc, box in zip(cycle(range(budget.npcs)), boxes(shape, size)):
            step = TileStep(workspaces[npc])
            rows = step.load(0, updates.part(box), step.inputs, origin)
            if rows.dtype is not table.dtype:
                given, rows = rows, step.room(1, table.dtype, rows.shape)
                step.expression.append(Vector(rows.shape, (given,), (), (), (), rows, origin))
            columns = table.part((range(table.shape[0]), *box[1:]))
            listed = step.load(2, indices.part(box[:1]), step.inputs, origin)
            step.stores.append(Scatter(rows, listed, columns, reduction, origin))
            yield npc, [step]

    return Jobs(box_count(shape, size), jobs())
