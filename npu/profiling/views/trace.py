"""A record in Chrome's Trace Event Format, which Perfetto opens.

A trace has one clock. The host is some hundred times slower, so beside it the card would not show.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec

from npu.errors import InputError, quoted
from npu.profiling.record import Record
from npu.profiling.views.figures import engine_owners, group_label
from npu.profiling.views.tables import ENGINE_NAMES, clock_label

_Event = dict[str, Any]

# The format has only processes and threads to make tracks of. Perfetto orders processes by how busy
# they are, which would shuffle the NPCs, and threads by number. It takes thread 0 to be idle.
_PROCESS, _FIRST_THREAD = 1, 1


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

    owners = engine_owners(record)
    titles = [("" if n is None else f"NPC {n} ") + ENGINE_NAMES[engine] for n, engine in owners]
    tracks = {owner: number for number, owner in enumerate(owners, 1)}
    yield from _track_names(f"NPC cluster ({clock_label(record)})", ["Groups", *titles])
    for number, stretch in groupby(record.phases, key=lambda phase: phase.group):
        phases, name = list(stretch), f"group {group_label(record, record.groups[number])}"
        yield _slice(0, ns(phases[0].start), ns(phases[-1].end), name, "", {})
    for phase in record.phases:
        held = {"DDR": phase.ddr_bytes, "LLB": phase.llb_bytes, "L1": phase.l1_bytes}
        for name, size_bytes in held.items():
            counter = {"ph": "C", "pid": _PROCESS, "name": name, "args": {"bytes": size_bytes}}
            yield counter | {"ts": ns(phase.start) / 1000}
    for span in record.spans:
        facts = {"instruction": record.texts[span.text], "cycles": span.end - span.start}
        track, node = tracks[span.npc, span.engine], record.nodes[span.node]
        yield _slice(track, ns(span.start), ns(span.end), node.name, node.operator, facts)


def _host(record: Record) -> Iterator[_Event]:
    threads = sorted({span.thread for span in record.host_spans})
    tracks = {thread: number for number, thread in enumerate(threads)}
    yield from _track_names("Host (measured)", ["Thread"] * len(threads))  # Perfetto adds numbers.
    for span in record.host_spans:
        facts = {"group": group_label(record, record.groups[span.group])}
        track, node = tracks[span.thread], record.nodes[span.node]
        yield _slice(track, span.start_ns, span.end_ns, node.name, node.operator, facts)


def _track_names(process: str, titles: Sequence[str]) -> Iterator[_Event]:
    yield {"ph": "M", "pid": _PROCESS, "name": "process_name", "args": {"name": process}}
    for track, title in enumerate(titles):
        yield {"ph": "M", **_ids(track), "name": "thread_name", "args": {"name": title}}


def _slice(
    track: int, start_ns: int, end_ns: int, name: str, category: str, facts: dict[str, Any]
) -> _Event:
    times_us = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
    labels = {"name": name or "(no node)", "cat": category}
    return {"ph": "X", **_ids(track), **times_us, **labels, "args": facts}


def _ids(track: int) -> dict[str, int]:
    return {"pid": _PROCESS, "tid": _FIRST_THREAD + track}
