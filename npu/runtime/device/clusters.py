"""Leases NPC clusters to launches, one at a time each, and keeps a model's memory on them."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeVar

from npu.cancellation import POLL_S, check_cancelled, current_cancellation
from npu.errors import DeviceFullError, DeviceMemoryError
from npu.hardware.access.holder import HeldCluster, Reservation
from npu.hardware.access.visibility import DEVICES_VARIABLE, STATE_DIR_VARIABLE
from npu.hardware.spec import format_size
from npu.isa.dtypes import Array
from npu.isa.memory import Memory, allocate
from npu.runtime.device.tensor import cluster_of
from npu.runtime.device.watchdog import fault_error

_T = TypeVar("_T")
# Nothing announces that a dead cluster has recovered.
_RECHECK_S = 1.0


def visibility_settings() -> tuple[str | None, ...]:
    """The environment variables that decide which clusters are visible, as a cache key."""
    return tuple(map(os.environ.get, (STATE_DIR_VARIABLE, DEVICES_VARIABLE, "TMPDIR")))


def first_working(clusters: Sequence[HeldCluster]) -> HeldCluster | None:
    return next((cluster for cluster in clusters if not cluster.health().problem), None)


def output_cluster(
    feeds: Iterable[object], chosen: HeldCluster | None, clusters: Sequence[HeldCluster]
) -> HeldCluster:
    """Where outputs go: the inputs' cluster, else the chosen one, else the first healthy one."""
    return cluster_of(feeds) or chosen or first_working(clusters) or clusters[0]


class _Leases:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._freed = threading.Condition(self._lock)
        self._is_awaited = False
        # Not a set: Ctrl-C can strike after any call, such as `add`, but not after a subscript.
        self._busy: dict[HeldCluster, None] = {}

    def is_free(self, cluster: HeldCluster) -> bool:
        """Whether no launch has its lease at this moment. It never waits."""
        return cluster not in self._busy

    def run(self, clusters: Sequence[HeldCluster], work: Callable[[HeldCluster], _T]) -> _T:
        """Call `work` with a leased cluster, once one is free. CardFaultError if all are dead."""
        leased = None
        try:
            with self._lock:
                check_cancelled()
                while (cluster := self._first_free(clusters)) is None:
                    self._is_awaited = True
                    self._freed.wait(POLL_S if current_cancellation() else _RECHECK_S)
                    check_cancelled()
                leased = cluster
                self._busy[cluster] = None
            return work(cluster)
        finally:
            if leased is not None:
                del self._busy[leased]
                with self._lock:
                    if self._is_awaited:
                        self._freed.notify_all()
                        self._is_awaited = False

    def _first_free(self, clusters: Sequence[HeldCluster]) -> HeldCluster | None:
        """Always the first, so that a single client finds its memory in the CPU's cache."""
        is_worth_waiting = False
        for cluster in clusters:
            if cluster in self._busy:
                is_worth_waiting = True
            elif not cluster.health().problem:
                return cluster
        if not is_worth_waiting:
            raise fault_error(clusters[0], clusters[0].health().problem)
        return None


leases = _Leases()
os.register_at_fork(after_in_child=leases.__init__)  # type: ignore[misc]


@cache
def _on_chip_memory(cluster: HeldCluster) -> Memory:
    """LLB, L1 and IM, which all the models on a cluster share."""
    return Memory.for_cluster(cluster.spec, allocate(0), 0)


class ModelMemory:
    """One model's DDR on one cluster: its weights, and an arena for its largest run so far."""

    def __init__(self, cluster: HeldCluster, weights: Array, held_bytes: int | None = None) -> None:
        self._cluster = cluster
        held_bytes = len(weights) if held_bytes is None else held_bytes
        if held_bytes > cluster.spec.ddr_bytes:
            raise DeviceMemoryError(
                f"a cluster is out of DDR: {format_size(held_bytes)} needed for the model's "
                f"weights, and it has {format_size(cluster.spec.ddr_bytes)}; split the model by "
                "layers with `clusters=N`, or `--clusters N` for a command"
            )
        self._reservations: list[Reservation] = [cluster.reserve(held_bytes, "the model's weights")]
        self._memory = replace(_on_chip_memory(cluster), weights=weights)
        self._arena = self._memory.ddr

    def memory(self, ddr_bytes: int) -> Memory:
        """Grow the arena to `ddr_bytes` if need be. The caller must have the cluster's lease."""
        if ddr_bytes > (held_bytes := len(self._memory.ddr)):
            try:  # Headroom, or a growing KV cache would take the cluster's lock for every token.
                self._grow(max(ddr_bytes, held_bytes + held_bytes // 4))
            except DeviceFullError:
                self._grow(ddr_bytes)
        return self._memory

    def _grow(self, ddr_bytes: int) -> None:
        if ddr_bytes > len(self._arena):  # Untouched pages are free, and new ones are slow.
            self._arena = allocate(max(ddr_bytes, 2 * len(self._arena)))
        more_bytes = ddr_bytes - len(self._memory.ddr)
        self._reservations.append(self._cluster.reserve(more_bytes, "the tensors of this run"))
        self._memory = replace(self._memory, ddr=self._arena[:ddr_bytes])

    def release(self) -> None:
        for reservation in self._reservations:
            reservation.release()
