"""A round of a loop: one trip for each NPC, with its transfers and its tiles in LLB and L1."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from npu.hardware.spec import CardSpec
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Instruction, Vector
from npu.isa.memory import ALIGNMENT, aligned
from npu.isa.tile import Box, Shape, Space, Tile

_T = TypeVar("_T")


class Round:
    """Its operands fill its half of LLB from the bottom, and its results from the top."""

    def __init__(self, spec: CardSpec, number: int) -> None:
        half_bytes = spec.llb_bytes // 2 // ALIGNMENT * ALIGNMENT
        self._bottom = number % 2 * half_bytes
        self._top = self._bottom + half_bytes
        self._l1 = 0
        self._shared: dict[object, Tile] = {}
        self.dma_in: list[Instruction] = []
        self.dma_out: list[Instruction] = []
        self.npcs: list[list[Instruction]] = []

    def start_trip(self) -> None:
        self.npcs.append([])
        self._l1 = 0

    def issue(self, instruction: Instruction) -> None:
        self.npcs[-1].append(instruction)

    def in_l1(self, dtype: DType, shape: Shape) -> Tile:
        tile = Tile.dense(Space.L1, self._l1, dtype, shape)
        self._l1 += aligned(tile.size_bytes)
        return tile

    def incoming(self, dtype: DType, shape: Shape) -> Tile:
        tile = Tile.dense(Space.LLB, self._bottom, dtype, shape)
        self._bottom += aligned(tile.size_bytes)
        return tile

    def stage(self, tile: Tile, origin: str, key: object = None) -> Tile:
        """The trips that give one `key` share a transfer."""
        if key is None or key not in self._shared:
            self._shared[key] = self.incoming(tile.dtype, tile.shape)
            self.dma_in.append(Copy(tile, self._shared[key], origin))
        return self._shared[key]

    def load(self, staged: Tile, origin: str) -> Tile:
        local = self.in_l1(staged.dtype, staged.shape)
        self.issue(Copy(staged, local, origin))
        return local

    def send(self, local: Tile, origin: str) -> Tile:
        self._top -= aligned(local.size_bytes)
        staged = local.at(Space.LLB, self._top)
        self.issue(Copy(local, staged, origin))
        return staged

    def operands(self, expression: Vector, box: Box) -> list[Tile]:
        """Its inputs, in L1."""
        origin = expression.origin
        return [
            self.load(self.stage(x.broadcast_part(box), origin), origin) for x in expression.inputs
        ]

    def compute(self, expression: Vector, box: Box, target: Shape, *first: Tile) -> Tile:
        """The inputs follow `first`. Gives the result, in LLB."""
        origin, inputs = expression.origin, self.operands(expression, box)
        result = self.in_l1(expression.target.dtype, target)
        self.issue(
            replace(expression, shape=sizes_of(box), inputs=(*first, *inputs), target=result)
        )
        return self.send(result, origin)

    def finish(self, expression: Vector, box: Box, *first: Tile) -> None:
        target = expression.target.broadcast_part(box)
        result = self.compute(expression, box, target.shape, *first)
        self.dma_out.append(Copy(result, target, expression.origin))


def sizes_of(box: Box) -> Shape:
    return tuple(map(len, box))


def batched(items: Sequence[_T], size: int) -> list[Sequence[_T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
