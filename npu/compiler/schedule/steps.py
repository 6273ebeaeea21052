"""A step: as much of a kernel as one NPC holds in L1 at a time, with its loads and stores."""

import math
from collections.abc import Iterable
from functools import lru_cache

from npu.compiler.schedule.budget import Budget
from npu.hardware.spec import CardSpec
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Instruction, Vector
from npu.isa.memory import aligned
from npu.isa.tile import Box, Shape, Space, Tile, dense_strides


class TileStep:
    """Its copies go straight between L1 and a tensor's home; `phases` routes them through LLB."""

    def __init__(self, spec: CardSpec, origin: str) -> None:
        self.instructions: list[Instruction] = []
        self.origin = origin
        self._free = {False: 0, True: spec.l1_data_bytes}

    def room(self, dtype: DType, shape: Shape, home: Space) -> Tile:
        """A dense tile of L1's weight buffer, if it is for weights, or else of its data buffer."""
        for_weights = home is Space.WEIGHTS
        tile = Tile.dense(Space.L1, self._free[for_weights], dtype, shape)
        self._free[for_weights] += aligned(tile.size_bytes)
        return tile

    def copy(self, source: Tile, target: Tile) -> None:
        self.instructions.append(Copy(source, target, self.origin))

    def load(self, tile: Tile) -> Tile:
        """Bring each element of `tile` into L1 once, however often the tile repeats it."""
        run_sizes, run_strides, strides = _runs(tile.shape, tile.strides)
        local = self.room(tile.dtype, run_sizes, tile.space)
        self.copy(tile.viewed(run_sizes, run_strides), local)
        return local.viewed(tile.shape, strides)

    def finish(self, expression: Vector, box: Box, *first: Tile) -> None:
        """Load a box of the inputs that follow `first`, compute it and store it."""
        inputs = (*first, *(self.load(_part(tile, box)) for tile in expression.inputs))
        target = _part(expression.target, box)
        result = self.room(target.dtype, target.shape, target.space)
        shape, scalars, steps = tuple(map(len, box)), expression.scalars, expression.steps
        vector = Vector(shape, inputs, scalars, steps, expression.row_axes, result, self.origin)
        self.instructions.append(vector)
        self.copy(result, target)


# The steps for one box of a kernel's result. One NPC takes them, in order.
Job = list[TileStep]


def fits(budget: Budget, needs: Iterable[tuple[Tile, int]]) -> bool:
    """Whether a step has room for so many elements of each of these tensors."""
    data_bytes = weight_bytes = 0
    for tile, elements in needs:
        if tile.space is Space.WEIGHTS:
            weight_bytes += aligned(elements * tile.dtype.size_bytes)
        else:
            data_bytes += aligned(elements * tile.dtype.size_bytes)
    return data_bytes <= budget.data_bytes and weight_bytes <= budget.weight_bytes


def expression_needs(expression: Vector, box: Shape) -> list[tuple[Tile, int]]:
    """At most what `TileStep.finish` takes for a box of this size."""
    tiles = (*expression.inputs, expression.target)
    return [(tile, math.prod(map(min, tile.shape, box))) for tile in tiles]


def _part(tile: Tile, box: Box) -> Tile:
    """Axes of length one broadcast, so every box has them whole."""
    return tile.part([range(1) if n == 1 else r for n, r in zip(tile.shape, box, strict=True)])


@lru_cache(maxsize=4096)
def _runs(shape: Shape, strides: tuple[int, ...]) -> tuple[Shape, tuple[int, ...], tuple[int, ...]]:
    """A view without repeats that covers this one, and this one's strides on a dense copy of it.

    Axes that overlap or abut, as a convolution's windows do, share a run: a tile's halo is loaded
    once. The last axis comes first, so that it is contiguous in L1 for the engines' vectors.
    """
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    runs: list[list[int]] = []  # [size, stride], innermost first.
    members: dict[int, tuple[int, int]] = {}  # For each axis: its run, and its step within that.
    for axis in moving[-1:] + sorted(moving[:-1], key=lambda each: abs(strides[each])):
        for number, run in enumerate(runs):
            step, misses = divmod(strides[axis], run[1])
            if not misses and 0 < step <= run[0]:
                run[0] += (shape[axis] - 1) * step
                members[axis] = (number, step)
                break
        else:
            members[axis] = (len(runs), 1)
            runs.append([shape[axis], strides[axis]])
    sizes = tuple(size for size, _ in reversed(runs))
    dense = dense_strides(sizes)[::-1]
    local = [dense[members[a][0]] * members[a][1] if a in members else 0 for a in range(len(shape))]
    return sizes, tuple(stride for _, stride in reversed(runs)), tuple(local)
