"""Buffer reuse: gives temporaries slots by liveness. Each launch sets the sizes of the slots."""

from collections.abc import Sequence

from npu.isa import dims
from npu.isa.looped.program import Temporary, TileLoop, Update, base_and_offset, buffer_of
from npu.isa.tile import Space, Tile


def temporaries_of(loops: Sequence[TileLoop], tiles: Sequence[Tile]) -> tuple[Temporary, ...]:
    """A result takes the slot of an operand that dies with it, or else a free one of its size."""
    buffers = {buffer_of(tile): tile for tile in tiles}
    uses = [[n for n in _buffers_of(loop.tiles) if n in buffers] for loop in loops]
    deaths = {buffer: time for time, own in enumerate(uses) for buffer in own}
    slots: dict[int, int] = {}
    sizes: list[int] = []  # Of each slot, at typical lengths.
    free: list[int] = []  # The last to be freed is the likeliest to be in the host's cache.
    for time, (loop, own) in enumerate(zip(loops, uses, strict=True)):
        dying = [buffer for buffer in own if deaths[buffer] == time]
        if (result := buffer_of(loop.expression.target)) in buffers and result not in slots:
            size = dims.typical(buffers[result].size_bytes)
            if replaced := [x for x in dying if x != result and _may_overwrite(loop, x)]:
                slots[result] = slots[replaced[0]]
                dying.remove(replaced[0])
            elif free:
                best = min(reversed(free), key=lambda x: (sizes[x] < size, abs(sizes[x] - size)))
                slots[result] = best
                free.remove(slots[result])
            else:
                slots[result] = len(sizes)
                sizes.append(size)
            sizes[slots[result]] = max(sizes[slots[result]], size)
        free += (slots[buffer] for buffer in dying if buffer in slots)
    return tuple(Temporary(buffers[buffer], slot) for buffer, slot in slots.items())


def _buffers_of(tiles: Sequence[Tile]) -> list[int]:
    return list(dict.fromkeys(buffer_of(tile) for tile in tiles if tile.space is Space.DDR))


def _may_overwrite(loop: TileLoop, buffer: int) -> bool:
    """Whether the loop reads each element of the buffer only for the result that replaces it."""
    target = loop.expression.target
    if isinstance(loop.head, Update) or buffer in _buffers_of(loop.head_operands):
        return False
    return all(
        base_and_offset(tile.address)[1] == base_and_offset(target.address)[1]
        and tile[2:] == target[2:]
        for tile in loop.expression.inputs
        if _buffers_of([tile]) == [buffer]
    )
