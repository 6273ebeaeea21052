"""A kernel: one fused computation on whole tensors, before it is cut into tiles."""

from collections.abc import Callable
from dataclasses import dataclass

from npu.compiler.ir.primitives import Contract, Gather, PagedAttention, Scatter
from npu.isa.instructions import Vector
from npu.isa.tile import Box, Space, Tile


@dataclass(frozen=True)
class Kernel:
    """A VME instruction of any size, whose operands may be in any memory.

    With a `head`, the expression is the epilogue of that primitive on `head_operands`, whose result
    is its first input. The expression's origin is that of the tensor that it stores.
    For a scatter, the head's operand is the indices, and the expression's one input is the updates.

    Fused attention is the second product, with a `prologue` of kernels that compute its left
    operand. What these pass to each other has no buffer, and is marked as being in L1.
    """

    expression: Vector
    head: Contract | Gather | PagedAttention | Scatter | None = None
    head_operands: tuple[Tile, ...] = ()
    head_origin: str = ""
    prologue: tuple["Kernel", ...] = ()
    visible_keys: tuple[int, ...] = ()  # For each query: the keys from this one on are masked.

    @property
    def reads(self) -> tuple[Tile, ...]:
        earlier = (tile for stage in self.prologue for tile in stage.reads)
        return (*earlier, *self.head_operands, *self.expression.inputs)

    @property
    def tiles(self) -> tuple[Tile, ...]:
        return (*self.reads, self.expression.target)

    @property
    def needs_staging(self) -> bool:
        """Whether anything but weights has to pass through LLB to or from DDR."""
        return isinstance(self.head, Gather) or any(t.space is Space.DDR for t in self.tiles)

    def with_tiles(self, change: Callable[[Tile], Tile]) -> "Kernel":
        old = self.expression
        inputs, target = tuple(map(change, old.inputs)), change(old.target)
        new = Vector(old.shape, inputs, old.scalars, old.steps, old.row_axes, target, old.origin)
        operands = tuple(map(change, self.head_operands))
        prologue = tuple(stage.with_tiles(change) for stage in self.prologue)
        return Kernel(new, self.head, operands, self.head_origin, prologue, self.visible_keys)

    def part(self, box: Box) -> "Kernel":
        """The kernel restricted to a box with whole rows, or whole columns of a contraction."""
        whole = self.expression
        inputs = tuple(_cut(tile, box) for tile in whole.inputs)
        shape, target = tuple(map(len, box)), _cut(whole.target, box)
        scalars, steps, origin = whole.scalars, whole.steps, whole.origin
        expression = Vector(shape, inputs, scalars, steps, whole.row_axes, target, origin)
        if self.head is None:
            return Kernel(expression)
        left, right = self.head_operands
        if not isinstance(self.head, Contract):
            operands = _cut(left, (range(left.shape[0]), *box[1:])), _cut(right, box[:1])
            return Kernel(expression, self.head, operands)
        operands = _cut(left, box[:-1]), _cut(right, box[: self.head.batch_rank])
        prologue = tuple(x.part((*box[:-1], range(left.shape[-1]))) for x in self.prologue)
        visible = self.visible_keys and self.visible_keys[box[-2].start : box[-2].stop]
        return Kernel(expression, self.head, operands, self.head_origin, prologue, visible)


def _cut(tile: Tile, box: Box) -> Tile:
    """The tile's part in a box on its first axes. Axes of length one broadcast, and stay."""
    shape, skip = list(tile.shape), 0
    for axis, indices in enumerate(box):
        if shape[axis] > 1:
            shape[axis] = len(indices)
            skip += indices.start * tile.strides[axis]
    return tile.viewed(shape, tile.strides, skip)
