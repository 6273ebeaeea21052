"""One card: its clusters, the work of its engines, and its faults."""

from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models import units

from helm.dashboards.page import Line, choice, page
from helm.dashboards.panels import (
    Figure,
    Origin,
    Panel,
    graph,
    health,
    number,
    rate,
    table,
    trouble,
)

_CARD = '{node="$node", card="$card"}'
_BUSY = rate(f"stc_npu_cluster_host_busy_seconds_total{_CARD}")
_WORKS = f"min by (npc_cluster) (stc_npu_cluster_healthy{_CARD})"
_POWER = f"max(stc_npu_modelled_power_watts{_CARD})"
_TEMPERATURE = f"max(stc_npu_modelled_temperature_celsius{_CARD})"
_CLUSTER_LEGEND = "cluster {{npc_cluster}}"

_UTILISATION = Figure(
    "Host utilisation",
    units.PercentUnit,
    Origin.MEASURED,
    "Time spent running programs. It can pass 100% where processes share a cluster.",
)
_DRAW = Figure("Modelled power", units.Watt, Origin.MODELLED, "It follows the engines' load.")
_HEAT = Figure(
    "Modelled temperature", units.Celsius, Origin.MODELLED, "It follows load and overheating."
)


def build() -> models.Dashboard:
    variables = [
        choice("node", "Node", "stc_npu_info"),
        choice("card", "Card", 'stc_npu_info{node="$node"}'),
    ]
    sections: dict[str, list[Line]] = {
        "Card $card of $node": [_now()],
        "NPC clusters": _clusters(),
        "Engines, in modelled card cycles": _busy_engines(),
        "Engines' work": _engines(),
        "Faults": [_faults()],
        "Power and heat": [[graph(_DRAW, {"card": _POWER}), graph(_HEAT, {"card": _TEMPERATURE})]],
    }
    return page("card", "One NPU card: its clusters, engines and faults.", variables, sections)


def _now() -> Line:
    dead = Figure("Dead clusters", units.Short, Origin.STATE, "NPC clusters that do not work.")
    quarantined = Figure(
        "Quarantined", units.BoolYesNo, Origin.STATE, "Whether repeated failures call for a reset."
    )
    memory = Figure("Memory", units.PercentUnit, Origin.STATE, "The share of DDR that is reserved.")
    share = f"max(stc_npu_memory_used_bytes{_CARD} / stc_npu_memory_capacity_bytes{_CARD})"
    return [
        trouble(dead, f"sum(1 - {_WORKS})"),
        trouble(quarantined, f"max(stc_npu_quarantined{_CARD})"),
        number(_UTILISATION, f"avg({_BUSY})"),
        number(memory, share),
        number(_DRAW, _POWER),
        number(_HEAT, _TEMPERATURE),
    ]


def _clusters() -> list[Line]:
    works = Figure("Health", units.NoUnit, Origin.STATE, "Whether each NPC cluster works.")
    holders = Figure("Holders", units.NoUnit, Origin.STATE, "Who was given the card's clusters.")
    held = Figure("Clusters", units.Short, Origin.STATE, "How many of them.")
    labels = {"holder_namespace": "Namespace", "holder_pod": "Pod", "holder_container": "Container"}
    holdings = f"sum by ({', '.join(labels)}) (stc_npu_allocation_info{_CARD})"
    nobody = f'label_replace(0 * group({_WORKS}), "holder_pod", "(none)", "", "")'
    memory = Figure("Memory", units.BytesIEC, Origin.STATE, "Each cluster's DDR that is reserved.")
    used = f"max by (npc_cluster) (stc_npu_cluster_memory_used_bytes{_CARD})"
    capacity = f"max(stc_npu_cluster_memory_capacity_bytes{_CARD})"
    return [
        [
            health(works, _CLUSTER_LEGEND, _WORKS),
            table(holders, labels, [(held, f"{holdings} or on () {nobody}")]),
        ],
        [
            graph(_UTILISATION, {_CLUSTER_LEGEND: f"max by (npc_cluster) ({_BUSY})"}),
            graph(memory, {_CLUSTER_LEGEND: used, "capacity": capacity}),
        ],
    ]


def _busy_engines() -> list[Line]:
    def cycles(counter: str, selector: str = _CARD) -> str:
        series = f"stc_npu_cluster_modelled_{counter}_total{selector}"
        return f"max by (npc_cluster) ({rate(series)})"

    def share(title: str, meaning: str, part: str) -> Panel:
        figure = Figure(title, units.PercentUnit, Origin.MODELLED, meaning)
        # An idle cluster has no cycles, and shows as zero.
        return graph(figure, {_CLUSTER_LEGEND: f"{part} / clamp_min({cycles('cycles')}, 1)"})

    def busy(name: str, engine: str) -> Panel:
        meaning = f"The share of the programs' card cycles in which the {name} is busy."
        selector = f'{_CARD[:-1]}, engine="{engine}"}}'
        return share(f"{name} busy", meaning, cycles("busy_cycles", selector))

    in_fp32 = "The share of card cycles that is of programs in FP32, whose rates are unpublished."
    return [
        [busy("MME", "mme"), busy("VME", "vme"), busy("MTE", "mte")],
        [
            busy("sysDMA from DDR", "dma_in"),
            busy("sysDMA to DDR", "dma_out"),
            share("Extrapolated", in_fp32, cycles("extrapolated_cycles")),
        ],
    ]


def _engines() -> list[Line]:
    def work(title: str, unit: str, meaning: str, counter: str) -> Panel:
        query = f"max by (npc_cluster) ({rate(f'stc_npu_cluster_{counter}_total{_CARD}')})"
        return graph(Figure(title, unit, Origin.COUNTED, meaning), {_CLUSTER_LEGEND: query})

    return [
        [
            work("Matrix engines (MME)", units.OpsPerSecond, "Multiply-accumulates.", "mme_macs"),
            work("Vector engines (VME)", units.OpsPerSecond, "Operations.", "vme_operations"),
            work("Instructions", units.OpsPerSecond, "Those of all engines.", "instructions"),
        ],
        [
            work("Transfers (MTE)", units.BytesPerSecondSI, "Bytes to and from L1.", "mte_bytes"),
            work("sysDMA", units.BytesPerSecondSI, "Bytes to and from DDR.", "sysdma_bytes"),
        ],
    ]


def _faults() -> Line:
    active = Figure("Faults in effect", units.Short, Origin.STATE, "The clusters that have each.")
    total = Figure(
        "Faults so far",
        units.Short,
        Origin.STATE,
        "A fault of the whole card counts on each of its NPC clusters. A reset leaves the totals.",
    )

    def by_kind(metric: str) -> dict[str, str]:
        return {"{{kind}}": f"sum by (kind) ({metric}{_CARD})"}

    return [
        graph(active, by_kind("stc_npu_cluster_fault_active")),
        graph(total, by_kind("stc_npu_cluster_faults_total")),
    ]
