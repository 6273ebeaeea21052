"""Creates one card and checks its health. Any error here makes only this card unhealthy."""

import logging
from contextlib import suppress
from pathlib import Path

from npu.errors import NpuError
from npu.hardware.access.visibility import RESOURCE_NAME
from npu.hardware.faults.health import HealthReader
from npu.hardware.ids import ClusterId
from npu.hardware.state.node import card_clusters, cluster_folder, create_card, read_cluster
from npu.hardware.state.slots import read_slots
from npu.hardware.state.statefile import NewerStateError, read_document, write_document
from npu.hardware.state.usage import keep_totals

logger = logging.getLogger(__name__)

_OFFER_FILE = "offer.json"
# Reading every file at every poll would cost an idle plugin more than everything else it does.
_POLLS_PER_FULL_CHECK = 10


class Card:
    def __init__(self, state_dir: Path, number: int, resource: str) -> None:
        """Create or repair the card, which will be advertised as `resource`."""
        self._state_dir = state_dir
        self._npc_clusters = card_clusters(number)
        self._resource = resource
        self._offer_file = cluster_folder(state_dir, self._npc_clusters[0]).parent / _OFFER_FILE
        self._readers: dict[ClusterId, HealthReader] = {}
        self._quick_checks_left = 0
        try:
            create_card(state_dir, number)
        except NpuError as error:
            logger.error("card %d: %s", number, error)
        self._changing_resource = self._last_resource() != resource

    def problems(self, now_ns: int) -> dict[ClusterId, str]:
        """The NPC clusters that must not be allocated, each with the reason."""
        if self._quick_checks_left and not self._has_fault(now_ns):
            self._quick_checks_left -= 1
            return {}
        blocker = self._change_resource() if self._changing_resource else None
        problems = {
            npc_cluster_id: problem
            for npc_cluster_id in self._npc_clusters
            if (problem := self._check(npc_cluster_id, now_ns) or blocker)
        }
        self._quick_checks_left = 0 if problems else _POLLS_PER_FULL_CHECK - 1
        return problems

    def keep_totals(self) -> None:
        for npc_cluster_id in self._npc_clusters:
            # The slots still hold the counters, and `problems` reports a broken NPC cluster.
            with suppress(NpuError):
                keep_totals(read_cluster(self._state_dir, npc_cluster_id))

    def _has_fault(self, now_ns: int) -> bool:
        return any(reader.at(now_ns).problem for reader in self._readers.values())

    def _check(self, npc_cluster_id: ClusterId, now_ns: int) -> str | None:
        try:
            npc_cluster = read_cluster(self._state_dir, npc_cluster_id)
        except NpuError as error:
            return str(error)
        reader = self._readers.setdefault(npc_cluster_id, HealthReader(npc_cluster))
        return reader.at(now_ns).problem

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

    def _change_resource(self) -> str | None:
        """Record the new resource, or return why that must wait.

        Under a new resource name the kubelet takes a held card for free, and allocates it twice.
        """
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
        self._changing_resource = False
        return None
