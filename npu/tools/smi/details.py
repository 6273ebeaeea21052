"""Every reading: as text for people (`-q`), and as JSON for programs (`--json`)."""

import json
from collections.abc import Iterator, Mapping, Sequence

from npu.hardware.spec import format_size
from npu.hardware.state.slots import Counters, SlotRecord
from npu.hardware.telemetry import CardReading, ClusterReading, printable
from npu.tools.smi import cells

_VALUE_COLUMN = 32
_ENGINE_NAMES = {"mme": "MME", "vme": "VME", "mte": "MTE", "dma_in": "DMA in", "dma_out": "DMA out"}


def as_text(cards: Sequence[CardReading]) -> str:
    return "\n".join(line for card in cards for line in _card_lines(card))


def _card_lines(card: CardReading) -> Iterator[str]:
    yield f"NPU {card.index}"
    yield from _aligned(
        {
            "Product name": card.product or cells.UNKNOWN,
            "Serial": card.serial,
            "Bus id": card.bus_id,
            "Status": cells.card_status(card),
            "Frequency": cells.frequency(card),
            "Temperature (modelled)": cells.temperature(card),
            "Power (modelled)": cells.power(card),
            "Utilisation (host time)": cells.utilisation(card),
            "Memory used / total": cells.memory(card),
        },
        indent="  ",
    )
    for cluster in card.clusters:
        yield f"  Cluster {int(cluster.id)}"
        yield from _aligned(_cluster_facts(cluster), indent="    ")


def _cluster_facts(cluster: ClusterReading) -> dict[str, str]:
    totals = [f"{count} {kind}" for kind, count in cluster.fault_totals.items() if count]
    facts = {
        "Status": cells.cluster_status(cluster),
        "Problem": cluster.health.problem or "none",
        "Active faults": ", ".join(sorted(cluster.health.active)) or "none",
        "Faults so far": ", ".join(totals) or ("none" if cluster.fault_totals else cells.UNKNOWN),
        "Utilisation (host time)": cells.utilisation(cluster),
        "Busy (host time)": cells.busy_time(cluster),
        "Memory used / total": cells.memory(cluster),
    }
    if cluster.usage is None:
        return facts
    counters = cluster.usage.counters
    return facts | {
        "Instructions": f"{counters.instructions:,}",
        "MME multiply-accumulates": f"{counters.macs:,}",
        "VME operations": f"{counters.vme_operations:,}",
        "Moved by the MTE": format_size(counters.mte_bytes),
        "Moved by sysDMA": format_size(counters.ddr_bytes),
        "Sent to other clusters": format_size(counters.peer_bytes),
        "Card cycles (modelled)": _cycles_text(counters),
        **{
            f"{_ENGINE_NAMES[engine]} busy (modelled)": _busy_text(busy, counters.cycles)
            for engine, busy in counters.engine_cycles.items()
        },
        "Processes": "; ".join(map(_holder_text, cluster.usage.holders)) or "none",
    }


def _cycles_text(counters: Counters) -> str:
    if not counters.extrapolated_cycles:
        return f"{counters.cycles:,}"
    return f"{counters.cycles:,} ({counters.extrapolated_cycles:,} extrapolated for FP32)"


def _busy_text(busy: int, cycles: int) -> str:
    return f"{busy:,} cycles" + (f" ({busy / cycles:.0%})" if cycles else "")


def _holder_text(holder: SlotRecord) -> str:
    pid, host, program = holder.process
    return f"{program or 'unknown'} (PID {pid} on {host}, {format_size(holder.reserved_bytes)})"


def _aligned(facts: Mapping[str, str], indent: str) -> Iterator[str]:
    for label, value in facts.items():
        yield f"{indent}{label}:".ljust(_VALUE_COLUMN) + printable(value)


def as_json(cards: Sequence[CardReading]) -> str:
    """One line, so that a live view in a pipe is JSON Lines. Keys follow the metrics' names."""
    return json.dumps({"cards": [_card_object(card) for card in cards]})


def _card_object(card: CardReading) -> dict[str, object]:
    return {
        "card": card.index,
        "product": card.product,
        "serial": card.serial,
        "bus_id": card.bus_id,
        "quarantined": card.quarantined,
        **_shared_keys(card),
        "modelled_power_watts": card.modelled_power_w,
        "modelled_temperature_celsius": card.modelled_temperature_c,
        "clusters": [_cluster_object(cluster) for cluster in card.clusters],
    }


def _cluster_object(cluster: ClusterReading) -> dict[str, object]:
    usage = cluster.usage
    return {
        "npc_cluster": int(cluster.id),
        **_shared_keys(cluster),
        "problem": cluster.health.problem,
        "active_faults": sorted(cluster.health.active),
        "fault_totals": cluster.fault_totals or None,
        "counters": usage and _counters_object(usage.counters),
        "processes": usage and [_holder_object(holder) for holder in usage.holders],
    }


def _shared_keys(device: CardReading | ClusterReading) -> dict[str, object]:
    return {
        "healthy": device.healthy,
        "host_utilisation_ratio": device.host_utilisation,
        "memory_used_bytes": device.memory_used_bytes,
        "memory_capacity_bytes": device.memory_capacity_bytes,
    }


def _counters_object(counters: Counters) -> dict[str, object]:
    return {
        "host_busy_seconds": counters.busy_ns / 1e9,
        "instructions": counters.instructions,
        "mme_macs": counters.macs,
        "vme_operations": counters.vme_operations,
        "mte_bytes": counters.mte_bytes,
        "sysdma_bytes": counters.ddr_bytes,
        "peer_bytes": counters.peer_bytes,
        "modelled_cycles": counters.cycles,
        "modelled_extrapolated_cycles": counters.extrapolated_cycles,
        "modelled_busy_cycles": counters.engine_cycles,
    }


def _holder_object(holder: SlotRecord) -> dict[str, object]:
    pid, host, program = holder.process
    return {
        "program": program,
        "host": host,
        "pid": pid,
        "memory_used_bytes": holder.reserved_bytes,
    }
