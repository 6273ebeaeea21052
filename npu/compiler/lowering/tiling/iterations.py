"""An iteration of a tile loop: what one NPC holds in L1 at a time, with its loads and stores."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from npu.compiler.lowering.budget import Budget
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.tiling.geometry import overlap
from npu.hardware.spec import CardSpec
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Instruction, Step, Vector
from npu.isa.memory import aligned
from npu.isa.tile import Box, Shape, Space, Tile, dense_strides

_HOMES = tuple(Space)
# What the less busy of sysDMA and the NPCs still counts for: neighbouring kernels can use its time.
_SLACK_WORTH = 0.25


class L1Need(NamedTuple):
    """The L1 that one operand takes. It is in the weight buffer if its `home` is the weights."""

    size_bytes: int
    home: Space = Space.L1

    @classmethod
    def of(cls, tile: Tile, elements: int) -> "L1Need":
        return cls(aligned(elements * tile.dtype.size_bytes), tile.space)


class DoubleBuffers:
    """One NPC's L1 during a kernel: two slots for each operand, by its number in `needs`.

    Iterations alternate between them, so that one is filled while the other is read. If there is no
    room for two, each operand has a single slot. `counts` sets the number for each instead.
    """

    def __init__(
        self, budget: Budget, l1: range, needs: Sequence[L1Need], counts: Sequence[int] = ()
    ) -> None:
        spec, (data_bytes, weight_bytes, _) = budget.spec, _totals(needs)
        self.is_double = 2 * data_bytes <= len(l1) and 2 * weight_bytes <= spec.l1_weight_bytes
        free = {False: l1.start, True: spec.l1_data_bytes}
        self._slots: list[list[tuple[int, Tile | None]]] = []  # The last used comes last.
        counts = counts or [1 + self.is_double] * len(needs)
        for (size_bytes, home), count in zip(needs, counts, strict=True):
            for_weights = home is Space.WEIGHTS
            self._slots.append([])
            for _ in range(count):
                self._slots[-1].append((free[for_weights], None))
                free[for_weights] += size_bytes

    def slot(self, operand: int, content: Tile | None) -> tuple[int, bool]:
        """The address for the operand's next tile, and whether `content` is already there."""
        slots = self._slots[operand]
        if content is None or slots[-1][1] != content:
            address, held = slots.pop(0)
            slots.append((address, content))
            return address, content is not None and held == content
        return slots[-1][0], True


class Iteration:
    """Its copies go straight between L1 and a tensor's home. Phasing stages them through LLB."""

    def __init__(self, buffers: DoubleBuffers) -> None:
        self.buffers = buffers
        self.operands: list[Instruction] = []  # Loads for the product.
        self.product: list[Instruction] = []
        self.inputs: list[Instruction] = []  # Loads for the expression.
        self.expression: list[Instruction] = []
        self.stores: list[Instruction] = []

    @property
    def instructions(self) -> list[Instruction]:
        return [*self.operands, *self.product, *self.inputs, *self.expression, *self.stores]

    def room(self, operand: int, dtype: DType, shape: Shape) -> Tile:
        return Tile.dense(Space.L1, self.buffers.slot(operand, None)[0], dtype, shape)

    def load(self, operand: int, tile: Tile, loads: list[Instruction], origin: str) -> Tile:
        """Have each element of `tile` in L1 once, however often the tile repeats it."""
        if tile.space is Space.L1:
            return tile
        sizes, source_strides, strides = _covering_view(tile.shape, tile.strides)
        source = Tile(tile.space, tile.address, tile.dtype, sizes, source_strides)
        address, is_there = self.buffers.slot(operand, source)
        if not is_there:
            loads.append(Copy(source, Tile.dense(Space.L1, address, tile.dtype, sizes), origin))
        return Tile(Space.L1, address, tile.dtype, tile.shape, strides)

    def finish(self, expression: Vector, box: Box, operand: int, *first: Tile) -> None:
        """Load a box of the inputs that follow `first`, compute it and store it.

        Those inputs and the result are the operands from number `operand` on.
        """
        if not first and _is_move(expression):
            self._move(expression, box, operand)
            return
        origin, inputs = expression.origin, list(first)
        for number, tile in enumerate(expression.inputs, operand):
            inputs.append(self.load(number, tile.broadcast_part(box), self.inputs, origin))
        result = target = expression.target.broadcast_part(box)
        if not _writes_in_place(expression):
            result = self.room(operand + len(expression.inputs), target.dtype, target.shape)
            self.stores.append(Copy(result, target, origin))
        shape, scalars, steps = tuple(map(len, box)), expression.scalars, expression.steps
        vector = Vector(shape, tuple(inputs), scalars, steps, expression.row_axes, result, origin)
        self.expression.append(vector)

    def _move(self, expression: Vector, box: Box, operand: int) -> None:
        """The load and the store each keep their tensor's own order, and MTE transposes in L1."""
        source, target = (x.broadcast_part(box) for x in (expression.inputs[0], expression.target))
        reading, writing, origin = _memory_order(source), _memory_order(target), expression.origin
        local = self.load(operand, source.transposed(reading), self.inputs, origin)
        result = target = target.transposed(writing)
        if not _writes_in_place(expression):
            result = self.room(operand + 1, target.dtype, target.shape)
            self.stores.append(Copy(result, target, origin))
        turned = local.transposed([reading.index(axis) for axis in writing])
        self.expression.append(Copy(turned, result, origin))


