"""The devices that the plugin offers, and their health."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from npu.errors import NpuError
from npu.hardware.ids import ClusterId
from npu.hardware.node import card_clusters, create_card, read_cluster
from npu.hardware.usage import keep_totals

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Device:
    """One unit of the resource. The kubelet remembers `id`, so it never changes."""

    id: str
    clusters: tuple[ClusterId, ...]
    problem: str | None


Snapshot = tuple[Device, ...]


class Inventory:
    """The latest snapshot. Each is computed from scratch, so recovery needs no code of its own."""

    def __init__(self, state_dir: Path, cards: int) -> None:
        """Make or mend the cards, and take the first snapshot."""
        self.state_dir = state_dir
        self.devices: Snapshot = ()
        self._cards = range(cards)
        self._changed = asyncio.Event()
        for card in self._cards:
            try:
                create_card(state_dir, card)
            except NpuError as error:
                logger.error("card-%d: %s", card, error)
        self._publish(self._scan())

    async def watch(self) -> AsyncIterator[Snapshot]:
        """Yield the snapshot now, and again after each change."""
        while True:
            changed = self._changed
            yield self.devices
            await changed.wait()

    async def refresh(self) -> None:
        # On a thread, because the kubelet admits no pod while an Allocate waits.
        self._publish(await asyncio.to_thread(self._scan))

    async def keep_totals(self) -> None:
        await asyncio.to_thread(self._keep_totals)

    def _scan(self) -> Snapshot:
        return tuple(self._examine(card) for card in self._cards)

    def _examine(self, card: int) -> Device:
        clusters = tuple(card_clusters(card))
        problem = None
        try:
            for cluster_id in clusters:
                read_cluster(self.state_dir, cluster_id)
        except NpuError as error:
            problem = str(error)
        return Device(f"card-{card}", clusters, problem)

    def _publish(self, devices: Snapshot) -> None:
        if devices == self.devices:
            return
        for device in devices:
            if device in self.devices:
                continue
            if device.problem:
                logger.warning("%s is unhealthy: %s", device.id, device.problem)
            else:
                logger.info("%s is healthy", device.id)
        self.devices = devices
        self._changed.set()
        self._changed = asyncio.Event()

    def _keep_totals(self) -> None:
        for device in self.devices:
            for cluster_id in device.clusters:
                # The slots still hold the counters, and the scan reports a broken cluster.
                with suppress(NpuError):
                    keep_totals(read_cluster(self.state_dir, cluster_id))
