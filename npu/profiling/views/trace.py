"""A record in Chrome's Trace Event Format, which Perfetto opens.

A trace has one clock. The host is some hundred times slower, so beside it the card would not show.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec

from npu.emulator.timing.totals import NPC_ENGINES
from npu.errors import InputError, quoted
from npu.isa.costs import Engine
from npu.profiling.record import Record
from npu.profiling.views.figures import group_label
from npu.profiling.views.tables import ENGINE_NAMES, clock_label

_Event = dict[str, Any]

# The format has only processes and threads to make tracks of. Perfetto takes a thread's number to
# be unique among all processes, and 0 to be the idle task.
_CLUSTER, _FIRST_NPC = 1, 2
_TRACKS_PER_PROCESS = 100
_GROUPS = len(Engine)


def chrome_trace(record: Record, clock: str) -> Iterator[bytes]:
    if clock not in ("card", "host"):
        raise InputError(f"the clock must be card or host, not {quoted(clock)}")
    about = {"model": record.model, "clock": clock, "is_cut": record.is_cut}
    yield b'{"displayTimeUnit":"ns","otherData":%s,"traceEvents":[' % msgspec.json.encode(about)
    for number, event in enumerate(_card(record) if clock == "card" else _host(record)):
        yield (b",\n" if number else b"\n") + msgspec.json.encode(event)
    yield b"\n]}\n"


def _card(record: Record) -> Iterator[_Event]:
    def ns(cycles: int) -> int:
        return round(cycles * 1000 / record.card.frequency_mhz)

    tracks = {engine: number for number, engine in enumerate(Engine)}
    own = {tracks[engine]: ENGINE_NAMES[engine] for engine in NPC_ENGINES}
    shared = {n: ENGINE_NAMES[engine] for engine, n in tracks.items() if n not in own}
    yield from _process(_CLUSTER, f"Cluster ({clock_label(record)})", shared | {_GROUPS: "Groups"})
    for npc in range(record.card.npcs):
        yield from _process(_FIRST_NPC + npc, f"NPC {npc} ({clock_label(record)})", own)
    for number, stretch in groupby(record.phases, key=lambda phase: phase.group):
        phases, name = list(stretch), f"group {group_label(record, record.groups[number])}"
        yield _slice(_CLUSTER, _GROUPS, ns(phases[0].start), ns(phases[-1].end), name, {})
    for phase in record.phases:
        held = {"DDR": phase.ddr_bytes, "LLB": phase.llb_bytes, "L1": phase.l1_bytes}
        for name, size_bytes in held.items():
            counter = {"ph": "C", "pid": _CLUSTER, "name": name, "args": {"bytes": size_bytes}}
            yield counter | {"ts": ns(phase.start) / 1000}
    for span in record.spans:
        process = _CLUSTER if span.npc is None else _FIRST_NPC + span.npc
        facts = {"instruction": record.texts[span.text], "cycles": span.end - span.start}
        name = record.nodes[span.node].name
        yield _slice(process, tracks[span.engine], ns(span.start), ns(span.end), name, facts)


def _host(record: Record) -> Iterator[_Event]:
    threads = {span.thread: f"Thread {span.thread}" for span in record.host_spans}
    yield from _process(1, "Host (measured)", threads)
    for span in record.host_spans:
        facts = {"group": group_label(record, record.groups[span.group])}
        name = record.nodes[span.node].name
        yield _slice(1, span.thread, span.start_ns, span.end_ns, name, facts)


def _process(process: int, name: str, tracks: dict[int, str]) -> Iterator[_Event]:
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": name}}
    for track, title in tracks.items():
        yield {"ph": "M", **_ids(process, track), "name": "thread_name", "args": {"name": title}}


def _slice(
    process: int, track: int, start_ns: int, end_ns: int, name: str, facts: dict[str, Any]
) -> _Event:
    times_us = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
    return {"ph": "X", **_ids(process, track), **times_us, "name": name, "args": facts}


def _ids(process: int, track: int) -> dict[str, int]:
    return {"pid": process, "tid": process * _TRACKS_PER_PROCESS + track}
