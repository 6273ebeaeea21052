"""A snapshot of the cards' telemetry, which `stc smi` and the exporter both show.

Utilisation is measured on the host. Power and temperature are modelled from it and from the
engines' modelled cycles: each is interpolated linearly between an idle card and one whose engines
are all busy.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

from npu.errors import DeviceError
from npu.hardware.faults.health import Health, read_health
from npu.hardware.faults.records import Kind, read_log
from npu.hardware.ids import ClusterId
from npu.hardware.spec import CardSpec
from npu.hardware.state.node import read_cluster
from npu.hardware.state.usage import Usage, read_usage

# How far full load takes a card from idle towards shutdown. The vendor gives no figure for it.
_FULL_LOAD_HEAT = 0.75


@dataclass(frozen=True)
class ClusterReading:
    """What cannot be read is None or empty. A lost card has health and faults, but no usage."""

    id: ClusterId
    health: Health
    spec: CardSpec | None = None
    usage: Usage | None = None
    fault_totals: Mapping[Kind, int] = field(default_factory=dict)
    quarantined: bool = False

    @property
    def healthy(self) -> bool:
        return self.health.problem is None

    @property
    def memory_capacity_bytes(self) -> int | None:
        return self.spec.ddr_bytes if self.spec and self.usage else None

    @property
    def memory_used_bytes(self) -> int | None:
        return self.usage.reserved_bytes if self.usage else None

    @property
    def host_utilisation(self) -> float | None:
        return self.usage.utilisation if self.usage else None


@dataclass(frozen=True)
class CardReading:
    """A card, summed over its visible clusters. A value is None if none of them has it."""

    index: int
    clusters: tuple[ClusterReading, ...]

    @property
    def spec(self) -> CardSpec | None:
        return next((cluster.spec for cluster in self.clusters if cluster.spec), None)

    @property
    def product(self) -> str | None:
        return printable(self.spec.product) if self.spec else None

    @property
    def serial(self) -> str:
        """Made from the index, as the bus id is, so that the node and every pod agree on it."""
        return f"EMU{self.index:013d}"

    @property
    def bus_id(self) -> str:
        domain, bus = divmod(self.index + 1, 256)
        return f"{domain:04x}:{bus:02x}:00.0"

    @property
    def healthy(self) -> bool:
        return all(cluster.healthy for cluster in self.clusters)

    @property
    def quarantined(self) -> bool:
        return any(cluster.quarantined for cluster in self.clusters)

    @property
    def memory_capacity_bytes(self) -> int | None:
        return _sum_of_known(cluster.memory_capacity_bytes for cluster in self.clusters)

    @property
    def memory_used_bytes(self) -> int | None:
        return _sum_of_known(cluster.memory_used_bytes for cluster in self.clusters)

    @property
    def host_utilisation(self) -> float | None:
        """The mean over the visible clusters."""
        shares = [cluster.usage.utilisation for cluster in self.clusters if cluster.usage]
        return sum(shares) / len(self.clusters) if shares else None

    @property
    def modelled_power_w(self) -> float | None:
        spec, load = self.spec, self._load
        if spec is None or load is None:
            return None
        return _between(spec.idle_power_w, spec.max_power_w, load)

    @property
    def modelled_temperature_c(self) -> float | None:
        spec, load = self.spec, self._load
        if spec is None or load is None:
            return None
        overheated = any(Kind.OVERHEAT in cluster.health.active for cluster in self.clusters)
        heat = 1.0 if overheated else _FULL_LOAD_HEAT * load
        return _between(spec.idle_temperature_c, spec.shutdown_temperature_c, heat)

    @property
    def _load(self) -> float | None:
        """The activity of the whole card. A cluster that is not visible counts as idle."""
        if self.spec is None or self.host_utilisation is None:
            return None
        activity = sum(cluster.usage.activity for cluster in self.clusters if cluster.usage)
        return min(1.0, activity / self.spec.clusters)


def read_cards(state_dir: Path, cluster_ids: Iterable[ClusterId], now_ns: int) -> list[CardReading]:
    """Holds nothing and writes nothing. Broken files make a cluster unhealthy, and never raise."""
    return [
        CardReading(card, tuple(_read(state_dir, each, now_ns) for each in members))
        for card, members in groupby(sorted(cluster_ids), key=lambda each: each.card)
    ]


def printable(text: str) -> str:
    """Sanitise text from another process: replace what is not printable, such as escape codes."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _read(state_dir: Path, cluster_id: ClusterId, now_ns: int) -> ClusterReading:
    try:
        cluster = read_cluster(state_dir, cluster_id)
        usage = read_usage(cluster, now_ns)
    except DeviceError as error:
        return ClusterReading(cluster_id, Health(str(error)))
    health = read_health(cluster, now_ns)
    reading = ClusterReading(
        cluster_id, health, cluster.spec, None if Kind.LOST in health.active else usage
    )
    try:
        log = read_log(cluster)
    except (DeviceError, OSError):
        return reading  # Its health says what is wrong with the log.
    totals = {kind: log.totals.get(kind, 0) for kind in Kind}
    return replace(reading, fault_totals=totals, quarantined=log.quarantined)


def _sum_of_known(sizes: Iterable[int | None]) -> int | None:
    known = [size for size in sizes if size is not None]
    return sum(known) if known else None


def _between(low: float, high: float, share: float) -> float:
    return low + (high - low) * share
