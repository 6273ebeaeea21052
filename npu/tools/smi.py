"""`stc smi`: the visible cards, how busy and full their clusters are, and who holds them."""

import io
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from npu.errors import DeviceError
from npu.hardware.ids import ClusterId
from npu.hardware.node import Cluster, read_cluster
from npu.hardware.slots import Process
from npu.hardware.spec import format_size
from npu.hardware.usage import Usage, read_usage
from npu.hardware.visibility import visible_clusters

WIDTH = 80
_CLOCK_NOTE = "* Measured in host time. Util is an average over about the last second."


@dataclass(frozen=True)
class _Reading:
    cluster: Cluster
    usage: Usage


def smi() -> None:
    """Show the cards, their memory and utilisation, and the processes that hold them."""
    print(summary(os.environ))


def summary(environ: Mapping[str, str]) -> str:
    """The tables as plain text, with no final newline. Reading them holds no cluster."""
    state_dir, cluster_ids = visible_clusters(environ)
    now_ns = time.time_ns()
    readings, problems = {}, []
    for cluster_id in cluster_ids:
        try:
            cluster = read_cluster(state_dir, cluster_id)
            readings[cluster_id] = _Reading(cluster, read_usage(cluster, now_ns))
        except DeviceError as error:
            problems.append(_plain(f"{cluster_id}: {error}"))
    output = io.StringIO()
    console = Console(file=output, width=WIDTH, color_system=None, force_jupyter=False)
    console.print(_cards_table(cluster_ids, readings), _processes_table(readings))
    console.print(_plain(_CLOCK_NOTE), *problems, sep="\n")
    return output.getvalue().rstrip()


def _cards_table(cluster_ids: Sequence[ClusterId], readings: Mapping[ClusterId, _Reading]) -> Table:
    table = _table(["Device", "State"], ["DDR used", "DDR total", "Util*", "Busy*"])
    for card, group in groupby(cluster_ids, key=lambda cluster_id: cluster_id.card):
        members = list(group)
        working = [readings[member] for member in members if member in readings]
        product = working[0].cluster.spec.product if working else ""
        state = f"{len(working)}/{len(members)}"
        table.add_row(_plain(f"card {card}  {product}"), state, *_figures(working))
        for member in members:
            cells = ["WORK", *_figures([readings[member]])] if member in readings else ["DEAD"]
            table.add_row(f"  cluster {int(member)}", *cells)
        table.add_section()
    return table


def _figures(readings: Sequence[_Reading]) -> list[str]:
    if not readings:
        return []
    return [
        format_size(sum(reading.usage.reserved_bytes for reading in readings)),
        format_size(sum(reading.cluster.spec.ddr_bytes for reading in readings)),
        f"{sum(reading.usage.utilisation for reading in readings) / len(readings):.0%}",
        f"{sum(reading.usage.counters.busy_ns for reading in readings) / 1e9:.2f} s",
    ]


def _processes_table(readings: Mapping[ClusterId, _Reading]) -> Table:
    holdings: dict[Process, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for cluster_id, reading in readings.items():
        for holder in reading.usage.holders:
            holdings[holder.process][int(cluster_id)] += holder.reserved_bytes
    table = _table(["Process", "Host", "Clusters"], ["PID", "DDR used"])
    for process, bytes_by_cluster in sorted(holdings.items()):
        table.add_row(
            _plain(process.program or "unknown"),
            _plain(process.host),
            " ".join(map(str, bytes_by_cluster)),
            str(process.pid or ""),
            format_size(sum(bytes_by_cluster.values())),
        )
    if not holdings:
        table.add_row("none")
    return table


def _table(text_headers: Sequence[str], figure_headers: Sequence[str]) -> Table:
    return Table(
        *(Column(header, overflow="fold") for header in text_headers),
        *(Column(header, overflow="fold", justify="right") for header in figure_headers),
        box=box.ASCII,
        width=WIDTH,
    )


def _plain(text: str) -> Text:
    """Text from another process: never markup, and never a command to the terminal."""
    return Text("".join(character if character.isprintable() else "?" for character in text))
