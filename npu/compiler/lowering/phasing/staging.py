"""DMA staging buffers in LLB, for tiles on their way between an NPC and DDR."""

from dataclasses import dataclass, field

from npu.isa.memory import aligned
from npu.isa.tile import Space, Tile


@dataclass(eq=False)
class StagingBuffer:
    """A bump allocator over part of LLB for one phase. `tiles` is keyed by what was staged."""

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
