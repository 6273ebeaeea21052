"""What is done to the daemon and its card while it serves."""

import asyncio
import sys
import time
from asyncio.subprocess import PIPE
from contextlib import suppress
from itertools import cycle

from npu.hardware.faults.health import read_health
from npu.hardware.faults.injection import HealthPolicy, inject, reset_card, write_policy
from npu.hardware.faults.records import TRAITS, Kind
from npu.hardware.state.node import card_clusters, read_cluster
from npu.hardware.state.usage import read_usage
from tests.soak.callers import UNANSWERED_S

_POLICY = HealthPolicy(hold_s=0.1, ecc_threshold=1, quarantine_failures=1_000_000)
_CARD_FAULTS = (Kind.LOST, Kind.OVERHEAT)
_CLUSTER_FAULTS = (Kind.ECC_UNCORRECTABLE, Kind.HANG, Kind.ECC_CORRECTABLE)


class Card:
    def __init__(self, state_dir):
        self.state_dir = state_dir
        self.clusters = [read_cluster(state_dir, each) for each in card_clusters(0)]
        self.fault_lock = asyncio.Lock()  # Its holder alone may take the whole card down.
        write_policy(state_dir, _POLICY)

    def used_bytes(self, pid=None):
        holders = [each for c in self.clusters for each in read_usage(c, time.time_ns()).holders]
        return sum(each.reserved_bytes for each in holders if pid in (None, each.process.pid))

    def is_healthy(self):
        return not any(read_health(each, time.time_ns()).problem for each in self.clusters)


class Events:
    """Each method is an endless series. It yields the name of each event once that is over."""

    NAMES = frozenset(
        {"unload and load", "new version", "holder killed"}
        | {f"fault {kind}" for kind in _CARD_FAULTS + _CLUSTER_FAULTS}
    )

    def __init__(self, card, client, workload, ledger, random):
        self._card, self._client, self._workload = card, client, workload
        self._ledger, self._random = ledger, random

    async def faults(self):
        """The loss of one cluster excuses nothing: the other three must take its work."""
        while True:
            for kind in _CARD_FAULTS:
                async with self._card.fault_lock:
                    with self._ledger.excusing("card"):
                        await self._break(kind, 0)
                        await until(self._client.is_server_ready)
                yield f"fault {kind}"
            for kind in _CLUSTER_FAULTS:
                # Runs take the first cluster that is free, so a fault there is sure to be met.
                await self._break(kind, self._random.choice(self._card.clusters[:2]).id)
                yield f"fault {kind}"

    async def reloads(self):
        for name in cycle(self._workload.cases):
            with self._ledger.excusing(name):
                await self._client.unload_model(name, client_timeout=UNANSWERED_S)
                await asyncio.sleep(self._random.uniform(0, 0.3))
                await self._client.load_model(name, client_timeout=UNANSWERED_S)
            yield "unload and load"
            self._workload.swap()
            await self._client.load_model("swapped", client_timeout=UNANSWERED_S)
            yield "new version"

    async def kills(self):
        while True:
            command = (sys.executable, "-m", "tests.soak.holder")
            holder = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
            try:
                assert await holder.stdout.readline() == b"loaded\n"
                await asyncio.sleep(self._random.uniform(0, 2))
                assert self._card.used_bytes(holder.pid)
            finally:
                with suppress(ProcessLookupError):  # It failed, and has said why.
                    holder.kill()
                await holder.wait()
            assert not self._card.used_bytes(holder.pid)
            yield "holder killed"

    async def _break(self, kind, target):
        # The watchdog takes a second to notice a hang.
        duration_s = self._random.uniform(0.1, 2 if kind is Kind.HANG else 0.5)
        needs_reset, state_dir = TRAITS[kind].needs_reset, self._card.state_dir
        with self._ledger.excusing("state"):
            inject(state_dir, kind, target, time.time_ns(), None if needs_reset else duration_s)
            await asyncio.sleep(duration_s)
            if needs_reset:
                reset_card(state_dir, 0)
            await until(lambda: asyncio.to_thread(self._card.is_healthy))


async def keep_up(series, pause_s, ledger, stopped):
    async for name in series:
        ledger.events[name] += 1
        await asyncio.wait([stopped], timeout=pause_s)
        if stopped.done():
            return


async def until(condition):
    async with asyncio.timeout(UNANSWERED_S):
        while not await condition():
            await asyncio.sleep(0.02)
