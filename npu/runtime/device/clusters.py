"""Leases NPC clusters to launches, one at a time each."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from npu.cancellation import POLL_S, check_cancelled, current_cancellation
from npu.hardware.access.holder import HeldCluster
from npu.hardware.access.visibility import DEVICES_VARIABLE, STATE_DIR_VARIABLE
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
