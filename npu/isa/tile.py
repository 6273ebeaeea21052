"""Tiles: the strided views of memory that are every instruction's operands."""

import itertools
import math
from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from npu.isa import dims
from npu.isa.dtypes import Array, DType, tensor_type

STRIDE_LIMIT = 1 << 48  # An instruction's strides are shorter than this.

Shape = tuple[int, ...]
Box = Sequence[range]


class Space(StrEnum):
    """A memory. L1 and IM mean those of the NPC whose list holds the instruction."""

    WEIGHTS = "weights"  # The read-only part of DDR that holds a model's constants.
    DDR = "ddr"
    LLB = "llb"
    L1 = "l1"
    IM = "im"


# Those that several lists may write, and those of which each NPC has its own.
SHARED_SPACES = (Space.LLB, Space.DDR)
NPC_SPACES = (Space.L1, Space.IM)


class Tile(NamedTuple):
    """Element `i` lies `sum(i * strides)` elements past the byte at `address`.

    A stride may be zero (a broadcast) or negative, and axes may overlap (sliding windows).
    In a looped program any of the numbers may be a formula. Such a tile has no `extent`, `part` or
    `array` until a launch gives the formulas their values.
    """

    space: Space
    address: int
    dtype: DType
    shape: Shape
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, space: Space, address: int, dtype: DType, shape: Shape) -> "Tile":
        return cls(space, address, dtype, shape, dense_strides(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size_bytes

    @property
    def is_dense(self) -> bool:
        return _is_dense(self.shape, self.strides)

    @property
    def extent(self) -> tuple[int, int]:
        """The address of the lowest byte, and the address after the highest."""
        lowest, highest = _reach(self.shape, self.strides)
        size = self.dtype.size_bytes
        return self.address + lowest * size, self.address + (highest + 1) * size

    def at(self, space: Space, address: int) -> "Tile":
        return Tile(space, address, self.dtype, self.shape, self.strides)

    def viewed(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "Tile":
        """Another view of this memory, starting `skip` elements further on."""
        address = self.address + skip * self.dtype.size_bytes
        return Tile(self.space, address, self.dtype, tuple(shape), tuple(strides))

    def __str__(self) -> str:
        address = f"{self.address:#x}" if isinstance(self.address, int) else f"({self.address})"
        text = f"{self.space}@{address} {tensor_type(self.dtype, self.shape)}"
        return text if self.is_dense else f"{text} by ({','.join(map(str, self.strides))})"

    def part(self, box: Box) -> "Tile":
        """The elements in `box`, which has a range for each axis."""
        shape, strides, skip = [], [], 0
        for each, stride in zip(box, self.strides, strict=True):
            shape.append(len(each))
            strides.append(each.step * stride)
            skip += each.start * stride
        return self.viewed(shape, strides, skip)

    def broadcast_part(self, box: Box) -> "Tile":
        """As `part`, but axes of length one broadcast, so every box has them whole."""
        return self.part([range(1) if n == 1 else r for n, r in zip(self.shape, box, strict=True)])

    def along(self, axis: int, indices: range) -> "Tile":
        return self.sliced(axis, indices.start, len(indices), indices.step)

    def sliced(self, axis: int, start: int, size: int, step: int = 1) -> "Tile":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, step * strides[axis]
        return self.viewed(shape, strides, start * self.strides[axis])

    def transposed(self, order: Sequence[int]) -> "Tile":
        return self.viewed([self.shape[i] for i in order], [self.strides[i] for i in order])

    def broadcast(self, shape: Shape) -> "Tile":
        """Repeat the axes of length one, to fill a `shape` of the same rank."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self.viewed(shape, [0 if size == 1 else stride for size, stride in pairs])

    def reshaped(self, shape: Shape) -> "Tile | None":
        """The same elements in row-major order, or None if no strides can say that."""
        if self.size == 0:
            return self.viewed(shape, dense_strides(shape))
        if isinstance(self.size * math.prod(shape), dims.Symbolic) and self.is_dense:
            return self.viewed(shape, dense_strides(shape))  # However the lengths are spelt.
        sizes, (steps,), _ = merge_axes(self.shape, (self.strides,), (False,) * len(self.shape))
        merged = list(zip(sizes, steps, strict=True))
        strides: list[int] = []
        left, stride = 1, 1
        for size in reversed(shape):
            if left == 1 and size != 1 and merged:
                left, stride = merged.pop()
            if (rest := dims.quotient(left, size)) is None:
                return None
            strides.append(stride)
            left, stride = cast(int, rest), stride * size
        is_used_up = left == 1 and all(size == 1 for size, _ in merged)
        return self.viewed(shape, strides[::-1]) if is_used_up else None

    def array(self, memory: Array) -> Array:
        """These elements of `memory`, an array of bytes. NumPy checks the bounds."""
        strides = [stride * self.dtype.size_bytes for stride in self.strides]
        return np.ndarray(self.shape, self.dtype.numpy, memory, self.address, strides)


@lru_cache(maxsize=4096)
def dense_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(maxsize=4096)
def _is_dense(shape: Shape, strides: tuple[int, ...]) -> bool:
    axes = zip(shape, strides, dense_strides(shape), strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in axes)


@lru_cache(maxsize=4096)
def _reach(shape: Shape, strides: tuple[int, ...]) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches)


def boxes(shape: Shape, box: Shape) -> Iterator[Box]:
    """Boxes of that size, or less at the edges, that cover `shape` in row-major order."""
    return itertools.product(
        *(
            [range(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(shape, box, strict=True)
        )
    )


def merge_axes(
    shape: Shape, operands: Sequence[Sequence[int]], reduced: Sequence[bool]
) -> tuple[Shape, tuple[tuple[int, ...], ...], tuple[bool, ...]]:
    """The fewest loops that visit `shape` in order, given the strides of each operand.

    Axes of length one go, and neighbours merge if every operand allows it and both or neither are
    reduced. Gives the three arguments again, with at least one axis.
    """
    axes: list[tuple[int, tuple[int, ...], bool]] = []
    for size, strides, is_reduced in zip(shape, zip(*operands, strict=True), reduced, strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1:] == (tuple(size * each for each in strides), is_reduced):
            size *= axes.pop()[0]
        axes.append((size, strides, is_reduced))
    sizes, by_axis, flags = zip(*axes or [(1, (1,) * len(operands), False)], strict=True)
    return sizes, tuple(zip(*by_axis, strict=True)), flags
