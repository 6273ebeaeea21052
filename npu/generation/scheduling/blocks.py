"""The blocks of one KV cache: which are free, which are shared, and which hold a known prefix."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence


class BlockPool:
    """A full block has a key, which stands for all the tokens up to its end.

    A block is *touched* once it has host memory. `charge(count, is_needed)` is asked before more
    are. A free touched block is used first, then a new one, and then the least recently used of
    the cached blocks that no sequence holds.
    """

    def __init__(self, total: int, charge: Callable[[int, bool], bool]) -> None:
        self.total, self.touched, self._charge = total, 0, charge
        self.lacks_host_memory = False  # Whether that is why `make_room` last failed.
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._holders)

    def cached(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the first keys, up to one that is not here."""
        found = []
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                break
            found.append(block)
        return found

    def make_room(self, count: int, beside: Sequence[int] = ()) -> bool:
        """Whether `count` blocks can now be taken, if the cached ones `beside` are shared first."""
        kept = sum(block in self._evictable for block in beside)
        missing = count - len(self._free) - len(self._evictable) + kept
        has_room = missing <= 0 or self._touch(missing, is_needed=True)
        self.lacks_host_memory = not has_room and self.touched + missing <= self.total
        return has_room

    def take(self) -> int:
        """After `make_room`."""
        if self._free or self._touch(1, is_needed=False):
            block = self._free.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def publish(self, block: int, key: bytes) -> None:
        """Offer a block that has just been filled, and so is never written again."""
        if self._by_key.setdefault(key, block) == block:
            self._keys[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        """The last goes first, since it is of no use without those before it."""
        for block in reversed(blocks):
            if holders := self._holders.pop(block) - 1:
                self._holders[block] = holders
            elif block in self._keys:
                self._evictable[block] = None
            else:
                self._free.append(block)

    def _touch(self, count: int, is_needed: bool) -> bool:
        if self.touched + count > self.total or not self._charge(count, is_needed):
            return False
        self._free[:0] = reversed(range(self.touched, self.touched + count))
        self.touched += count
        return True
