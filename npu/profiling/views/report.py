"""A record as one HTML file. The page's own sources are in `page/`.

Names reach the page only as JSON, and its scripts only ever set them as text. Should that fail, the
content security policy lets only those scripts run, and nothing be fetched.
"""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

import msgspec

from npu.emulator.timing.totals import LINKS
from npu.isa.costs import Engine
from npu.profiling.record import Record, Usage
from npu.profiling.views.figures import by_operator, engine_owners, group_label, knows_operators
from npu.profiling.views.tables import ENGINE_NAMES, clock_label, link_name

# At about 15 bytes each. Beyond this, neighbours are drawn as one.
MAX_BARS = 160_000
_SCRIPTS = ("elements", "timeline", "controls", "roofline", "graph", "tables", "main")
_SEVERAL = -1


class _Bar(NamedTuple):
    """Instructions of one engine that are drawn as one."""

    start: int
    end: int
    node: int
    text: int


def page(record: Record) -> str:
    folder = files(__package__) / "page"
    style = (folder / "report.css").read_text("utf-8")
    script = "\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    # Without a "<", nothing in the data can end its element or open a comment.
    data = json.dumps(_data(record), separators=(",", ":")).replace("<", "\\u003c")
    template = Template((folder / "report.html").read_text("utf-8"))
    return template.substitute(policy=policy, style=style, script=script, data=data)


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _data(record: Record) -> dict[str, Any]:
    plain = ("model", "precision", "level", "inputs", "card", "int8", "texts", "phases", "is_cut")
    return {
        **{name: msgspec.to_builtins(getattr(record, name)) for name in plain},
        "clock": clock_label(record),
        "host_ns": record.host_ns,
        "host_threads": record.host_threads,
        "engines": ENGINE_NAMES,
        "links": {link: link_name(link) for link in LINKS},
        "usage": _usage(record.usage),
        "nodes": [{"name": x.name, "runs": x.runs, **_usage(x.usage)} for x in record.nodes],
        "operators": [
            {"name": each.name, "nodes": each.nodes, **_usage(each.usage)}
            for each in (by_operator(record) if knows_operators(record) else ())
        ],
        "groups": [
            {
                "name": f"group {group_label(record, each)}",
                "first": index - each.number,
                "runs": record.programs[each.program].runs,
                **msgspec.to_builtins(each.schedule),
                **_usage(each.usage),
            }
            for index, each in enumerate(record.groups)
        ],
        "lanes": _lanes(record),
    }


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "cycles": round(usage.cycles),
        "busy": {engine: round(usage.busy_cycles.get(engine, 0)) for engine in Engine},
        "overlapped": {engine: round(usage.overlapped_cycles.get(engine, 0)) for engine in Engine},
        "busiest": max(Engine, key=lambda engine: usage.busy_cycles.get(engine, 0)),
        "bytes": {link: usage.link_bytes.get(link, 0) for link in LINKS},
        "macs": usage.macs,
        "host_ns": usage.host_kernel_ns,
    }


def _lanes(record: Record) -> list[dict[str, Any]]:
    """Each engine's bars, as the gap before, the length, the node and the text of each."""
    lanes: dict[tuple[int | None, Engine], list[_Bar]] = {
        owner: [] for owner in engine_owners(record)
    }
    for span in sorted(record.spans, key=lambda span: span.start):
        bar = _Bar(span.start, span.end, span.node, span.text)
        lanes[span.npc, span.engine].append(bar)
    shortest = 64
    while sum(map(len, lanes.values())) > max(MAX_BARS, len(lanes)):
        lanes = {owner: _joined(bars, shortest) for owner, bars in lanes.items()}
        shortest += shortest // 2
    return [
        {"npc": npc, "engine": engine, "bars": _relative(bars)}
        for (npc, engine), bars in lanes.items()
    ]


def _joined(bars: Sequence[_Bar], within_cycles: int) -> list[_Bar]:
    """Merge adjacent bars that together span at most `within_cycles`."""
    joined: list[_Bar] = []
    for bar in bars:
        if joined and bar.end - joined[-1].start <= within_cycles:
            last = joined[-1]
            longer = max(last, bar, key=lambda each: each.end - each.start)
            joined[-1] = _Bar(last.start, bar.end, longer.node, _SEVERAL)
        else:
            joined.append(bar)
    return joined


def _relative(bars: Sequence[_Bar]) -> list[int]:
    numbers: list[int] = []
    now = 0
    for start, end, node, text in bars:
        numbers += (start - now, end - start, node, text)
        now = end
    return numbers
