"""Formats single readings, the same way in every view."""

from npu.hardware.faults.records import Kind
from npu.hardware.spec import format_size
from npu.hardware.telemetry import CardReading, ClusterReading

UNKNOWN = "N/A"


def figure(value: float | None, template: str) -> str:
    return UNKNOWN if value is None else template.format(value)


def card_status(card: CardReading) -> str:
    if any(Kind.LOST in cluster.health.active for cluster in card.clusters):
        return "lost"
    return "on" if card.healthy else "fault"


def cluster_status(cluster: ClusterReading) -> str:
    return "WORK" if cluster.healthy else "DEAD"


def frequency(card: CardReading) -> str:
    return f"{card.spec.frequency_mhz} MHz" if card.spec else UNKNOWN


def temperature(card: CardReading) -> str:
    return figure(card.modelled_temperature_c, "{:.0f} C")


def power(card: CardReading) -> str:
    if card.spec is None or card.modelled_power_w is None:
        return UNKNOWN
    return f"{card.modelled_power_w:.0f} W / {card.spec.max_power_w} W"


def utilisation(device: CardReading | ClusterReading) -> str:
    return figure(device.host_utilisation, "{:.0%}")


def busy_time(cluster: ClusterReading) -> str:
    return f"{cluster.usage.counters.busy_ns / 1e9:.2f} s" if cluster.usage else UNKNOWN


def memory(device: CardReading | ClusterReading) -> str:
    used, total = device.memory_used_bytes, device.memory_capacity_bytes
    if used is None or total is None:
        return UNKNOWN
    return f"{format_size(used)} / {format_size(total)}"
