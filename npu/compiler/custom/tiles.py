"""Allocates a custom kernel's tiles, and resolves each view of them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from npu.compiler.ir.custom_form import Allocation, Cut, Length, Line, Reorder, Reshape, View
from npu.hardware.spec import CardSpec, format_size
from npu.isa.dtypes import Array
from npu.isa.memory import aligned
from npu.isa.tile import Space, Tile
from npu.isa.verification.verifier import MAX_RANK

Evaluate = Callable[[Length], int]


class MisuseError(Exception):
    """What is wrong at a line of a kernel."""

    def __init__(self, line: Line, problem: str) -> None:
        self.line, self.problem = line, problem


class Storage(NamedTuple):
    """A whole argument or allocation. `npc` is None for those that NPCs share."""

    name: str
    tile: Tile
    npc: int | None = None
    is_input: bool = False


class Operand(NamedTuple):
    storage: Storage
    tile: Tile

    @property
    def offset(self) -> int:
        """Of its first element in its storage, in elements."""
        whole = self.storage.tile
        return (self.tile.address - whole.address) // whole.dtype.size_bytes

    def __str__(self) -> str:
        return self.storage.name


def elements_of(operand: Operand, cells: Array) -> Array:
    """`cells` has a value for each element of the operand's storage. This is the operand's part."""
    tile, size = operand.tile, cells.itemsize
    strides = [each * size for each in tile.strides]
    return np.ndarray(tile.shape, cells.dtype, cells, operand.offset * size, strides)


class Allocator:
    """A bump allocator. Tiles stay live until the custom kernel ends."""

    def __init__(self, spec: CardSpec, npc: int | None) -> None:
        self._npc = npc
        self._sizes = {Space.LLB: spec.llb_bytes, Space.L1: spec.l1_bytes, Space.IM: spec.im_bytes}
        self.used = dict.fromkeys(self._sizes, 0)

    def storage(self, allocation: Allocation, evaluate: Evaluate) -> Storage:
        space, line = Space(allocation.memory), allocation.line
        shape = tuple(map(evaluate, allocation.shape))
        if len(shape) > MAX_RANK or min(shape, default=0) < 0:
            raise MisuseError(line, f"{list(shape)} is not a shape")
        tile = self.next(Tile.dense(space, 0, allocation.dtype, shape), line, "this tile")
        self.used[space] += aligned(tile.size_bytes)
        return Storage(f"the {space.name} tile of line {line[1]}", tile, self._npc)

    def next(self, tile: Tile, line: Line, what: str) -> Tile:
        """The tile at the next free address, without reserving it."""
        used, size = self.used[tile.space], self._sizes[tile.space]
        if used + tile.size_bytes > size:
            raise MisuseError(
                line,
                f"an overrun: {what} takes {format_size(tile.size_bytes)}, but {tile.space.name} "
                f"has {format_size(max(size - used, 0))} left of {format_size(size)}; use smaller "
                "tiles, and make each once",
            )
        return tile.at(tile.space, used)


def operand_of(view: View, storages: Sequence[Storage], evaluate: Evaluate) -> Operand:
    storage = storages[view.number]
    tile = storage.tile
    for step in view.steps:
        match step:
            case Cut():
                tile = _cut(tile, step, storage.name, evaluate)
            case Reorder(line, order):
                if sorted(order) != list(range(len(tile.shape))):
                    raise MisuseError(line, f"{list(order)} is not an order of the axes")
                tile = tile.transposed(order)
            case Reshape():
                tile = _reshaped(tile, step, evaluate)
    return Operand(storage, tile)


def _cut(tile: Tile, cut: Cut, name: str, evaluate: Evaluate) -> Tile:
    axis, start = cut.axis, evaluate(cut.start)
    count = 1 if cut.count is None else evaluate(cut.count)
    if axis >= len(tile.shape) or not cut.step:
        raise MisuseError(cut.line, f"{name} cannot be cut on axis {axis} in steps of {cut.step}")
    if count <= 0:
        return tile.along(axis, range(0))
    length = tile.shape[axis]
    for index in (start, start + (count - 1) * cut.step):
        if not 0 <= index < length:
            written = index - length if index < 0 else index
            problem = f"an overrun: index {written} is outside an axis of {length} in {name}"
            raise MisuseError(cut.line, problem)
    step = cut.step if count > 1 else 1
    tile = tile.along(axis, range(start, start + count * step, step))
    if cut.count is not None:
        return tile
    shape, strides = (each[:axis] + each[axis + 1 :] for each in (tile.shape, tile.strides))
    return tile.viewed(shape, strides)


def _reshaped(tile: Tile, reshape: Reshape, evaluate: Evaluate) -> Tile:
    shape = tuple(map(evaluate, reshape.shape))
    problem = f"cannot reshape {list(tile.shape)} to {list(shape)}"
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(shape) != tile.size:
        raise MisuseError(reshape.line, problem)
    if (reshaped := tile.reshaped(shape)) is None:
        raise MisuseError(reshape.line, f"{problem} in place; copy it to another tile first")
    return reshaped