# The iterations for one box of a kernel's result, with the NPC that executes them.
BoxWork = tuple[int, list[Iteration]]


class Cost(NamedTuple):
    """Estimated cycles: of the busiest NPC, and of sysDMA for weights and for other tensors."""

    npc: float
    weights: float = 0
    staging: float = 0

    @property
    def cycles(self) -> float:
        """For comparing the tilings of one kernel."""
        both = self.npc, self.weights + self.staging
        return max(both) + _SLACK_WORTH * min(both)


def ddr_cost(npc: float, moved_bytes: Iterable[tuple[Space, float]], spec: CardSpec) -> Cost:
    """Takes the bytes that are moved to or from each memory."""
    cycles = dict.fromkeys(_HOMES, 0.0)
    for home, size_bytes in moved_bytes:
        cycles[home] += size_bytes / spec.ddr_bytes_per_cycle
    return Cost(npc, cycles[Space.WEIGHTS], cycles[Space.DDR])


class TiledKernel(NamedTuple):
    """A choice of tiles. Instructions are made on demand, so that a choice is cheap to price.

    `work` takes the kernel, or another NPC's share of it. It gives `stages` iterations for a tile.
    """

    iterations: int
    cost: Cost
    work: Callable[[Kernel], Iterator[BoxWork]]
    stages: int = 1


def fits(budget: Budget, needs: Iterable[L1Need]) -> bool:
    data_bytes, weight_bytes, staging_bytes = _totals(needs)
    in_l1 = data_bytes <= budget.data_bytes and weight_bytes <= budget.weight_bytes
    return in_l1 and staging_bytes <= budget.staging_bytes


def copied_tiles(expression: Vector) -> tuple[Tile | None, ...]:
    """The inputs and the target, without their addresses. None for those used where they are."""
    inputs = [None if tile.space is Space.L1 else tile for tile in expression.inputs]
    target = None if _writes_in_place(expression) else expression.target
    return tuple(tile and tile.at(tile.space, 0) for tile in (*inputs, target))


def box_needs(tiles: Iterable[Tile | None], box: Shape) -> list[L1Need]:
    """At most what `Iteration.finish` takes for a box of this size of the `copied_tiles`."""
    return [L1Need.of(t, math.prod(map(min, t.shape, box))) if t else L1Need(0) for t in tiles]


def loaded_elements(tile: Tile, box: Shape) -> int:
    """What `Iteration.load` takes for a part of this size."""
    return 0 if tile.space is Space.L1 else math.prod(_covering_view(box, tile.strides)[0])


def _totals(needs: Iterable[L1Need]) -> tuple[int, int, int]:
    """The bytes of data, of weights, and of the data that must be staged."""
    totals = dict.fromkeys(_HOMES, 0)
    for size_bytes, home in needs:
        totals[home] += size_bytes
    weight_bytes = totals.pop(Space.WEIGHTS)
    return sum(totals.values()), weight_bytes, totals[Space.DDR]


def _is_move(expression: Vector) -> bool:
    """A cast to the type that a tensor already has, which is how a graph asks MTE to reorder it."""
    dtype, shape = expression.target.dtype, expression.target.shape
    is_cast = expression.steps == (Step("cast", dtype.in_registers, (0,)),)
    return is_cast and [(x.dtype, x.shape) for x in expression.inputs] == [(dtype, shape)]


def _memory_order(tile: Tile) -> list[int]:
    return sorted(range(len(tile.shape)), key=lambda axis: -abs(tile.strides[axis]))


def _writes_in_place(expression: Vector) -> bool:
    target = expression.target
    return target.space is Space.L1 and not any(overlap(target, t) for t in expression.inputs)


@lru_cache(maxsize=4096)
def _covering_view(
    shape: Shape, strides: tuple[int, ...]
) -> tuple[Shape, tuple[int, ...], tuple[int, ...]]:
    """A view without repeats that covers this one, and this one's strides on a dense copy of it.

    Axes that overlap or abut, as a convolution's windows do, are merged, so a tile's halo is loaded
    once. The last axis comes first, so that it is contiguous in L1 for the engines' vectors.
    """
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    merged: list[list[int]] = []  # [size, stride], innermost first.
    # For each axis: its merged axis, and its stride in that.
    members: dict[int, tuple[int, int]] = {}
    for axis in moving[-1:] + sorted(moving[:-1], key=lambda each: abs(strides[each])):
        for number, outer in enumerate(merged):
            step, misses = divmod(strides[axis], outer[1])
            if not misses and 0 < step <= outer[0]:
                outer[0] += (shape[axis] - 1) * step
                members[axis] = (number, step)
                break
        else:
            members[axis] = (len(merged), 1)
            merged.append([shape[axis], strides[axis]])
    sizes = tuple(size for size, _ in reversed(merged))
    dense = dense_strides(sizes)[::-1]
    local = [dense[members[a][0]] * members[a][1] if a in members else 0 for a in range(len(shape))]
    return sizes, tuple(stride for _, stride in reversed(merged)), tuple(local)
