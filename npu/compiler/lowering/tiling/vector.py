"""Tiles a kernel that needs only the VME, and sysDMA if it gathers or scatters."""

import math
from collections.abc import Iterator
from itertools import cycle

from npu.compiler.ir import primitives
from npu.compiler.lowering.budget import Budget
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.tiling.geometry import box_count, largest_box
from npu.compiler.lowering.tiling.iterations import (
    BoxWork,
    Cost,
    DoubleBuffers,
    Iteration,
    L1Need,
    TiledKernel,
    box_needs,
    copied_tiles,
    ddr_cost,
    fits,
)
from npu.isa.costs import mte_cycles, vector_cycles
from npu.isa.instructions import Gather, Scatter, Vector
from npu.isa.memory import aligned
from npu.isa.tile import Shape, Space, boxes
from npu.isa.verification.verifier import MAX_ELEMENTS

# Below this, setting up another NPC costs more than it saves.
_MIN_ELEMENTS_PER_NPC = 4096


def tile_vector(kernel: Kernel, budget: Budget, l1: range) -> TiledKernel:
    expression, tiles = kernel.expression, copied_tiles(kernel.expression)
    shape = expression.shape
    share = max(math.ceil(math.prod(shape) / budget.npcs), _MIN_ELEMENTS_PER_NPC)
    gathered_bytes = sum(table.dtype.size_bytes for table in kernel.head_operands[:1])

    def needs(box: Shape) -> list[L1Need]:
        # Gathered rows count as data even if their table is a weight: they depend on the inputs.
        return [L1Need(aligned(math.prod(box) * gathered_bytes), Space.DDR), *box_needs(tiles, box)]

    def has_room(box: Shape) -> bool:
        return math.prod(box) <= min(share, MAX_ELEMENTS) and fits(budget, needs(box))

    outer_axes = [axis for axis in range(len(shape)) if axis not in expression.row_axes]
    size = largest_box(shape, outer_axes, has_room)

    def work(kernel: Kernel) -> Iterator[BoxWork]:
        buffers = [DoubleBuffers(budget, l1, needs(size)) for _ in range(budget.npcs)]
        expression = kernel.expression
        for npc, box in zip(cycle(range(budget.npcs)), boxes(expression.shape, size)):
            iteration = Iteration(buffers[npc])
            if not isinstance(kernel.head, primitives.Gather):
                iteration.finish(expression, box, 1)
            else:
                table, indices = kernel.head_operands
                rows = iteration.room(0, table.dtype, tuple(map(len, box)))
                columns = table.part((range(table.shape[0]), *box[1:]))
                listed, from_end = indices.part(box[:1]), kernel.head.from_end
                iteration.inputs.append(Gather(columns, listed, rows, expression.origin, from_end))
                iteration.finish(expression, box, 1, rows)
            yield npc, [iteration]

    count, part = box_count(shape, size), Kernel(expression).part([*map(range, size)])
    local = part.with_tiles(lambda tile: tile.at(Space.L1, 0)).expression
    vme = vector_cycles(local, budget.spec)
    return TiledKernel(count, _cost(count, vme, needs(size), budget), work)


def _cost(count: int, vme: float, needs: list[L1Need], budget: Budget) -> Cost:
    """Of so many iterations, each of which moves what it `needs`."""
    spec, turns = budget.spec, math.ceil(count / budget.npcs)
    kernels = spec.npcs_per_cluster // budget.npcs
    sharers = min(count * kernels, spec.npcs_per_cluster)
    mte = sum(mte_cycles(x.size_bytes, spec, sharers) for x in needs if x.size_bytes)
    moved = ((home, size * (count * kernels if home is Space.DDR else 1)) for size, home in needs)
    return ddr_cost(turns * max(vme, mte) + min(vme, mte), moved, spec)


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

    def work(_: Kernel) -> Iterator[BoxWork]:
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

    count = box_count(shape, size)
    return TiledKernel(count, _cost(count, 0, needs(size), budget), work)
