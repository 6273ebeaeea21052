"""The exporter's metrics. Dashboards and alerts depend on these names, so they never change.

No series of a card or an NPC cluster names a pod: it would split whenever the pod changed.
Queries join with `stc_npu_allocation_info` instead.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from prometheus_client.core import Metric

from daemonkit.metrics_server import family
from deviceplugin.exporter.attribution import Attribution
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from npu.hardware.state.slots import Counters
from npu.hardware.telemetry import CardReading, ClusterReading

_Subject = TypeVar("_Subject")
_Labels = tuple[str, ...]
_NPC_CLUSTER_LABELS = ("card", "npc_cluster")
_HOLDER_LABELS = ("resource", "holder_namespace", "holder_pod", "holder_container")

# By name: the help text, and a subject's value. One whose value is None has no series.
_Table = Mapping[str, tuple[str, Callable[[_Subject], float | None]]]

_OF_CARDS: _Table[CardReading] = {
    "stc_npu_healthy": (
        "1 if all of the card's NPC clusters work, otherwise 0.",
        lambda card: card.healthy,
    ),
    "stc_npu_quarantined": (
        "1 if the card has failed so often that it needs a reset, otherwise 0.",
        lambda card: card.quarantined,
    ),
    "stc_npu_host_utilisation_ratio": (
        "Measured share of about the last second of host time spent busy: the NPC clusters' mean.",
        lambda card: card.host_utilisation,
    ),
    "stc_npu_memory_used_bytes": (
        "The card's DDR that live processes have reserved.",
        lambda card: card.memory_used_bytes,
    ),
    "stc_npu_memory_capacity_bytes": (
        "All of the card's DDR.",
        lambda card: card.memory_capacity_bytes,
    ),
    "stc_npu_modelled_power_watts": (
        "Power draw, modelled from the utilisation in host time and the engines' card cycles.",
        lambda card: card.modelled_power_w,
    ),
    "stc_npu_modelled_temperature_celsius": (
        "Temperature, modelled from the power draw and any overheating.",
        lambda card: card.modelled_temperature_c,
    ),
}

_OF_NPC_CLUSTERS: _Table[ClusterReading] = {
    "stc_npu_cluster_healthy": (
        "1 if the NPC cluster works, otherwise 0.",
        lambda reading: reading.healthy,
    ),
    "stc_npu_cluster_host_utilisation_ratio": (
        "Measured share of about the last second of host time spent running programs.",
        lambda reading: reading.host_utilisation,
    ),
    "stc_npu_cluster_memory_used_bytes": (
        "The NPC cluster's DDR that live processes have reserved.",
        lambda reading: reading.memory_used_bytes,
    ),
    "stc_npu_cluster_memory_capacity_bytes": (
        "All of the NPC cluster's DDR.",
        lambda reading: reading.memory_capacity_bytes,
    ),
}

_OF_COUNTERS: _Table[Counters] = {
    "stc_npu_cluster_host_busy_seconds_total": (
        "Measured host time spent running programs.",
        lambda counters: counters.busy_ns / 1e9,
    ),
    "stc_npu_cluster_instructions_total": (
        "Instructions of the programs that ran.",
        lambda counters: counters.instructions,
    ),
    "stc_npu_cluster_mme_macs_total": (
        "Multiply-accumulates by the matrix engines, counted from the instructions.",
        lambda counters: counters.macs,
    ),
    "stc_npu_cluster_vme_operations_total": (
        "Operations by the vector engines, counted from the instructions.",
        lambda counters: counters.vme_operations,
    ),
    "stc_npu_cluster_mte_bytes_total": (
        "Bytes moved to and from L1, counted from the instructions.",
        lambda counters: counters.mte_bytes,
    ),
    "stc_npu_cluster_sysdma_bytes_total": (
        "Bytes moved to and from DDR, by instructions and by copies between tensors.",
        lambda counters: counters.ddr_bytes,
    ),
    "stc_npu_cluster_peer_bytes_total": (
        "Bytes that peer copies sent to other NPC clusters, of this card or another.",
        lambda counters: counters.peer_bytes,
    ),
    "stc_npu_cluster_modelled_cycles_total": (
        "Card cycles that the timing model gives programs and copies. Not host time.",
        lambda counters: counters.cycles,
    ),
    "stc_npu_cluster_modelled_extrapolated_cycles_total": (
        "The modelled card cycles that are extrapolated, because their programs are in FP32.",
        lambda counters: counters.extrapolated_cycles,
    ),
}


def card_metrics(cards: Sequence[CardReading]) -> Iterator[Metric]:
    yield family("stc_npu_cards", "Cards on the node, healthy or not.", (), {(): len(cards)})
    yield family(
        "stc_npu_info",
        "Always 1: what the card is.",
        ("card", "product", "serial", "bus_id"),
        {(str(card.index), card.product or "", card.serial, card.bus_id): 1 for card in cards},
    )
    yield from _families(_OF_CARDS, ("card",), {(str(card.index),): card for card in cards})


def npc_cluster_metrics(readings: Sequence[ClusterReading]) -> Iterator[Metric]:
    yield from _families(
        _OF_NPC_CLUSTERS, _NPC_CLUSTER_LABELS, {_labels(c.id): c for c in readings}
    )
    kinds: dict[_Labels, tuple[ClusterReading, Kind]] = {
        (*_labels(reading.id), kind): (reading, kind)
        for reading in readings
        for kind in reading.fault_totals
    }
    yield family(
        "stc_npu_cluster_fault_active",
        "1 while the fault is in effect, otherwise 0.",
        (*_NPC_CLUSTER_LABELS, "kind"),
        {labels: kind in reading.health.active for labels, (reading, kind) in kinds.items()},
    )
    yield family(
        "stc_npu_cluster_faults_total",
        "Faults so far. One of the whole card counts on each of its NPC clusters.",
        (*_NPC_CLUSTER_LABELS, "kind"),
        {labels: reading.fault_totals[kind] for labels, (reading, kind) in kinds.items()},
    )


def counter_metrics(counters: Mapping[ClusterId, Counters]) -> Iterator[Metric]:
    by_labels = {_labels(cluster_id): counts for cluster_id, counts in counters.items()}
    yield from _families(_OF_COUNTERS, _NPC_CLUSTER_LABELS, by_labels)
    yield family(
        "stc_npu_cluster_modelled_busy_cycles_total",
        "Modelled card cycles in which the engine was busy; for an NPC's, the mean over the NPCs.",
        (*_NPC_CLUSTER_LABELS, "engine"),
        {
            (*labels, engine): busy
            for labels, counts in by_labels.items()
            for engine, busy in counts.engine_cycles.items()
        },
    )


def attribution_metrics(attribution: Attribution) -> Iterator[Metric]:
    yield family(
        "stc_npu_allocation_info",
        "Always 1: the kubelet has given this NPC cluster to this container.",
        (*_NPC_CLUSTER_LABELS, *_HOLDER_LABELS),
        {
            (*_labels(each.npc_cluster), each.resource, each.namespace, each.pod, each.container): 1
            for each in sorted(attribution.allocations)
        },
    )
    yield family(
        "stc_npu_attribution_error",
        "1 if the last call to the kubelet's pod-resources API failed, otherwise 0.",
        (),
        {(): attribution.failing},
    )
    yield family(
        "stc_npu_attribution_age_seconds",
        "Measured host time since the kubelet last answered.",
        (),
        {(): attribution.age_s},
    )


def plugin_metric(listens: bool) -> Metric:
    help_text = "1 if the device plugin listens for the kubelet, otherwise 0."
    return family("stc_npu_plugin_up", help_text, (), {(): listens})


def _labels(cluster_id: ClusterId) -> _Labels:
    return str(cluster_id.card), str(int(cluster_id))


def _families(
    table: _Table[_Subject], label_names: _Labels, subjects: Mapping[_Labels, _Subject]
) -> Iterator[Metric]:
    for name, (help_text, value_of) in table.items():
        values = {labels: value_of(subject) for labels, subject in subjects.items()}
        yield family(name, help_text, label_names, values)
