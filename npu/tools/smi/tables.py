"""The 80-column summary: cards as the vendor lays them out, then clusters and processes."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from npu.hardware.spec import format_size
from npu.hardware.state.slots import Process
from npu.hardware.telemetry import CardReading, ClusterReading, printable
from npu.tools.smi import cells

_WIDTH = 80
_LEGEND = "* Measured in host time.  ~ Modelled from it and the engines' cycles."


def tables(cards: Sequence[CardReading]) -> str:
    clusters = [cluster for card in cards for cluster in card.clusters]
    output = io.StringIO()
    console = Console(
        file=output, width=_WIDTH, color_system=None, force_jupyter=False, markup=False, emoji=False
    )
    console.print(_cards(cards), _clusters(clusters), _processes(clusters))
    console.print(_LEGEND, *_problems(clusters), sep="\n")
    return output.getvalue().rstrip()


def _cards(cards: Sequence[CardReading]) -> Table:
    table = _table(
        ["NPU\nSta", "Name\nTemp~"],
        ["Frequency\nPower~", "Bus-Id\nClusters", "NPU-Util*\nMemory used / total"],
    )
    for card in cards:
        working = sum(cluster.healthy for cluster in card.clusters)
        table.add_row(
            f"{card.index}\n{cells.card_status(card)}",
            f"{card.product or cells.UNKNOWN}\n{cells.temperature(card)}",
            f"{cells.frequency(card)}\n{cells.power(card)}",
            f"{card.bus_id}\n{working} of {len(card.clusters)} work",
            f"{cells.utilisation(card)}\n{cells.memory(card)}",
            end_section=True,
        )
    return table


def _clusters(clusters: Sequence[ClusterReading]) -> Table:
    table = _table(["Cluster", "NPU", "Status"], ["Util*", "Busy*", "Memory used / total"])
    for cluster in clusters:
        table.add_row(
            f"cluster {int(cluster.id)}",
            str(cluster.id.card),
            cells.cluster_status(cluster),
            cells.utilisation(cluster),
            cells.busy_time(cluster),
            cells.memory(cluster),
        )
    return table


def _processes(clusters: Sequence[ClusterReading]) -> Table:
    holdings: dict[Process, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for cluster in clusters:
        for holder in cluster.usage.holders if cluster.usage else ():
            holdings[holder.process][int(cluster.id)] += holder.reserved_bytes
    table = _table(["Process", "Host", "Clusters"], ["PID", "Memory used"])
    for process, bytes_by_cluster in sorted(holdings.items()):
        table.add_row(
            printable(process.program or "unknown"),
            printable(process.host),
            " ".join(map(str, bytes_by_cluster)),
            str(process.pid or ""),
            format_size(sum(bytes_by_cluster.values())),
        )
    if not holdings:
        table.add_row("none")
    return table


def _problems(clusters: Sequence[ClusterReading]) -> Iterator[str]:
    """Each problem once, since a card's fault is the same on all its clusters."""
    numbers: dict[str, list[str]] = defaultdict(list)
    for cluster in clusters:
        if cluster.health.problem:
            numbers[cluster.health.problem].append(str(int(cluster.id)))
    for problem, dead in numbers.items():
        noun = "cluster" if len(dead) == 1 else "clusters"
        # A line for each clause, or wrapping would split the command that the last one advises.
        yield f"{noun} {', '.join(dead)}: {printable(problem)}".replace("; ", ";\n  ")


def _table(text_headers: Sequence[str], figure_headers: Sequence[str]) -> Table:
    return Table(
        *(Column(header, overflow="fold") for header in text_headers),
        *(Column(header, overflow="fold", justify="right") for header in figure_headers),
        box=box.ASCII,
        width=_WIDTH,
    )
