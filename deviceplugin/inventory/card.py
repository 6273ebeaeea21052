"""Creates one card and checks its health. Any error here makes only this card unhealthy."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from deviceplugin.inventory.allocations import Allocation
from deviceplugin.inventory.holders import HoldersFolder
from deviceplugin.resources import Mode, driver_name, prefix_of, resource_names
from npu.errors import NpuError, quoted
from npu.hardware.access.visibility import RESOURCE_NAME
from npu.hardware.faults.health import Health, HealthReader
from npu.hardware.ids import ClusterId
from npu.hardware.state.node import card_clusters, cluster_folder, create_card, read_cluster
from npu.hardware.state.slots import read_slots
from npu.hardware.state.statefile import (
    NewerStateError,
    read_document,
    refuse_newer,
    write_document,
)

logger = logging.getLogger(__name__)

_OFFER_FILE = "offer.json"
# Reading every file at every poll would cost an idle plugin more than everything else it does.
_POLLS_PER_FULL_CHECK = 10


@dataclass(frozen=True)
class Outage:
    """Why an NPC cluster is dead, and the Unix time since which it has been without a break."""

    problem: str
    since_ns: int


class Card:
    def __init__(
        self, state_dir: Path, number: int, resource: str, holders_dir: Path | None = None
    ) -> None:
        """Create or repair the card, which will be advertised as `resource`."""
        self._state_dir = state_dir
        self._npc_clusters = card_clusters(number)
        self._resource = resource
        self._offer_file = cluster_folder(state_dir, self._npc_clusters[0]).parent / _OFFER_FILE
        self._readers: dict[ClusterId, HealthReader] = {}
        self._outages: dict[ClusterId, Outage] = {}
        self._quick_checks_left = 0
        try:
            create_card(state_dir, number)
        except NpuError as error:
            logger.error("card %d: %s", number, error)
        last = self._last_resource()
        prefix = prefix_of(resource)
        # The name under which the kubelet reports the card now, and all that it may have used.
        self._reported_as = (
            driver_name(prefix) if resource == Mode.DRA.resource(prefix) else resource
        )
        self._resources = resource_names(prefix)
        if isinstance(last, str):
            self._resources |= resource_names(prefix_of(last))
        self._resource_blocker = None if last == resource else f"the card is becoming {resource}"
        is_shared = resource == Mode.SHARED.resource(prefix)
        self.holders = {
            each: HoldersFolder(state_dir, each, holders_dir, is_shared)
            for each in self._npc_clusters
        }
        self._is_newer = True  # Until `maintain` has looked.

    def outages(self, now_ns: int) -> dict[ClusterId, Outage]:
        """The NPC clusters that are dead, also for the pods that have them."""
        if self._quick_checks_left and not self._has_fault(now_ns):
            self._quick_checks_left -= 1
            return {}
        outages = {}
        for npc_cluster_id in self._npc_clusters:
            health = self._check(npc_cluster_id, now_ns)
            if health.problem:
                # One fault may follow on another, which the log then forgets.
                earlier = self._outages.get(npc_cluster_id)
                since_ns = earlier.since_ns if earlier else min(health.since_ns or now_ns, now_ns)
                outages[npc_cluster_id] = Outage(health.problem, since_ns)
        self._outages = outages
        self._quick_checks_left = 0 if outages else _POLLS_PER_FULL_CHECK - 1
        return outages

    def blockers(self) -> dict[ClusterId, str]:
        """The NPC clusters that no new pod may get, though they work for those that have them."""
        if blocker := self._resource_blocker:
            return dict.fromkeys(self._npc_clusters, blocker)
        return {each: problem for each, held in self.holders.items() if (problem := held.problem)}

    @property
    def waits_for_pods(self) -> bool:
        """Whether `maintain` has work that depends on which pods have the card."""
        return bool(self._resource_blocker) or any(x.waits_for_pods for x in self.holders.values())

    def maintain(self, allocations: Collection[Allocation] | None) -> None:
        """Sweep, and try to lift the blockers. `allocations` is the node's, or None if unknown."""
        if allocations is not None:
            allocations = [
                each
                for each in allocations
                if each.npc_cluster in self._npc_clusters and each.resource in self._resources
            ]
        allocated = (
            self._npc_clusters if allocations is None else [x.npc_cluster for x in allocations]
        )
        # A newer release's card is withheld, and its slots may mean something else.
        self._is_newer = self._is_newer and self._has_newer_files()
        if not self._is_newer:
            for npc_cluster_id, folder in self.holders.items():
                folder.maintain(may_be_allocated=npc_cluster_id in allocated)
        if self._resource_blocker:
            self._resource_blocker = self._change_resource(allocations)

    def keep_totals(self) -> None:
        for folder in self.holders.values():
            folder.keep_totals()

    def _has_newer_files(self) -> bool:
        folder = self._offer_file.parent
        try:
            for path in (self._offer_file, *folder.glob("cluster-*/*.json")):
                refuse_newer(path)
        except NewerStateError:
            return True
        except OSError:
            pass  # `outages` says what is wrong with the folder.
        return False

    def _has_fault(self, now_ns: int) -> bool:
        return any(reader.at(now_ns).problem for reader in self._readers.values())

    def _check(self, npc_cluster_id: ClusterId, now_ns: int) -> Health:
        try:
            npc_cluster = read_cluster(self._state_dir, npc_cluster_id)
        except NpuError as error:
            return Health(str(error))
        return self._readers.setdefault(npc_cluster_id, HealthReader(npc_cluster)).at(now_ns)

    def _last_resource(self) -> object:
        """The resource that the card was last advertised as, or None if that is unknown."""
        try:
            if not self._offer_file.exists():
                return RESOURCE_NAME
            return read_document(self._offer_file).get("resource")
        except NewerStateError:
            return None  # Rewriting it is refused too, which becomes the card's problem.
        except (NpuError, OSError) as error:
            logger.warning("%s; it will be rewritten once its card is idle", error)
            return None

    def _change_resource(self, allocations: Collection[Allocation] | None) -> str | None:
        """Record the new resource, or return why that must wait.

        Under a new resource name the kubelet takes a held card for free, and allocates it twice.
        """
        if allocations is None:
            return (
                f"the card cannot become {self._resource} until the kubelet's pod-resources API "
                "says which pods have it"
            )
        if former := [each for each in allocations if each.resource != self._reported_as]:
            first = min(former)
            return (
                f"pod {quoted(f'{first.namespace}/{first.pod}')} has the card as {first.resource}; "
                f"it becomes {self._resource} once such pods have ended"
            )
        try:
            for npc_cluster_id in self._npc_clusters:
                holders_folder = read_cluster(self._state_dir, npc_cluster_id).holders_folder
                if any(slot.held for slot in read_slots(holders_folder)):
                    return (
                        f"the card is still held from before it became {self._resource}; "
                        "end the processes that `stc smi` lists"
                    )
            write_document(self._offer_file, {"resource": self._resource})
        except NpuError as error:
            return str(error)
        return None
