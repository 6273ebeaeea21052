"""The Prometheus collector. Each scrape reads the cards again, so no value can go stale."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from deviceplugin.exporter import metrics
from deviceplugin.exporter.attribution import Attribution
from deviceplugin.kubelet.sockets import DRA_SOCKET, listens, plugin_sockets
from npu.hardware.ids import ClusterId
from npu.hardware.state.node import find_clusters
from npu.hardware.state.slots import Counters
from npu.hardware.telemetry import ClusterReading, read_cards

logger = logging.getLogger(__name__)


class NodeCollector(Collector):
    def __init__(
        self,
        state_dir: Path,
        kubelet_dir: Path,
        registry_dir: Path,
        attribution: Callable[[], Attribution],
    ) -> None:
        self._state_dir = state_dir
        self._kubelet_dir, self._dra_socket = kubelet_dir, registry_dir / DRA_SOCKET
        self._attribution = attribution
        self._lock = threading.Lock()
        self._highest: dict[ClusterId, Counters] = {}
        self._problem: str | None = None

    def collect(self) -> list[Metric]:
        with self._lock:
            cards = read_cards(self._state_dir, self._find_npc_clusters(), time.time_ns())
            readings = [reading for card in cards for reading in card.clusters]
            counters = self._monotonic_counters(readings)
        return [
            *metrics.card_metrics(cards),
            *metrics.npc_cluster_metrics(readings),
            *metrics.counter_metrics(counters),
            *metrics.attribution_metrics(self._attribution()),
            metrics.plugin_metric(self._plugin_listens()),
        ]

    def _plugin_listens(self) -> bool:
        """A node whose cards are all DRA's has only the driver's socket."""
        with suppress(OSError):
            return any(map(listens, [*plugin_sockets(self._kubelet_dir), self._dra_socket]))
        return False

    def _find_npc_clusters(self) -> list[ClusterId]:
        try:
            found = find_clusters(self._state_dir)
            problem = None if found else "the device plugin has created none there"
        except OSError as error:
            found, problem = [], error.strerror
        if problem and problem != self._problem:
            logger.warning("no NPU card in %s: %s", self._state_dir, problem)
        self._problem = problem
        return found

    def _monotonic_counters(self, readings: Sequence[ClusterReading]) -> dict[ClusterId, Counters]:
        """A corrupt slot file loses the work since the plugin last saved the totals.

        Prometheus would take that dip for a counter reset, and count all earlier work again.
        """
        floors = {reading.id: self._highest.get(reading.id, Counters()) for reading in readings}
        counters = {
            reading.id: reading.usage.counters.at_least(floors[reading.id])
            for reading in readings
            if reading.usage
        }
        self._highest = floors | counters
        return counters
