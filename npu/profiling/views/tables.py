"""A record's figures as text. Every heading says which clock it is on."""

from collections.abc import Iterator, Sequence

from npu.emulator.timing.totals import LINKS
from npu.errors import plain, quoted
from npu.hardware.spec import format_size
from npu.isa.costs import Engine
from npu.profiling.record import Record, Usage
from npu.profiling.views.figures import by_operator, group_label, group_nodes

ENGINE_NAMES = {
    Engine.MME: "MME",
    Engine.VME: "VME",
    Engine.MTE: "MTE",
    Engine.DMA_IN: "sysDMA in",
    Engine.DMA_OUT: "sysDMA out",
}
_LINK_HEADINGS = dict(
    zip(LINKS, ("weights", "DDR in", "DDR out", "LLB out", "LLB in"), strict=True)
)
_COSTLIEST = 5

_Row = tuple[str, Usage]


def clock_label(record: Record) -> str:
    return "modelled, extrapolated for FP32" if record.extrapolated else "modelled"


def link_name(link: str) -> str:
    return link.replace("_", " ").replace("ddr", "DDR").replace("llb", "LLB")


def summary_lines(record: Record) -> Iterator[str]:
    usage, card = record.usage, record.card
    yield f"model   {quoted(record.model)}, {plain(record.precision)}, -O{record.level}"
    for each in record.inputs:
        shape = ",".join(map(str, each.shape))
        yield f"input   {quoted(each.name)} [{shape}]{', made up' if each.made_up else ''}"

    cluster = f"one {plain(card.product)} cluster at {card.frequency_mhz:g} MHz"
    yield f"\nOn the card ({clock_label(record)}), {cluster}:"
    yield f"  {_ms(usage.cycles / card.frequency_mhz * 1e3)} ms, {usage.cycles:,.0f} cycles\n"
    engines = [["engine", "busy cycles", "of the run", "overlapped"]]
    for engine, name in ENGINE_NAMES.items():
        busy, overlapped = usage.busy_cycles.get(engine, 0), usage.overlapped_cycles.get(engine, 0)
        engines.append([name, f"{busy:,.0f}", _share(busy, usage.cycles), _share(overlapped, busy)])
    yield from _aligned(engines, text_column=0)
    yield ""
    links = [[link_name(link), format_size(usage.link_bytes.get(link, 0))] for link in LINKS]
    yield from _aligned([["link", "bytes"], *links], text_column=0)

    threads = f"{record.host_threads} thread{'' if record.host_threads == 1 else 's'}"
    yield "\nOn the host (measured):"
    yield f"  {_ms(record.host_ns)} ms, with {_ms(usage.host_kernel_ns)} ms in kernels on {threads}"

    if record.program_count > 1 or any(each.runs > 1 for each in record.programs):
        programs = [
            (f"{number}, run {each.runs:,} time{'s' * (each.runs > 1)}", each.usage)
            for number, each in enumerate(record.programs)
        ]
        yield from _costliest(record, "program", programs, record.program_count)
    for by in ("group", "node"):
        rows = _rows(record, by)
        yield from _costliest(record, by, rows, len(rows))


def detail_lines(record: Record, by: str, top: int | None) -> Iterator[str]:
    rows = _rows(record, by)
    yield f"By {by}. Cycles, overlap and bytes are the card's ({clock_label(record)});"
    yield "host ms is the time in kernels, summed over threads (measured)."
    if by == "group" and record.program_count > len(record.programs):
        yield f"Only the first {len(record.programs)} of {record.program_count} programs are here."
    yield ""
    engines, links = ENGINE_NAMES.values(), _LINK_HEADINGS.values()
    table = [["card cycles", *engines, "overlap", *links, "host ms", by]]
    for name, usage in rows if top is None else _by_cost(rows)[:top]:
        busy = [f"{usage.busy_cycles.get(engine, 0):,.0f}" for engine in Engine]
        overlap = _share(sum(usage.overlapped_cycles.values()), sum(usage.busy_cycles.values()))
        moved = [format_size(usage.link_bytes.get(link, 0)) for link in LINKS]
        host = _ms(usage.host_kernel_ns)
        table.append([f"{usage.cycles:,.0f}", *busy, overlap, *moved, host, name])
    yield from _aligned(table)


def _rows(record: Record, by: str) -> list[_Row]:
    if by == "node":
        return [(quoted(each.name), each.usage) for each in record.nodes]
    if by == "operator":
        return [
            (f"{quoted(name)}, {len(nodes):,} node{'s' * (len(nodes) > 1)}", usage)
            for name, nodes, usage in by_operator(record)
        ]
    rows = []
    for group in record.groups:
        nodes = group_nodes(group)
        ends = " to ".join(map(quoted, dict.fromkeys(nodes[:1] + nodes[-1:])))
        rows.append((f"{group_label(record, group)} {ends}", group.usage))
    return rows


def _by_cost(rows: Sequence[_Row]) -> list[_Row]:
    return sorted(rows, key=lambda row: -row[1].cycles)


def _costliest(record: Record, by: str, rows: Sequence[_Row], count: int) -> Iterator[str]:
    shown = _by_cost(rows)[:_COSTLIEST]
    clocks = f"on the card ({clock_label(record)}) and the host (measured)"
    yield f"\nThe costliest {len(shown)} of {count:,} {by}s, {clocks}:"
    table = [["card cycles", "share", "host ms", "share", by]]
    for name, usage in shown:
        card = f"{usage.cycles:,.0f}", _share(usage.cycles, record.usage.cycles)
        host = _ms(usage.host_kernel_ns), _share(usage.host_kernel_ns, record.usage.host_kernel_ns)
        table.append([*card, *host, name])
    yield from _aligned(table)


def _aligned(table: Sequence[Sequence[str]], text_column: int = -1) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        cells[text_column] = row[text_column].ljust(widths[text_column])
        yield "  ".join(["", *cells]).rstrip()


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def _ms(time_ns: float) -> str:
    return f"{time_ns / 1e6:,.3f}"
