"""Cutting a shape into equal boxes, and comparing address ranges."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence

from npu.isa.tile import Shape, Tile


def largest_box(shape: Shape, axes: Sequence[int], fits: Callable[[Shape], bool]) -> Shape:
    """The size of box that cuts `shape` on `axes`, outermost first, as little as `fits` allows.

    Only one axis is cut part-way, and evenly: those before it go to one, and those after it stay
    whole. If nothing fits, all of `axes` go to one.
    """
    box = shape
    for axis in axes:
        if fits(box):
            break

        def cut(size: int, axis: int = axis, box: Shape = box) -> Shape:
            return (*box[:axis], size, *box[axis + 1 :])

        box = cut(1)
        if fits(box):
            longest = bisect_left(range(1, shape[axis]), True, key=lambda n: not fits(cut(n)))
            return cut(math.ceil(shape[axis] / math.ceil(shape[axis] / longest)))
    return box


def box_of_at_most(shape: Shape, elements: int) -> Shape:
    return largest_box(shape, range(len(shape)), lambda box: math.prod(box) <= elements)


def box_count(shape: Shape, box: Shape) -> int:
    return math.prod(-(-size // step) for size, step in zip(shape, box, strict=True))


def common(*areas: range) -> range:
    return range(max(each.start for each in areas), min(each.stop for each in areas))


def contains(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


def overlap(one: Tile, other: Tile) -> bool:
    """Whether their extents overlap."""
    return one.space is other.space and bool(common(range(*one.extent), range(*other.extent)))
