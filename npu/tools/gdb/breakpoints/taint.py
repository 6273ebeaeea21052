"""Taint tracking: follows marked elements through instructions, without running them.

A mark is a positive integer. An element of a result takes the largest mark that it depends on.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from npu.emulator.reference import Place
from npu.isa.dtypes import Array
from npu.isa.instructions import PANEL, Copy, Instruction, Matmul, Vector
from npu.isa.program import Program
from npu.isa.tile import NPC_SPACES, Shape, Tile


def numbered(elements: Array) -> Array:
    """A distinct mark for each element that is true. The first has the largest."""
    numbers = np.arange(elements.size, 0, -1, dtype=np.int32)
    marks: Array = numbers.reshape(elements.shape) * elements
    return marks


def index_of(mark: int, shape: Shape) -> tuple[int, ...]:
    """The index of the element to which `numbered` gave this mark."""
    return tuple(map(int, np.unravel_index(math.prod(shape) - mark, shape)))


def propagate(instruction: Instruction, operands: Sequence[Array], target: Array) -> Array:
    """The marks of the target after the instruction, from its operands' and its own before."""
    match instruction:
        case Copy():
            return operands[0]
        case Matmul():
            left, right = operands
            batch, panels, words, _ = right.shape
            rows = left.reshape(batch, -1, instruction.depth).max(2, keepdims=True)
            if instruction.encoding:
                right = right[..., np.argsort(instruction.encoding.byte_columns)]
            columns = right.reshape(batch, panels, words, PANEL, -1).max((2, 4))
            product: Array = np.maximum(rows, columns.reshape(batch, 1, -1))
            return np.maximum(product, target) if instruction.accumulate else product
        case Vector():
            values = [*operands, *[np.zeros((), target.dtype)] * len(instruction.scalars)]
            for step in instruction.steps:
                marks = np.max(np.broadcast_arrays(*(values[each] for each in step.operands)), 0)
                if step.reduces:
                    marks = np.broadcast_to(marks, instruction.shape)
                    marks = marks.max(instruction.row_axes, keepdims=True)
                values.append(marks)
            return np.broadcast_to(values[-1], target.shape)
    # Indices can take any row anywhere.
    return np.full(target.shape, max(each.max(initial=0) for each in (*operands, target)))


def one_in_use(program: Program, place: Place, elements: Array) -> tuple[int, ...] | None:
    """The index of one of these elements of an instruction's result that is live, if any is.

    It is live if anything computed from it leaves the NPC. Tiles are often padded, as the MME's
    panels are, and the padding is computed from whatever was in memory, and then dropped.
    """
    target = place.instruction.target
    if target.space not in NPC_SPACES:
        return index_of(numbered(elements).max(), target.shape)
    shadows = {space: _Shadow(program.size_of(space)) for space in NPC_SPACES}
    shadows[target.space].write(target, numbered(elements))

    def is_near(tile: Tile) -> bool:
        return tile.space in shadows and shadows[tile.space].is_near(tile)

    def read(tile: Tile) -> Array:
        return shadows[tile.space].read(tile) if is_near(tile) else np.zeros(tile.shape, np.int32)

    for instruction in _following(program, place):
        result = instruction.target
        if result.space not in shadows:
            reached = (read(each).max(initial=0) for each in instruction.reads if is_near(each))
            if mark := max(reached, default=0):
                return index_of(mark, target.shape)
        elif any(map(is_near, (result, *instruction.reads))):
            marks = propagate(instruction, list(map(read, instruction.reads)), read(result))
            shadows[result.space].write(result, marks)
            if all(shadow.is_empty for shadow in shadows.values()):
                break
    return None


class _Shadow:
    """Shadow memory: a mark for each byte, and the range outside which there are none."""

    def __init__(self, size_bytes: int) -> None:
        self._marks = np.zeros(size_bytes, np.int32)
        self._start = self._stop = 0

    @property
    def is_empty(self) -> bool:
        return self._start == self._stop

    def is_near(self, tile: Tile) -> bool:
        start, stop = tile.extent
        return tile.size > 0 and start < self._stop and self._start < stop

    def read(self, tile: Tile) -> Array:
        return self._of_byte(tile, 0).copy()

    def write(self, tile: Tile, marks: Array) -> None:
        for byte in range(tile.dtype.size_bytes):
            self._of_byte(tile, byte)[...] = marks
        start, stop = tile.extent
        if not self.is_empty:
            start, stop = min(start, self._start), max(stop, self._stop)
        marked = self._marks[start:stop] != 0
        self._start = self._stop = 0
        if marked.any():
            self._start = start + int(marked.argmax())
            self._stop = stop - int(marked[::-1].argmax())

    def _of_byte(self, tile: Tile, byte: int) -> Array:
        width = self._marks.itemsize
        strides = [stride * tile.dtype.size_bytes * width for stride in tile.strides]
        return np.ndarray(tile.shape, np.int32, self._marks, (tile.address + byte) * width, strides)


def _following(program: Program, place: Place) -> Iterator[Instruction]:
    """The instructions that the same NPC has still to run."""
    yield from place.owner.instructions[place.position + 1 :]
    for phase in program.phases[place.phase + 1 :]:
        for owner in phase.lists:
            if owner.npc == place.owner.npc:
                yield from owner.instructions
