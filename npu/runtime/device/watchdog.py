"""Stops a running program when its NPC cluster has a fault, or its run is cancelled."""

import os
import threading
import time
from collections.abc import Callable

from npu.cancellation import POLL_S, check_cancelled, current_cancellation
from npu.errors import CardFaultError
from npu.hardware.access.holder import HeldCluster
from npu.hardware.faults.records import Kind
from npu.isa.status import LaunchResult, Status, StatusWord

_WATCH_S = 0.05


def fault_error(cluster: HeldCluster, problem: str | None) -> CardFaultError:
    return CardFaultError(f"{cluster.id} is dead: {problem or 'it had a fault during the run'}")


def check_alive(cluster: HeldCluster) -> None:
    """Raise CardFaultError if the cluster is dead. A hung one blocks until the hang is detected."""
    while not (health := cluster.health()).problem and Kind.HANG in health.active:
        check_cancelled()
        time.sleep(POLL_S)
    if health.problem:
        raise fault_error(cluster, health.problem)


class _Watchdog:
    """Its thread polls the health of clusters with a running program, and sleeps otherwise."""

    def __init__(self) -> None:
        self._launches: dict[HeldCluster, StatusWord] = {}
        self._awake = threading.Event()
        self._start_lock = threading.Lock()

    def run(
        self, cluster: HeldCluster, program: Callable[[StatusWord], LaunchResult]
    ) -> LaunchResult:
        """Call `program` with a status word. CardFaultError if the cluster dies before it ends."""
        word = self._launches[cluster] = StatusWord()
        try:
            if not self._awake.is_set():
                self.start()
                self._awake.set()
            if token := current_cancellation():
                with token.calling(word.cancel):
                    outcome = program(word)
            else:
                outcome = program(word)
        finally:
            del self._launches[cluster]
        check_alive(cluster)
        if word.status is Status.CARD_FAULT:
            raise fault_error(cluster, None)
        return outcome

    def cluster_of(self, word: StatusWord) -> HeldCluster:
        """The cluster of the launch that has this status word."""
        return next(cluster for cluster, own in self._launches.copy().items() if own is word)

    def start(self) -> None:
        if self._start_lock.acquire(blocking=False):  # Never released: there is one thread.
            threading.Thread(target=self._watch, name="npu-watchdog", daemon=True).start()

    def _watch(self) -> None:
        while self._awake.wait():
            time.sleep(_WATCH_S)
            self._awake.clear()
            for cluster, word in self._launches.copy().items():
                self._awake.set()
                if cluster.health().problem:
                    word.stop(Status.CARD_FAULT)


watchdog = _Watchdog()
os.register_at_fork(after_in_child=watchdog.__init__)  # type: ignore[misc]
