"""Tile and fuse: each slice computes its part of the group's live-out tensors.

Bounds are inferred backwards: each kernel is restricted to what later kernels need of its result,
and what it then reads is needed in turn. Needs are ranges of bytes, so this is right for any view.
A convolution reads more rows than it writes, which is its halo. A kernel that mixes all rows needs
all of its operand, which makes the slicing too expensive.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from npu.compiler.ir.primitives import Contract, Scatter
from npu.compiler.lowering.fusion.buffers import Buffer, Buffers
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.grouping.operators import Operator
from npu.isa.tile import Space, Tile

Span = tuple[int, int]  # The address of a first byte, and that after the last.


class Portion(NamedTuple):
    """The fraction of a tensor from `start / whole` to `stop / whole`."""

    start: int
    stop: int
    whole: int


@dataclass(frozen=True)
class Slicing:
    """Slices that run in turn, in these proportions."""

    sizes: tuple[int, ...]

    @cached_property
    def whole(self) -> int:
        return sum(self.sizes)

    def portions(self) -> Iterator[Portion]:
        ends = pairwise(accumulate(self.sizes, initial=0))
        return (Portion(start, stop, self.whole) for start, stop in ends)


def slice_axes(kernel: Kernel) -> list[int]:
    """Outermost first in the main operand, so that a slice needs a short range of that.

    A broadcast operand, such as one matrix on the left of a whole batch, is never the main one.
    """
    expression = kernel.expression
    if isinstance(kernel.head, Contract):
        left = kernel.head_operands[0]
        axes = _axes_in_memory(kernel, left)
        is_broadcast = not all(left.strides[axis] for axis in axes)
        return _axes_in_memory(kernel, expression.target) if is_broadcast else axes
    whole = (x for x in expression.inputs if x.shape == expression.shape and all(x.strides))
    return _axes_in_memory(kernel, next(whole, expression.target))


def _axes_in_memory(kernel: Kernel, tile: Tile) -> list[int]:
    """Those on which the kernel can be cut, by their strides in `tile`."""
    shape = kernel.expression.shape
    whole = (len(shape) - 1,) if isinstance(kernel.head, Contract) else kernel.expression.row_axes
    axes = (axis for axis, size in enumerate(shape) if size > 1 and axis not in whole)
    return sorted(axes, key=lambda axis: -abs(tile.strides[axis]))


def can_slice(kernel: Kernel) -> bool:
    """A scatter cannot be sliced: the rows that it writes depend on data."""
    return not isinstance(kernel.head, Scatter) and all(tile.size for tile in kernel.reads)


class GroupSlice:
    """The bounds of one slice. Give it the group's operators from last to first."""

    def __init__(
        self, portion: Portion, buffers: Buffers, is_live_out: Callable[[Buffer], bool]
    ) -> None:
        self._portion, self._buffers, self._is_live_out = portion, buffers, is_live_out
        self._needs: dict[Buffer, Span] = {}

    def parts_of(self, operator: Operator) -> list[Kernel]:
        """Its kernels restricted to this slice, without those that the slice needs nothing of."""
        return [part for kernel in reversed(operator) if (part := self._part_of(kernel))][::-1]

    def _part_of(self, kernel: Kernel) -> Kernel | None:
        result = self._buffers.of(kernel.expression.target)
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
        return part


def portion_of(kernel: Kernel, portion: Portion) -> Kernel:
    """The kernel restricted to that portion of its result, with no halo."""
    box = _box_of(kernel, portion)
    return kernel if box is None else kernel.part(box)


def in_slice_buffers(
    parts: Sequence[Kernel], buffers: Buffers, is_local: Callable[[Buffer], bool]
) -> list[Kernel]:
    """A slice's kernels, with a buffer of its own for what it touches of each local tensor."""
    spans: dict[Buffer, Span] = {}
    for buffer, tile in buffers.among(tile for part in parts for tile in part.tiles):
        if buffer in spans or is_local(buffer):
            spans[buffer] = _hull(tile.extent, spans.get(buffer))
    shifts = {
        buffer: buffers.slice_buffer(buffer, end - start).address - start
        for buffer, (start, end) in spans.items()
    }

    def moved(tile: Tile) -> Tile:
        shift = shifts.get(buffers.of(tile)) if tile.space is Space.DDR else None
        return tile.at(tile.space, tile.address + shift) if shift else tile

    return [part.with_tiles(moved) for part in parts]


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
