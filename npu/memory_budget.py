"""A budget of host memory. Whoever is about to allocate much reserves it here first."""

import math
import threading
from collections.abc import Callable
from typing import Self

from npu.errors import HostMemoryError, HostMemoryFullError
from npu.forks import fork_safe
from npu.hardware.spec import MIB, format_size

# Larger reservations leave this share free, so that small requests are served beside them.
SMALL_BYTES = MIB
_KEPT_FOR_SMALL = 1 / 16


class MemoryBudget:
    """Thread-safe, and never waits. What is reserved here is reserved in its `parent` too.

    With `admits_one_larger`, a reservation past the limit passes if it is the only large one.
    `reclaimers` free what is merely cached, when a reservation would otherwise fail. They are
    called on the reserving thread, so they must be quick and must not wait for a lock.
    """

    def __init__(
        self,
        limit_bytes: float = math.inf,
        advice: str = "",
        parent: "MemoryBudget | None" = None,
        admits_one_larger: bool = False,
    ) -> None:
        self.limit_bytes, self.used_bytes = limit_bytes, 0
        self.reclaimers: list[Callable[[], object]] = []
        self._advice, self._parent, self._admits_one_larger = advice, parent, admits_one_larger
        self._large_bytes = self._lasting_bytes = 0
        # Reentrant, since garbage collection may release a reservation at any point.
        self._lock: threading.RLock = parent._lock if parent else fork_safe(threading.RLock())

    def reserve(self, size_bytes: int, what: str, *, lasting: bool = False) -> "Reservation":
        """Raises HostMemoryFullError if a retry may succeed, and otherwise HostMemoryError.

        A `lasting` reservation, such as a model's weights, is not released by waiting. So it makes
        others fail for good, except lasting ones, for which a model may be unloaded.
        """
        reservation = Reservation(self, what, lasting)
        reservation.resize(size_bytes)
        return reservation

    @property
    def most_bytes(self) -> float:
        """The largest reservation that can pass, once only the lasting ones are left."""
        return self._most_bytes(beside_lasting=True)

    def _most_bytes(self, beside_lasting: bool) -> float:
        own = self._large_limit - self._lasting_bytes * beside_lasting
        own = math.inf if self._admits_one_larger else own
        return min(own, self._parent._most_bytes(beside_lasting)) if self._parent else own

    @property
    def _large_limit(self) -> float:
        return self.limit_bytes * (1 - _KEPT_FOR_SMALL)

    def _fits(self, old_bytes: int, new_bytes: int) -> bool:
        if new_bytes <= SMALL_BYTES:
            # One reservation past the limit must not shut out the small ones.
            excess_bytes = max(self._large_bytes - self._large_limit, 0)
            # Nor may many of nearly a MiB shut out those of a few KiB.
            spare_bytes = min(8 * new_bytes, self.limit_bytes * _KEPT_FOR_SMALL / 2)
            needed_bytes = self.used_bytes - old_bytes + new_bytes + spare_bytes
            return needed_bytes <= self.limit_bytes + excess_bytes
        is_alone = self._large_bytes == _if_large(old_bytes)
        fits = self.used_bytes - old_bytes + new_bytes <= self._large_limit
        return fits or (self._admits_one_larger and is_alone)

    def _change(
        self, old_bytes: int, new_bytes: int, lasting: bool, counted: tuple[int, int] = (0, 0)
    ) -> "MemoryBudget | None":
        """Under the lock. Returns the budget that has no room, if there is one."""
        if new_bytes > old_bytes and not self._fits(old_bytes, new_bytes):
            return self
        in_parent = old_bytes - counted[0], new_bytes - counted[1]
        if self._parent and (full := self._parent._change(*in_parent, lasting)):
            return full
        self.used_bytes += new_bytes - old_bytes
        if new_bytes > SMALL_BYTES or old_bytes > SMALL_BYTES:
            self._large_bytes += _if_large(new_bytes) - _if_large(old_bytes)
        self._lasting_bytes += (new_bytes - old_bytes) * lasting
        return None

    def _try_resize(
        self, reservation: "Reservation", size_bytes: int, counted_bytes: int
    ) -> "MemoryBudget | None":
        with self._lock:
            counted = reservation.counted_bytes, counted_bytes
            full = self._change(reservation.size_bytes, size_bytes, reservation.lasting, counted)
            if not full:
                reservation.size_bytes, reservation.counted_bytes = size_bytes, counted_bytes
            return full

    def _resize(self, reservation: "Reservation", size_bytes: int, counted_bytes: int) -> None:
        if not (full := self._try_resize(reservation, size_bytes, counted_bytes)):
            return
        need = f"{reservation.what} needs {format_size(size_bytes)} of host memory"
        most_bytes = self._most_bytes(beside_lasting=not reservation.lasting)
        if size_bytes > max(most_bytes, SMALL_BYTES):
            root = self._parent or self
            left = format_size(max(int(most_bytes), 0))
            raise HostMemoryError(f"{need}, but at most {left} can be free; {root._advice}")
        for reclaim in tuple(full.reclaimers):
            reclaim()
            if not self._try_resize(reservation, size_bytes, counted_bytes):
                return
        raise HostMemoryFullError(f"{need}, and too little is free now; try again later")


class Reservation:
    """Released by `release`, at the end of a `with` block, or by garbage collection."""

    __slots__ = ("_budget", "counted_bytes", "lasting", "size_bytes", "what")

    def __init__(self, budget: MemoryBudget, what: str, lasting: bool) -> None:
        self._budget, self.what, self.lasting, self.size_bytes = budget, what, lasting, 0
        self.counted_bytes = 0

    def resize(self, size_bytes: int, counted_bytes: int = 0) -> None:
        """Raises as `MemoryBudget.reserve` does, and then keeps its size. Shrinking never fails.

        `counted_bytes` of the size are in the parent budget already, as a run's outputs are.
        """
        self._budget._resize(self, size_bytes, counted_bytes)

    def release(self) -> None:
        if self.size_bytes:
            self.resize(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    __del__ = release


def _if_large(size_bytes: int) -> int:
    return size_bytes if size_bytes > SMALL_BYTES else 0
