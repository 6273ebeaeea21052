"""Tiles a kernel that needs only the VME, and sysDMA if it starts with a gather."""

import math
from collections.abc import Iterator

from npu.compiler import primitives
from npu.compiler.schedule.boxes import boxes, largest_box
from npu.compiler.schedule.budget import Budget
from npu.compiler.schedule.kernels import Kernel
from npu.compiler.schedule.steps import Job, TileStep, expression_needs, fits
from npu.isa.instructions import Gather
from npu.isa.tile import Shape, Space

# Below this, setting up another NPC costs more than it saves.
_MIN_ELEMENTS_PER_NPC = 4096


def vector_jobs(kernel: Kernel, budget: Budget) -> Iterator[Job]:
    expression = kernel.expression
    shape = expression.shape
    share = max(math.ceil(math.prod(shape) / budget.spec.npcs_per_cluster), _MIN_ELEMENTS_PER_NPC)
    # Gathered rows count as data even if their table is a weight: they depend on the inputs.
    gathered = [table.at(Space.DDR, 0) for table in kernel.head_operands[:1]]

    def has_room(box: Shape) -> bool:
        needs = expression_needs(expression, box) + [(each, math.prod(box)) for each in gathered]
        return math.prod(box) <= share and fits(budget, needs)

    whole_rows = [axis for axis in range(len(shape)) if axis not in expression.row_axes]
    for box in boxes(shape, largest_box(shape, whole_rows, has_room)):
        step = TileStep(budget.spec, expression.origin)
        if not isinstance(kernel.head, primitives.Gather):
            step.finish(expression, box)
        else:
            table, indices = kernel.head_operands
            rows = step.room(table.dtype, tuple(map(len, box)), Space.DDR)
            columns = table.part((range(table.shape[0]), *box[1:]))
            listed, from_end = indices.part(box[:1]), kernel.head.from_end
            step.instructions.append(Gather(columns, listed, rows, step.origin, from_end))
            step.finish(expression, box, rows)
        yield [step]
