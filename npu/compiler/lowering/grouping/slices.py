"""Tile and fuse: each slice computes its part of the group's live-out tensors.

Bounds are inferred backwards: each kernel is restricted to what later kernels need of its result,
and what it then reads is needed in turn. Needs are ranges of bytes, so this is right for any view.
A convolution reads more rows than it writes, which is its halo. A kernel that mixes all rows needs
all of its operand, which makes the slicing too expensive.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from npu.compiler.ir.primitives import Contract
from npu.compiler.lowering.fusion.buffers import Buffer, Buffers
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.grouping.operators import Operator
from npu.isa.tile import Tile

Span = tuple[int, int]  # The address of a first byte, and that after the last.


class Portion(NamedTuple):
    """The fraction of a tensor from `start / whole` to `stop / whole`."""

    start: int
    stop: int
    whole: int


@dataclass(frozen=True)
class Slicing:
    """Slices of `step` along an axis of `length`, for each of the `outer` indices before it."""

    outer: int
    length: int
    step: int
    per_npc: bool = False  # Each slice is one NPC's, instead of being tiled across all of them.

    @property
    def factor(self) -> int:
        return self.outer * -(-self.length // self.step)

    def portion(self, group_slice: int) -> Portion:
        outer, inner = divmod(group_slice, self.factor // self.outer)
        start, stop = inner * self.step, min((inner + 1) * self.step, self.length)
        offset = outer * self.length
        return Portion(offset + start, offset + stop, self.outer * self.length)


def slicings_of(kernel: Kernel) -> Iterator[Slicing]:
    """From coarse to fine: repeated halves of the first slice axis, and then of the next."""
    outer = 1
    for axis in slice_axes(kernel)[:2]:
        step = length = kernel.expression.shape[axis]
        while step > 1:
            step = -(-step // 2)
            yield Slicing(outer, length, step)
        outer = length


def slice_axes(kernel: Kernel) -> list[int]:
    """Outermost first in the main operand, so that a slice needs a short range of that."""
    expression = kernel.expression
    if isinstance(kernel.head, Contract):
        return _axes_in_memory(kernel, kernel.head_operands[0])
    whole = (x for x in expression.inputs if x.shape == expression.shape and all(x.strides))
    return _axes_in_memory(kernel, next(whole, expression.target))


def _axes_in_memory(kernel: Kernel, tile: Tile) -> list[int]:
    """Those on which the kernel can be cut, by their strides in `tile`."""
    shape = kernel.expression.shape
    whole = (len(shape) - 1,) if isinstance(kernel.head, Contract) else kernel.expression.row_axes
    axes = (axis for axis, size in enumerate(shape) if size > 1 and axis not in whole)
    return sorted(axes, key=lambda axis: -abs(tile.strides[axis]))


def can_slice(kernel: Kernel) -> bool:
    """A gather or a scatter cannot be sliced: the rows that it touches depend on data."""
    is_direct = kernel.head is None or isinstance(kernel.head, Contract)
    return is_direct and all(tile.size for tile in kernel.reads)


class GroupSlice:
    """The bounds of one slice. Give it the group's operators from last to first."""

    def __init__(
        self, portion: Portion, buffers: Buffers, is_live_out: Callable[[Buffer], bool]
    ) -> None:
        self._portion, self._buffers, self._is_live_out = portion, buffers, is_live_out
        self._needs: dict[Buffer, Span] = {}
        self.spans: dict[Buffer, Span] = {}  # All that it reads or writes.

    def parts_of(self, operator: Operator, per_npc: bool) -> list[Kernel | None]:
        """Each kernel restricted to this slice, or None if the slice needs nothing of it.

        A per-NPC task needs a kernel for every NPC. So a slice that does not reach one side of some
        padding fills another side twice.
        """
        parts = [self._part_of(kernel) for kernel in reversed(operator)][::-1]
        fills = {self._result(x): x for x in parts if per_npc and x and not x.reads}
        fills = {result: x for result, x in fills.items() if not self._is_live_out(result)}
        return [
            part or (None if kernel.reads else fills.get(self._result(kernel)))
            for kernel, part in zip(operator, parts, strict=True)
        ]

    def _result(self, kernel: Kernel) -> Buffer:
        return self._buffers.of(kernel.expression.target)

    def _part_of(self, kernel: Kernel) -> Kernel | None:
        result = self._result(kernel)
        box = _box_over(kernel, self._needs[result]) if result in self._needs else None
        # The box of a scalar is an empty list, so only None means that there is nothing to do.
        if self._is_live_out(result) and (required := _box_of(kernel, self._portion)) is not None:
            both = zip(required, required if box is None else box, strict=True)
            box = [range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in both]
        if box is None:
            return None
        part = kernel.part(box)
        for buffer, tile in self._buffers.among(part.reads):
            self._needs[buffer] = _hull(tile.extent, self._needs.get(buffer))
            self.spans[buffer] = _hull(self._needs[buffer], self.spans.get(buffer))
        self.spans[result] = _hull(part.expression.target.extent, self.spans.get(result))
        return part


def elements(kernel: Kernel) -> int:
    return math.prod(kernel.expression.shape)


def _hull(span: Span, other: Span | None) -> Span:
    return (min(span[0], other[0]), max(span[1], other[1])) if other else span


def _box_of(kernel: Kernel, portion: Portion) -> list[range] | None:
    """A box with that portion of the result. A slicing's portions together cover all of it."""
    box = [range(size) for size in kernel.expression.shape]
    start, stop, whole = portion
    if not (axes := slice_axes(kernel)):
        return None if start else box
    for axis in axes:
        size = len(box[axis])
        box[axis] = range(start * size // whole, -(-stop * size // whole))
        if len(box[axis]) > 1 or (stop - start) * size == whole:
            break
        start, stop = (each * size - box[axis].start * whole for each in (start, stop))
    return box


def _box_over(kernel: Kernel, wanted: Span) -> list[range] | None:
    """A box with every element that the kernel writes in `wanted`."""
    target = kernel.expression.target
    box = [range(size) for size in kernel.expression.shape]
    start, end = target.extent
    if end <= wanted[0] or wanted[1] <= start:
        return None
    for axis in _axes_in_memory(kernel, target):
        size, stride = target.shape[axis], target.strides[axis] * target.dtype.size_bytes
        end -= (size - 1) * stride  # Of the first slice across this axis.
        first = max((wanted[0] - end) // stride + 1, 0)
        box[axis] = range(first, min(-((start - wanted[1]) // stride), size))
        if len(box[axis]) != 1:
            return box if box[axis] else None
        start, end = start + first * stride, end + first * stride
    return box
