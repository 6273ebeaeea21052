"""A model's DDR on one NPC cluster: its weights, and an arena for the tensors of its runs.

An arena is a cache. It outlives a run, since new pages are slow, but an idle one is given back as
soon as its DDR or its host memory is wanted, and an outsized one once runs have stopped needing it.
"""

import threading
import time
import weakref
from contextlib import suppress
from dataclasses import replace
from functools import cache

from npu.errors import DeviceFullError, DeviceMemoryError
from npu.forks import fork_safe
from npu.hardware.access.holder import FULL_ADVICE, HeldCluster, Reservation
from npu.hardware.spec import MIB, format_size
from npu.isa.dtypes import Array
from npu.isa.memory import Memory, allocate
from npu.memory_budget import MemoryBudget

# A larger arena is outsized: it goes after a whole period in which no run needed half of it.
KEPT_BYTES = 32 * MIB
PERIOD_S = 1.0

_PURPOSE = "the tensors of this run"
_with_arenas: set["ModelMemory"] = set()


def reserve_ddr(
    cluster: HeldCluster, size_bytes: int, purpose: str, advice: str = FULL_ADVICE
) -> Reservation:
    """As `HeldCluster.reserve`, but this process's idle arenas make way, the largest first."""
    try:
        return cluster.reserve(size_bytes, purpose, advice)
    except DeviceFullError:
        own = (x for x in _with_arenas.copy() if x.cluster.current() is cluster.current())
        idle = sorted((x for x in own if not x.in_use.locked()), key=lambda x: x.arena_bytes)
        missing_bytes = size_bytes - cluster.free_bytes()
        if missing_bytes > sum(each.arena_bytes for each in idle):
            raise
    while idle and missing_bytes > 0:
        missing_bytes -= idle.pop().give_back_if_idle()
    return cluster.reserve(size_bytes, purpose, advice)


@cache
def _on_chip_memory(cluster: HeldCluster) -> Memory:
    """LLB, L1 and IM, which all the models on a cluster share."""
    return Memory.for_cluster(cluster.spec, allocate(0), 0)


class ModelMemory:
    """A launch holds `in_use`, as well as the cluster's lease."""

    def __init__(
        self, cluster: HeldCluster, weights: Array, held_bytes: int, budget: MemoryBudget
    ) -> None:
        if held_bytes > cluster.spec.ddr_bytes:
            raise DeviceMemoryError(
                f"a cluster is out of DDR: {format_size(held_bytes)} needed for the model's "
                f"weights, and it has {format_size(cluster.spec.ddr_bytes)}; split the model by "
                "layers with `clusters=N`, or `--clusters N` for a command"
            )
        self.cluster, self.in_use, self._budget = cluster, fork_safe(threading.Lock()), budget
        self._for_weights = reserve_ddr(cluster, held_bytes, "the model's weights")
        self._for_arena: list[Reservation] = []
        self._on_host = budget.reserve(0, "this run's arena")
        self._memory = self._without_arena = replace(_on_chip_memory(cluster), weights=weights)
        self._pages = self._memory.ddr
        self._reaper: threading.Thread | None = None
        self._was_needed = self._is_released = False

    @property
    def arena_bytes(self) -> int:
        return len(self._memory.ddr)

    def memory(self, ddr_bytes: int, host_bytes: int) -> Memory:
        """Grow the arena, if need be, for a launch that touches `host_bytes` of its `ddr_bytes`."""
        memory = self._memory
        if ddr_bytes > len(memory.ddr) or host_bytes > self._on_host.size_bytes:
            memory = self._grow(ddr_bytes, host_bytes)
        if 2 * ddr_bytes > len(memory.ddr):
            self._was_needed = True
        return memory

    def give_back_if_idle(self) -> int:
        """Returns how many bytes of DDR that freed. It never waits."""
        if not self.in_use.acquire(blocking=False):
            return 0
        try:
            size_bytes = self.arena_bytes
            self._give_back()
            return size_bytes
        finally:
            self.in_use.release()

    def release(self) -> None:
        """Safe in a finalizer. A launch that is under way keeps its pages until it ends."""
        self._is_released = True
        self._for_weights.release()
        self._give_back()

    def _grow(self, ddr_bytes: int, host_bytes: int) -> Memory:
        memory, pages = self._memory, self._pages
        try:
            if self not in _with_arenas:
                _with_arenas.add(self)
                self._budget.reclaimers.append(self.give_back_if_idle)
            if ddr_bytes > len(memory.ddr):
                ddr_bytes = self._reserve(ddr_bytes, len(memory.ddr))
                if ddr_bytes > len(pages):  # Untouched pages are free, and new ones are slow.
                    pages = self._pages = allocate(max(ddr_bytes, 2 * len(pages)))
                memory = self._memory = replace(memory, ddr=pages[:ddr_bytes])
            self._on_host.resize(max(host_bytes, self._on_host.size_bytes))
        except BaseException:
            self._give_back()
            raise
        if self._is_released:
            self._give_back()
        elif len(memory.ddr) > KEPT_BYTES and not (self._reaper and self._reaper.is_alive()):
            self._start_reaper()
        return memory

    def _reserve(self, ddr_bytes: int, held_bytes: int) -> int:
        """With headroom, or a growing KV cache would take the cluster's lock for every token."""
        if (roomy_bytes := held_bytes + held_bytes // 4) > ddr_bytes:
            with suppress(DeviceFullError):
                self._for_arena.append(self.cluster.reserve(roomy_bytes - held_bytes, _PURPOSE))
                return roomy_bytes
        self._for_arena.append(reserve_ddr(self.cluster, ddr_bytes - held_bytes, _PURPOSE))
        return ddr_bytes

    def _give_back(self) -> None:
        self._memory, self._pages = self._without_arena, self._without_arena.ddr
        reservations, self._for_arena = self._for_arena, []
        for reservation in reservations:
            reservation.release()
        self._on_host.release()
        _with_arenas.discard(self)
        with suppress(ValueError):
            self._budget.reclaimers.remove(self.give_back_if_idle)

    def _start_reaper(self) -> None:
        is_kept = weakref.WeakMethod(self._survives_period)  # It must not keep the weights alive.

        def reap() -> None:
            time.sleep(PERIOD_S)
            while (survives := is_kept()) and survives():
                del survives
                time.sleep(PERIOD_S)

        self._reaper = threading.Thread(target=reap, name="npu-arena", daemon=True)
        self._reaper.start()

    def _survives_period(self) -> bool:
        """The second-chance algorithm. False once there is no outsized arena to look after."""
        with self.in_use:
            if self.arena_bytes > KEPT_BYTES and not self._was_needed:
                self._give_back()
            self._was_needed = False
            if self.arena_bytes <= KEPT_BYTES:
                self._reaper = None
            return self._reaper is not None
