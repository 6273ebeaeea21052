"""One program on the card's clock: its timeline, summed by group and by node."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npu.emulator.timing.timeline import Event, Timeline
from npu.emulator.timing.totals import NPC_ENGINES, busy_cycles, link_bytes
from npu.hardware.spec import CardSpec
from npu.isa.costs import Engine
from npu.isa.dtypes import Array
from npu.isa.instructions import Matmul
from npu.isa.origins import node_of
from npu.isa.program import Program
from npu.isa.schedule import Group
from npu.profiling.record import Usage


@dataclass(frozen=True)
class ModelledUsage:
    """A group is charged for all work during its phases, including prefetches of later weights.

    A node is charged for its own instructions, whenever they run. Nodes overlap, so a phase's
    cycles are divided among them in proportion to their busy time in it.
    """

    groups: list[tuple[Group, Usage]]
    nodes: dict[str, Usage]


def sum_up(program: Program, timeline: Timeline) -> ModelledUsage:
    events, spec = timeline.events, program.spec
    overlaps = overlapped_cycles(events, spec).tolist()
    group_of = [phase.group for phase in program.phases]
    by_group: defaultdict[int, list[int]] = defaultdict(list)
    by_node: defaultdict[str, list[int]] = defaultdict(list)
    for number, event in enumerate(events):
        by_group[group_of[event.phase]].append(number)
        by_node[node_of(event.instruction.origin)].append(number)

    def usage(numbers: Sequence[int], cycles: float) -> Usage:
        own = [events[number] for number in numbers]
        overlapped = dict.fromkeys(Engine, 0.0)
        for number, event in zip(numbers, own, strict=True):
            overlapped[event.engine] += overlaps[number]
        macs = sum(x.instruction.macs for x in own if isinstance(x.instruction, Matmul))
        return Usage(cycles, busy_cycles(own, spec), overlapped, link_bytes(own), macs)

    lengths = np.diff(timeline.phase_ends, prepend=0.0)
    schedule = list(program.groups)
    schedule += [Group(())] * (max(group_of, default=0) + 1 - len(schedule))
    elapsed = np.bincount(np.array(group_of, np.int64), lengths, len(schedule)).tolist()
    shares = _shares(events, lengths, spec)
    return ModelledUsage(
        [(group, usage(by_group[n], elapsed[n])) for n, group in enumerate(schedule)],
        {name: usage(numbers, float(shares[numbers].sum())) for name, numbers in by_node.items()},
    )


def overlapped_cycles(events: Sequence[Event], spec: CardSpec) -> Array:
    """For each event, its cycles in which another engine works too, as a mean over the NPCs.

    An NPC sees five engines: its own three, and the cluster's two sysDMAs.
    """
    numbers = {engine: number for number, engine in enumerate(Engine)}
    rows = [(-1 if x.npc is None else x.npc, numbers[x.engine], x.start, x.end) for x in events]
    npcs, engines, starts, ends = np.array(rows, np.float64).reshape(-1, 4).T
    overlapped = np.zeros(len(events))
    for npc in range(spec.npcs_per_cluster):
        seen = (npcs == npc) | (npcs < 0)
        for engine in numbers.values():
            own, others = seen & (engines == engine), seen & (engines != engine)
            if others.any():
                times, covered = _coverage(starts[others], ends[others])
                before, after = (np.interp(each[own], times, covered) for each in (starts, ends))
                overlapped[own] += np.maximum(after - before, 0)
    return overlapped / spec.npcs_per_cluster


def _coverage(starts: Array, ends: Array) -> tuple[Array, Array]:
    """Points in time, and how much of the time before each lies in any of these intervals."""
    times = np.concatenate([starts, ends])
    order = np.argsort(times, kind="stable")
    under_way = np.cumsum(np.where(order < len(starts), 1, -1))
    steps = np.diff(times[order]) * (under_way[:-1] > 0)
    return times[order], np.concatenate([[0], np.cumsum(steps)])


def _shares(events: Sequence[Event], phase_cycles: Array, spec: CardSpec) -> Array:
    """The part of its phase's cycles that each event is charged."""
    phases = np.array([event.phase for event in events], np.int64)
    weights = dict.fromkeys(NPC_ENGINES, 1 / spec.npcs_per_cluster)
    busy = np.array([(x.end - x.start) * weights.get(x.engine, 1) for x in events])
    in_phase = np.bincount(phases, busy)[phases]
    shares: Array = phase_cycles[phases] * busy / np.where(in_phase > 0, in_phase, 1)
    return shares
