"""The devices that the plugin advertises, and their health."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from deviceplugin.config import DEFAULT_REPLICAS, CardGroup, Config
from deviceplugin.inventory.allocations import ListAllocations
from deviceplugin.inventory.card import Card, Outage
from deviceplugin.inventory.device_ids import (
    id_of_card,
    id_of_npc_cluster,
    id_of_replica,
    npc_clusters_of,
)
from deviceplugin.inventory.mounts import Mount, npc_cluster_mounts
from deviceplugin.resources import Mode
from npu.errors import DeviceError
from npu.hardware.ids import CLUSTERS_PER_CARD, ClusterId
from npu.hardware.state.node import card_clusters

_HAND_OVER_TIMEOUT_S = 20


@dataclass(frozen=True)
class Device:
    """One unit of a resource. The kubelet checkpoints `id`, so it never changes.

    A device with a `problem` must not be allocated. Only one that `is_dead` also fails the pods
    that have it, so no other problem is a reason to evict them.
    """

    id: str
    mode: Mode
    npc_clusters: tuple[ClusterId, ...]
    problem: str | None = None
    is_dead: bool = False

    @property
    def card(self) -> int:
        return self.npc_clusters[0].card


Snapshot = tuple[Device, ...]


@dataclass(frozen=True)
class HealthChange:
    """Devices of one card that have the same new problem, or have recovered."""

    device_ids: tuple[str, ...]
    problem: str | None

    def __str__(self) -> str:
        ids = self.device_ids
        # A shared card may have many replicas, and they all change together.
        are_alike = npc_clusters_of(ids[0]) == npc_clusters_of(ids[-1])
        replicas = are_alike and len(ids) > CLUSTERS_PER_CARD
        names = f"{ids[0]} to {ids[-1]}" if replicas else ", ".join(ids)
        state = f"unhealthy: {self.problem}" if self.problem else "healthy again"
        return f"{names} {'is' if len(ids) == 1 else 'are'} {state}"


class Inventory:
    """The latest snapshot. Each is computed from scratch, so recovery needs no code of its own."""

    def __init__(
        self,
        state_dir: Path,
        config: Config,
        list_allocations: ListAllocations = frozenset,
        holders_dir: Path | None = None,
    ) -> None:
        """Create or repair the cards, and take the first snapshot."""
        groups = list(enumerate(config.group_of_each_card()))
        self.state_dir = state_dir
        self._cards = [
            Card(state_dir, number, group.mode.resource(config.resource_prefix), holders_dir)
            for number, group in groups
        ]
        self._holders = {key: each for card in self._cards for key, each in card.holders.items()}
        self._when_healthy = tuple(each for card, group in groups for each in _devices(card, group))
        self._changed = asyncio.Event()
        self._list_allocations = list_allocations
        self._maintain()
        self.devices, self.outages = self._scan()

    def mounts(self, npc_clusters: Iterable[ClusterId]) -> list[Mount]:
        """What a container needs for these NPC clusters, each mount before those inside it."""
        # A set, since the replicas of a shared card have the same NPC clusters.
        distinct = sorted(set(npc_clusters))
        return [mount for each in distinct for mount in npc_cluster_mounts(self.state_dir, each)]

    def next_change(self) -> asyncio.Event:
        """It is set when `devices` next changes."""
        return self._changed

    async def hand_over(self, npc_clusters: Iterable[ClusterId]) -> None:
        """Remove what earlier pods left, before a new pod's `mounts`, or raise DeviceError.

        Unless its card is shared, no running pod may have any of these NPC clusters.
        """
        folders = [self._holders[each] for each in set(npc_clusters)]

        def clean() -> None:
            for folder in folders:
                folder.hand_over()

        try:
            # The kubelet admits no other pod meanwhile, and would wait for ever.
            async with asyncio.timeout(_HAND_OVER_TIMEOUT_S):
                await asyncio.to_thread(clean)
        except TimeoutError as error:
            raise DeviceError(f"the disk that holds {self.state_dir} does not answer") from error

    async def watch(self) -> AsyncIterator[Snapshot]:
        """Yield the snapshot now, and again after each change."""
        while True:
            changed = self._changed
            yield self.devices
            await changed.wait()

    async def health_changes(self) -> AsyncIterator[HealthChange]:
        """Yield the current problems, and then each change."""
        before = self._when_healthy
        async for after in self.watch():
            changed = defaultdict(list)
            for old, new in zip(before, after, strict=True):
                if old.problem != new.problem:
                    changed[new.card, new.problem].append(new.id)
            for (_, problem), device_ids in changed.items():
                yield HealthChange(tuple(device_ids), problem)
            before = after

    async def refresh(self) -> None:
        # On a thread, because the kubelet admits no pod while an Allocate waits.
        devices, self.outages = await asyncio.to_thread(self._scan)
        if devices != self.devices:
            self.devices = devices
            self._changed.set()
            self._changed = asyncio.Event()

    async def maintain(self) -> None:
        """The work that may be slow, and so must not delay a `refresh`."""
        await asyncio.to_thread(self._maintain)

    async def keep_totals(self) -> None:
        for card in self._cards:
            await asyncio.to_thread(card.keep_totals)

    def _maintain(self) -> None:
        is_needed = any(card.waits_for_pods for card in self._cards)
        allocations = self._list_allocations() if is_needed else None
        for card in self._cards:
            card.maintain(allocations)

    def _scan(self) -> tuple[Snapshot, Mapping[ClusterId, Outage]]:
        now_ns = time.time_ns()
        outages: dict[ClusterId, Outage] = {}
        problems: dict[ClusterId, str] = {}
        for card in self._cards:
            outages |= card.outages(now_ns)
            problems |= card.blockers()
        problems |= {npc_cluster: outage.problem for npc_cluster, outage in outages.items()}
        if not problems:
            return self._when_healthy, outages
        devices = (_with_problem(device, problems, outages) for device in self._when_healthy)
        return tuple(devices), outages


def _devices(card: int, group: CardGroup) -> Iterator[Device]:
    npc_clusters = tuple(card_clusters(card))
    match group.mode:
        case Mode.WHOLE:
            yield Device(id_of_card(card), group.mode, npc_clusters)
        case Mode.CLUSTER:
            for npc_cluster_id in npc_clusters:
                yield Device(id_of_npc_cluster(npc_cluster_id), group.mode, (npc_cluster_id,))
        case Mode.SHARED:
            for replica in range(group.replicas or DEFAULT_REPLICAS):
                yield Device(id_of_replica(card, replica), group.mode, npc_clusters)
        case Mode.DRA:  # These overlap. The driver sees to it that they are never held together.
            yield Device(id_of_card(card), group.mode, npc_clusters)
            for npc_cluster_id in npc_clusters:
                yield Device(id_of_npc_cluster(npc_cluster_id), group.mode, (npc_cluster_id,))


def _with_problem(
    device: Device, problems: Mapping[ClusterId, str], dead: Collection[ClusterId]
) -> Device:
    reasons = dict.fromkeys(problems[each] for each in device.npc_clusters if each in problems)
    is_dead = any(each in dead for each in device.npc_clusters)
    return replace(device, problem="; ".join(reasons), is_dead=is_dead) if reasons else device
