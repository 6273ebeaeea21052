"""The stops in LLB for tiles on their way between an NPC and DDR."""

from dataclasses import dataclass, field

from npu.isa.memory import aligned
from npu.isa.tile import Space, Tile


@dataclass(eq=False)
class TransitArea:
    """Part of LLB for one phase, and the tiles put there, by what they stand for."""

    memory: range
    tiles: dict[object, Tile] = field(default_factory=dict)
    used_bytes: int = 0

    def has_room(self, size_bytes: int) -> bool:
        return self.used_bytes + size_bytes <= len(self.memory)

    def add(self, key: object, like: Tile) -> Tile:
        address = self.memory.start + self.used_bytes
        self.used_bytes += aligned(like.size_bytes)
        self.tiles[key] = Tile.dense(Space.LLB, address, like.dtype, like.shape)
        return self.tiles[key]


def common(*areas: range) -> range:
    return range(max(each.start for each in areas), min(each.stop for each in areas))


def contains(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


def overlap(one: Tile, other: Tile) -> bool:
    """Whether their extents do."""
    return one.space is other.space and bool(common(range(*one.extent), range(*other.extent)))
