"""Every card: health, allocation, utilisation, memory and power, by node and by pod."""

from grafana_foundation_sdk.builders.common import TableSortByFieldState
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models import units

from helm.dashboards.page import Line, choices, page
from helm.dashboards.panels import Figure, Origin, Panel, graph, number, rate, table, trouble

_NODES = '{node=~"$node"}'
_HEALTHY = f"stc_npu_healthy{_NODES}"
_CLUSTER_HEALTHY = f"stc_npu_cluster_healthy{_NODES}"
_BUSY = rate(f"stc_npu_cluster_host_busy_seconds_total{_NODES}")
_MEMORY = f"stc_npu_memory_used_bytes{_NODES}"
_POWER = f"stc_npu_modelled_power_watts{_NODES}"
_HOLDINGS = 'stc_npu_allocation_info{node=~"$node", holder_namespace=~"$holder_namespace"}'
_CLUSTER = "job, instance, node, card, npc_cluster"
# 1 for each cluster that is held, by however many, and 0 for each that is free.
_ALLOCATED = (
    f"group by ({_CLUSTER}) (stc_npu_allocation_info{_NODES})"
    f" or 0 * group by ({_CLUSTER}) ({_CLUSTER_HEALTHY})"
)
_CARD_URL = (
    "/d/stream-npu-card?var-node=${__data.fields.Node}&var-card=${__data.fields.Card}"
    "&${datasource:queryparam}&${__url_time_range}"
)

_UNHEALTHY = Figure("Unhealthy cards", units.Short, Origin.STATE, "Cards with a dead NPC cluster.")
_ALLOCATION = Figure(
    "Allocation", units.PercentUnit, Origin.STATE, "The share of the NPC clusters that pods hold."
)
_UTILISATION = Figure(
    "Host utilisation",
    units.PercentUnit,
    Origin.MEASURED,
    "The NPC clusters' mean busy time. It can pass 100% where processes share a cluster.",
)
_RESERVED = Figure("Memory", units.BytesIEC, Origin.STATE, "The cards' DDR that is reserved.")
_DRAW = Figure("Modelled power", units.Watt, Origin.MODELLED, "It follows the engines' load.")


def build() -> models.Dashboard:
    variables = [
        choices("node", "Node", "stc_npu_cards"),
        choices("holder_namespace", "Pods' namespace", f"stc_npu_allocation_info{_NODES}"),
    ]
    sections = {"Now": [_totals(), [_cards()]], "By node": _by_node(), "By pod": _by_pod()}
    return page("fleet", "The NPU cards of every node, and who holds them.", variables, sections)


def _totals() -> Line:
    cards = Figure("Cards", units.Short, Origin.STATE, "Cards on the nodes, healthy or not.")
    plugins = Figure(
        "Missing plugins", units.Short, Origin.STATE, "Nodes where no device plugin listens."
    )
    return [
        number(cards, f"sum(stc_npu_cards{_NODES})"),
        trouble(_UNHEALTHY, f"sum(1 - {_HEALTHY})"),
        trouble(plugins, f"sum(1 - stc_npu_plugin_up{_NODES})"),
        number(_ALLOCATION, f"avg({_ALLOCATED})"),
        number(_UTILISATION, f"avg({_BUSY})"),
        number(_DRAW, f"sum({_POWER})"),
    ]


def _cards() -> Panel:
    meaning = "Click a card's number for its dashboard. A lost card has only health and allocation."
    healthy = Figure("Healthy", units.BoolYesNo, Origin.STATE, "Whether all its clusters work.")
    columns = [
        (healthy, f"min by (node, card) ({_HEALTHY})"),
        (_ALLOCATION, f"avg by (node, card) ({_ALLOCATED})"),
        (_UTILISATION, f"avg by (node, card) ({_BUSY})"),
        (_RESERVED, f"sum by (node, card) ({_MEMORY})"),
        (_DRAW, f"sum by (node, card) ({_POWER})"),
    ]
    figure = Figure("Each card", units.NoUnit, Origin.MIXED, meaning)
    link = models.DynamicConfigValue("links", [{"title": "Show this card", "url": _CARD_URL}])
    return (
        table(figure, {"node": "Node", "card": "Card"}, columns)
        .override_by_name("Card", [link])
        .sort_by([TableSortByFieldState().display_name(healthy.title)])
    )


def _by_node() -> list[Line]:
    def by_node(figure: Figure, function: str, query: str) -> Panel:
        return graph(figure, {"{{node}}": f"{function} by (node) ({query})"})

    return [
        [
            by_node(_UNHEALTHY, "sum", f"1 - {_HEALTHY}"),
            by_node(_ALLOCATION, "avg", _ALLOCATED),
            by_node(_UTILISATION, "avg", _BUSY),
        ],
        [by_node(_RESERVED, "sum", _MEMORY), by_node(_DRAW, "sum", _POWER)],
    ]


def _by_pod() -> list[Line]:
    def by_pod(title: str, unit: str, origin: Origin, meaning: str, of_cluster: str) -> Panel:
        """The sum of a figure over each pod's clusters, which its containers may share."""
        figure = Figure(title, unit, origin, f"{meaning} Each holder of a shared one shows it all.")
        held = f"group by ({_CLUSTER}, holder_namespace, holder_pod) ({_HOLDINGS})"
        joined = f"{held} * on ({_CLUSTER}) group_left () ({of_cluster})"
        query = f"sum by (holder_namespace, holder_pod) ({joined})"
        return graph(figure, {"{{holder_namespace}}/{{holder_pod}}": query})

    each = f"group by ({_CLUSTER}) ({_CLUSTER_HEALTHY})"
    per_card = f"{_POWER} / on (job, instance, card) count by (job, instance, card) ({each})"
    power = f"{each} * on (job, instance, card) group_left () ({per_card})"
    dead, memory = f"1 - {_CLUSTER_HEALTHY}", f"stc_npu_cluster_memory_used_bytes{_NODES}"
    sharing = "A card's power is split equally among its clusters."
    return [
        [
            by_pod("Dead clusters", units.Short, Origin.STATE, "Its clusters that failed.", dead),
            by_pod("Held clusters", units.Short, Origin.STATE, "Clusters it was given.", each),
            by_pod("Busy clusters", units.Short, Origin.MEASURED, "Its clusters at work.", _BUSY),
        ],
        [
            by_pod("Memory", units.BytesIEC, Origin.STATE, "DDR in use on its clusters.", memory),
            by_pod("Modelled power", units.Watt, Origin.MODELLED, sharing, power),
        ],
    ]
