"""Fair scheduling: leases each NPC cluster to one step at a time, and picks whose is next."""

import asyncio
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from npu.hardware.access.holder import HeldCluster
from npu.runtime.device.clusters import leases
from npu.runtime.device.threads import keeping_a_core
from serving.engines.engine import Engine, Step

_NICENESS = 5


@dataclass(eq=False)
class _Account:
    running: int = 0
    used_ns: int = 0


class Scheduler:
    """Use it from one event loop, which it wakes once for each step.

    A free NPC cluster goes to the waiting engine that has the fewest leases, and then to the one
    that has used the least time. So a model with slow requests cannot starve a quick one.

    An engine with state names its NPC clusters and waits for those. Other engines take them last.
    """

    def __init__(self, npc_clusters: Sequence[HeldCluster]) -> None:
        self._loop = asyncio.get_running_loop()
        self.npc_clusters = npc_clusters
        self._leased: set[HeldCluster] = set()
        self._threads = ThreadPoolExecutor(len(npc_clusters), "inference", _yield_to_the_event_loop)
        self._dispatch_is_due = False
        self._accounts: dict[Engine, _Account] = {}
        self._waiting: dict[Engine, _Account] = {}
        self._floor_ns = 0
        self._step_ended = asyncio.Event()

    def add(self, engine: Engine) -> None:
        self._accounts[engine] = _Account()

    async def remove(self, engine: Engine) -> None:
        """Wait for any step of this idle engine that has outlived its callers."""
        while self._accounts[engine].running:
            self._step_ended.clear()
            await self._step_ended.wait()
        del self._accounts[engine]
        self._waiting.pop(engine, None)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def wake(self, engine: Engine) -> None:
        if account := self._accounts.get(engine):
            # An idle model saves up no credit with which to starve the others later.
            account.used_ns = max(account.used_ns, self._floor_ns)
            self._waiting[engine] = account
            self._dispatch_soon()

    def _dispatch_soon(self) -> None:
        """Deferred, so that requests that arrive together are all queued and can be batched."""
        if not self._dispatch_is_due:
            self._dispatch_is_due = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        while turn := self._next_turn():
            engine, step, npc_cluster = turn
            account = self._accounts[engine]
            self._leased.add(npc_cluster)
            account.running += 1
            self._floor_ns = max(self._floor_ns, account.used_ns)
            started_ns = time.monotonic_ns()
            # Handing a small step to a thread, and the GIL to and fro, costs more than the step.
            if len(self._leased) == 1 and step.run_if_quick(npc_cluster):
                self._finish(engine, step, npc_cluster, started_ns)
                return
            self._threads.submit(self._run_on_thread, engine, step, npc_cluster, started_ns)

    def _next_turn(self) -> tuple[Engine, Step, HeldCluster] | None:
        """An engine goes on waiting only if an NPC cluster that it could use is leased."""
        for engine, _ in sorted(self._waiting.items(), key=lambda x: (x[1].running, x[1].used_ns)):
            named = engine.npc_clusters
            wanted = [self._free_npc_cluster()] if named is None else named
            free = [each for each in wanted if each and each not in self._leased]
            for npc_cluster in free:
                if step := engine.next_step(npc_cluster):
                    return engine, step, npc_cluster
            if len(free) == len(wanted):
                del self._waiting[engine]
        return None

    def _free_npc_cluster(self) -> HeldCluster | None:
        """The first that is healthy, so that a single client finds its memory in the CPU's cache.

        A split model's step also launches on NPC clusters beside its own, so those come last, with
        those that an engine has named. If all are dead, steps take them anyway, and fail at once.
        """
        shared = None
        named = [each for engine in self._waiting for each in engine.npc_clusters or ()]
        for each in self.npc_clusters:
            if each not in self._leased and not each.health().problem:
                if leases.is_free(each) and each not in named:
                    return each
                shared = shared or each
        return shared or (None if self._leased else self.npc_clusters[0])

    def _run_on_thread(
        self, engine: Engine, step: Step, npc_cluster: HeldCluster, started_ns: int
    ) -> None:
        try:
            with keeping_a_core():
                step.run(npc_cluster)
        finally:
            self._loop.call_soon_threadsafe(self._finish, engine, step, npc_cluster, started_ns)

    def _finish(
        self, engine: Engine, step: Step, npc_cluster: HeldCluster, started_ns: int
    ) -> None:
        account = self._accounts[engine]
        account.running -= 1
        account.used_ns += time.monotonic_ns() - started_ns
        self._leased.remove(npc_cluster)
        self._step_ended.set()
        step.finish()
        if engine.has_work:
            self._waiting[engine] = account
        else:
            self._waiting.pop(engine, None)
        if self._waiting:
            self._dispatch_soon()


def _yield_to_the_event_loop() -> None:
    """So that probes and refusals stay quick when runs fill the cores. Linux nices one thread."""
    os.nice(_NICENESS)
