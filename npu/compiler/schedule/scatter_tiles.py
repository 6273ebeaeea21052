"""Tiles a scatter: the NPCs bring its rows to the table's type, and sysDMA puts them in place."""

import math
from collections.abc import Iterator

from npu.compiler.schedule.boxes import boxes, largest_box
from npu.compiler.schedule.budget import Budget
from npu.compiler.schedule.kernels import Kernel
from npu.compiler.schedule.steps import Job, TileStep, fits
from npu.isa.instructions import Scatter, Vector
from npu.isa.tile import Shape, Space


def scatter_jobs(kernel: Kernel, reduction: str | None, budget: Budget) -> Iterator[Job]:
    """Jobs of one step reach sysDMA's list in order, which decides between repeated indices."""
    (indices,), (updates,) = kernel.head_operands, kernel.expression.inputs
    table, origin = kernel.expression.target, kernel.expression.origin
    # On their way out, the indices take room as data even if they came from the weights.
    outgoing = indices.at(Space.DDR, 0)

    def has_room(box: Shape) -> bool:
        rows = [(each, math.prod(box)) for each in (updates, table)]
        return fits(budget, [*rows, (indices, box[0]), (outgoing, box[0])])

    shape = updates.shape
    for box in boxes(shape, largest_box(shape, range(len(shape)), has_room)):
        step = TileStep(budget.spec, origin)
        rows = step.load(updates.part(box))
        if rows.dtype is not table.dtype:
            given, rows = rows, step.room(table.dtype, rows.shape, Space.DDR)
            step.instructions.append(Vector(rows.shape, (given,), (), (), (), rows, origin))
        columns = table.part((range(table.shape[0]), *box[1:]))
        listed = step.load(indices.part(box[:1]))
        step.instructions.append(Scatter(rows, listed, columns, reduction, origin))
        yield [step]
