"""A record as plain data, for JSON and Python. Values are under "modelled" or "measured"."""

from typing import Any, NamedTuple

from npu.emulator.timing.totals import NPC_ENGINES
from npu.errors import InputError, quoted
from npu.isa.costs import Engine
from npu.profiling.record import GroupUsage, Record, Usage

# For work that no node is charged with, such as converting an input or an output.
_NO_OPERATOR = "(none)"


class OperatorUsage(NamedTuple):
    name: str
    nodes: list[int]
    usage: Usage


def summary(record: Record) -> dict[str, Any]:
    whole = _figures(record, record.usage)
    whole["measured"] |= {"seconds": record.host_ns / 1e9, "threads": record.host_threads}
    return {
        "model": record.model,
        "precision": record.precision,
        "level": record.level,
        "card": record.card.product,
        "inputs": [{"name": x.name, "shape": x.shape, "made_up": x.made_up} for x in record.inputs],
        **whole,
        "program_count": record.program_count,
        "programs": [
            {"segment": x.segment, "sizes": x.sizes, "runs": x.runs, **_figures(record, x.usage)}
            for x in record.programs
        ],
    }


def detail(record: Record, by: str) -> list[dict[str, Any]]:
    if by == "node":
        return [{"node": each.name, **_figures(record, each.usage)} for each in record.nodes]
    if by == "operator":
        return [
            {
                "operator": each.name,
                "nodes": [record.nodes[number].name for number in each.nodes],
                **_figures(record, each.usage),
            }
            for each in by_operator(record)
        ]
    if by != "group":
        raise InputError(f"detail is by group, node or operator, not by {quoted(by)}")
    return [
        {
            "program": each.program,
            "group": each.number,
            "nodes": group_nodes(each),
            **_figures(record, each.usage),
        }
        for each in record.groups
    ]


def knows_operators(record: Record) -> bool:
    return any(each.operator for each in record.nodes)


def by_operator(record: Record) -> list[OperatorUsage]:
    """The sum over the nodes of each ONNX operator, costliest first."""
    inputs = {each.name for each in record.inputs}
    if not knows_operators(record) and any(x.name and x.name not in inputs for x in record.nodes):
        raise InputError(
            "this profile does not name its nodes' operators, because it or its .stcm file is "
            "from an earlier release; record it again from the ONNX file"
        )
    found: dict[str, OperatorUsage] = {}
    for number, node in enumerate(record.nodes):
        name = node.operator or _NO_OPERATOR
        total = found.setdefault(name, OperatorUsage(name, [], Usage()))
        total.nodes.append(number)
        total.usage.add(node.usage)
    return sorted(found.values(), key=lambda each: -each.usage.cycles)


def engine_owners(record: Record) -> list[tuple[int | None, Engine]]:
    """Each engine with its NPC, in the order of a timeline. The sysDMAs belong to no NPC."""
    shared = [(None, engine) for engine in Engine if engine not in NPC_ENGINES]
    return [*shared, *((npc, x) for npc in range(record.card.npcs) for x in NPC_ENGINES)]


def group_nodes(group: GroupUsage) -> list[str]:
    """The nodes whose results the group stores."""
    return list(dict.fromkeys(tensor.origin for tensor in group.schedule.tensors))


def group_label(record: Record, group: GroupUsage) -> str:
    """The group's number, prefixed by its program's if there are several."""
    return f"{group.program}.{group.number}" if record.program_count > 1 else str(group.number)


def _figures(record: Record, usage: Usage) -> dict[str, Any]:
    def rounded(cycles: dict[Engine, float]) -> dict[str, float]:
        return {engine.value: round(cycles.get(engine, 0), 1) for engine in Engine}

    return {
        "modelled": {
            "cycles": round(usage.cycles, 1),
            "seconds": usage.cycles / record.card.frequency_mhz / 1e6,
            "extrapolated": record.extrapolated,
            "busy_cycles": rounded(usage.busy_cycles),
            "overlapped_cycles": rounded(usage.overlapped_cycles),
            "link_bytes": dict(usage.link_bytes),
            "macs": usage.macs,
        },
        "measured": {"kernel_seconds": usage.host_kernel_ns / 1e9},
    }
