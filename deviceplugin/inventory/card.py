"""Looking after one card. Whatever goes wrong here becomes a problem of this card alone."""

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
# Reading every file at every poll would cost an idle plugin more than all else that it does.
_POLLS_PER_FULL_CHECK = 10


class Card:
    def __init__(self, state_dir: Path, number: int, resource: str) -> None:
        """Make the card, or mend it. It is to be offered as `resource`."""
        self._state_dir = state_dir
        self._clusters = card_clusters(number)
        self._resource = resource
        self._offer_file = cluster_folder(state_dir, self._clusters[0]).parent / _OFFER_FILE
        self._readers: dict[ClusterId, HealthReader] = {}
        self._quick_checks_left = 0
        try:
            create_card(state_dir, number)
        except NpuError as error:
            logger.error("card %d: %s", number, error)
        self._changing_resource = self._last_resource() != resource

    def problems(self, now_ns: int) -> dict[ClusterId, str]:
        """Why each cluster that must not be allocated is so."""
        if self._quick_checks_left and not self._has_fault(now_ns):
            self._quick_checks_left -= 1
            return {}
        obstacle = self._change_resource() if self._changing_resource else None
        problems = {
            cluster_id: problem
            for cluster_id in self._clusters
            if (problem := self._examine(cluster_id, now_ns) or obstacle)
        }
        self._quick_checks_left = 0 if problems else _POLLS_PER_FULL_CHECK - 1
        return problems

    def keep_totals(self) -> None:
        for cluster_id in self._clusters:
            # The slots still hold the counters, and `problems` reports a broken cluster.
            with suppress(NpuError):
                keep_totals(read_cluster(self._state_dir, cluster_id))

    def _has_fault(self, now_ns: int) -> bool:
        return any(reader.at(now_ns).problem for reader in self._readers.values())

    def _examine(self, cluster_id: ClusterId, now_ns: int) -> str | None:
        try:
            cluster = read_cluster(self._state_dir, cluster_id)
        except NpuError as error:
            return str(error)
        return self._readers.setdefault(cluster_id, HealthReader(cluster)).at(now_ns).problem

    def _last_resource(self) -> object:
        """What the card's holders were given it as, or None if that is lost."""
        try:
            if not self._offer_file.exists():
                return RESOURCE_NAME
            return read_document(self._offer_file).get("resource")
        except NewerStateError:
            return None  # Writing it anew is refused too, which becomes the card's problem.
        except (NpuError, OSError) as error:
            logger.warning("%s; it will be written anew once its card is idle", error)
            return None

    def _change_resource(self) -> str | None:
        """Record the new resource, or say why not yet.

        The kubelet takes a held card for free under its new name, and would book it twice.
        """
        try:
            for cluster_id in self._clusters:
                holders_folder = read_cluster(self._state_dir, cluster_id).holders_folder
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
