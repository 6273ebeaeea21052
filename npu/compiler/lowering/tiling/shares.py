"""Divides a kernel's rows among the NPCs, so that each can keep its share of a tensor in L1.

The rows are the leading axes taken as one, so shares differ by at most a unit, whatever the batch.
A share may therefore end inside a sequence or an image. An operand whose rows are not evenly
spaced, such as a padded image, is *ragged*: it is tiled as if they were, and each copy of it then
becomes one copy for each box that it covers.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

from npu.compiler.ir.primitives import Contract
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.isa.instructions import Copy, Instruction
from npu.isa.tile import Box, Shape, Space, Tile

# A ragged tile's address has its number, its row and its place in the first row, as three digits.
_ROW_STRIDE = 1 << 64
_TILE_SPACING = 1 << 128


def even_sizes(total: int, count: int) -> tuple[int, ...]:
    """The larger ones come first."""
    size, larger = divmod(total, count)
    return (size + 1,) * larger + (size,) * (count - larger)


def flattened(tile: Tile, leading: Shape) -> Tile | None:
    """The tile with these leading axes as one, or None if it is ragged."""
    rank = len(leading)
    rows = 1 if math.prod(tile.shape[:rank]) == 1 else math.prod(leading)
    return (
        tile.reshaped((rows, *tile.shape[rank:]))
        if tile.shape[:rank] == leading or rows == 1
        else None
    )


class Shares:
    """The rows are the fewest leading axes that make so many `units`. Shares are whole units."""

    def __init__(self, kernel: Kernel, units: int, npcs: int) -> None:
        shape = kernel.expression.shape
        prefixes = (shape[:rank] for rank in range(1, len(shape) + 1))
        self._leading = next(each for each in prefixes if math.prod(each) % units == 0)
        self.ragged: list[Tile] = []
        self._flat = self._flat_kernel(kernel)
        sizes = (size * math.prod(self._leading) // units for size in even_sizes(units, npcs))
        self._rows = [range(*each) for each in pairwise(accumulate(sizes, initial=0))]

    def part(self, npc: int) -> Kernel:
        rows = self._rows[npc]

        def local(tile: Tile) -> Tile:
            skip = -rows.start * tile.strides[0]
            return tile.viewed(tile.shape, tile.strides, skip) if tile.space is Space.L1 else tile

        box = (rows, *map(range, self._flat.expression.shape[1:]))
        return self._flat.part(box).with_tiles(local)

    def real(self, instructions: list[Instruction]) -> list[Instruction]:
        """The instructions of a part, with the copies of ragged tiles spelt out."""
        real: list[Instruction] = []
        for each in instructions:
            if isinstance(each, Copy) and each.source.address >= _TILE_SPACING:
                real += (Copy(*pair, each.origin) for pair in self._boxes(each.source, each.target))
            elif isinstance(each, Copy) and each.target.address >= _TILE_SPACING:
                pairs = self._boxes(each.target, each.source)
                real += (Copy(local, far, each.origin) for far, local in pairs)
            else:
                real.append(each)
        return real

    def _flat_kernel(self, kernel: Kernel) -> Kernel:
        old, head, rank = kernel.expression, kernel.head, len(self._leading)
        expression = replace(
            old,
            shape=(math.prod(self._leading), *old.shape[rank:]),
            inputs=tuple(map(self._flat_tile, old.inputs)),
            row_axes=tuple(axis - rank + 1 for axis in old.row_axes),
            target=self._flat_tile(old.target),
        )
        if not isinstance(head, Contract):
            return Kernel(expression)
        left, right = kernel.head_operands
        operands = self._flat_tile(left), self._flat_tile(right) if head.batch_rank else right
        head = replace(head, batch_rank=head.batch_rank and head.batch_rank - rank + 1)
        return Kernel(expression, head, operands, kernel.head_origin)

    def _flat_tile(self, tile: Tile) -> Tile:
        if flat := flattened(tile, self._leading):
            return flat
        rank = len(self._leading)
        self.ragged.append(tile.broadcast((*self._leading, *tile.shape[rank:])))
        address = len(self.ragged) * _TILE_SPACING + tile.address
        shape, strides = (math.prod(self._leading), *tile.shape[rank:]), tile.strides[rank:]
        return Tile(tile.space, address, tile.dtype, shape, (_ROW_STRIDE, *strides))

    def _boxes(self, far: Tile, local: Tile) -> Iterator[tuple[Tile, Tile]]:
        """Each box of a part of a ragged tile, with its place in the copy of that part in L1."""
        number, offset = divmod(far.address, _TILE_SPACING)
        first, address = divmod(offset, _ROW_STRIDE * far.dtype.size_bytes)
        strides = self.ragged[number - 1].strides[: len(self._leading)]
        rows = Tile(far.space, address, far.dtype, self._leading, strides)
        if _ROW_STRIDE not in far.strides:  # It has one row.
            far = far.viewed((1, *far.shape), (_ROW_STRIDE, *far.strides))
            local = local.viewed((1, *local.shape), (0, *local.strides))
        axis, done = far.strides.index(_ROW_STRIDE), 0
        for box in _covering_boxes(self._leading, range(first, first + far.shape[axis])):
            part = rows.part(box)
            shape = (*far.shape[:axis], *part.shape, *far.shape[axis + 1 :])
            near = local.sliced(axis, done, part.size).reshaped(shape)
            assert near, "splitting an axis needs no copy"
            yield (
                part.viewed(shape, (*far.strides[:axis], *part.strides, *far.strides[axis + 1 :])),
                near,
            )
            done += part.size


def _covering_boxes(shape: Shape, indices: range) -> Iterator[Box]:
    """Boxes that have these row-major indices, in order."""
    if not shape:
        yield ()
        return
    inner, start = math.prod(shape[1:]), indices.start
    while start < indices.stop:
        index, within = divmod(start, inner)
        if not within and (whole := (indices.stop - start) // inner):
            yield (range(index, index + whole), *map(range, shape[1:]))
            start += whole * inner
        else:
            some = range(within, min(inner, indices.stop - index * inner))
            yield from ((range(index, index + 1), *box) for box in _covering_boxes(shape[1:], some))
            start += len(some)
