"""Lazy tensors: large constants that are read and folded a chunk at a time, on demand.

A model's weights stay in its files until they are packed. Until then a constant holds only the
means to compute any box of its elements, so compiling needs little memory beside its result.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npu.isa.dtypes import Array
from npu.isa.tile import Shape

# Python's overhead for a chunk is small beside its work, and its temporaries fit the CPU's cache.
CHUNK_ELEMENTS = 1 << 16
# A tensor that has been computed this many times over is kept, which bounds the time that is lost.
_MAX_PASSES = 16

Box = tuple[slice, ...]  # For each axis, a start and a stop. It is never empty.


@dataclass(eq=False)
class Lazy:
    """It has the attributes of an array, and indexing it with a `Box` gives one.

    `strides` rank its axes by the distance between neighbours in the file, so that `boxes` can
    follow the file's order. `depth` counts the lazy tensors that a read goes through. A box of
    fewer than `grain` elements would make it read more of the file than it uses.
    """

    shape: Shape
    dtype: np.dtype[Any]
    strides: Sequence[float]
    compute: Callable[[Box], Array]
    depth: int = 0
    grain: int = 1
    _computed_elements: int = field(default=0, init=False)
    _kept: Array | None = field(default=None, init=False)

    @classmethod
    def of(cls, array: Array) -> "Lazy":
        return cls(array.shape, array.dtype, array.strides, array.__getitem__)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, box: Box) -> Array:
        self._computed_elements += math.prod(shape_of(box))
        if self._kept is None and self._computed_elements > _MAX_PASSES * self.size:
            self._kept = self.compute(all_of(self.shape))
        return self.compute(box) if self._kept is None else self._kept[box]


Tensor = Array | Lazy


def all_of(shape: Shape) -> Box:
    return tuple(slice(0, size) for size in shape)


def shape_of(box: Box) -> Shape:
    return tuple(each.stop - each.start for each in box)


def whole(x: Tensor) -> Array:
    return x[all_of(x.shape)] if isinstance(x, Lazy) else x


def sample(x: Tensor) -> Array:
    """Its first few elements, which cost little to read."""
    corner = [min(size, 1) for size in x.shape[:-1]] + [min(size, 64) for size in x.shape[-1:]]
    return np.asarray(x[all_of(tuple(corner))])


def boxes(x: Tensor) -> Iterator[Box]:
    """A box for each of its chunks, which are as compact in its file as can be."""
    cuts, room = {}, max(CHUNK_ELEMENTS, x.grain if isinstance(x, Lazy) else 1)
    if x.size <= room:
        return iter([all_of(x.shape)])
    for axis in sorted(range(len(x.shape)), key=lambda axis: (abs(x.strides[axis]), -axis)):
        size, step = x.shape[axis], min(x.shape[axis], room)
        cuts[axis] = [slice(start, min(start + step, size)) for start in range(0, size, step)]
        room //= step
    return itertools.product(*(cuts[axis] for axis in sorted(cuts)))


def chunks(x: Tensor) -> Iterator[Array]:
    return (np.asarray(x[box]) for box in boxes(x))


def is_finite(x: Tensor) -> bool:
    return all(np.isfinite(each).all() for each in chunks(x))


def copy_to(target: Array, x: Tensor) -> None:
    for box in boxes(x):
        target[box] = x[box]


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Of the two, `a` is read in its own order."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    bits = f"u{a.dtype.itemsize}"
    return all(np.array_equal(a[box].view(bits), b[box].view(bits)) for box in boxes(a))
