"""Intersection and containment of address ranges."""

from npu.isa.tile import Tile


def common(*areas: range) -> range:
    return range(max(each.start for each in areas), min(each.stop for each in areas))


def contains(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


def overlap(one: Tile, other: Tile) -> bool:
    """Whether their extents overlap."""
    return one.space is other.space and bool(common(range(*one.extent), range(*other.extent)))
