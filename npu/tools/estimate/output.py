"""Estimates as text for people."""

from collections.abc import Iterator, Sequence

from npu.hardware.spec import CardSpec, format_size
from npu.hardware.telemetry import printable
from npu.profiling.views.tables import ENGINE_NAMES
from npu.tools.estimate.figures import Estimate

_ENGINES = {engine.value: name for engine, name in ENGINE_NAMES.items()}


def one_estimate(estimate: Estimate, spec: CardSpec) -> Iterator[str]:
    memory, moved = estimate.memory_bytes, estimate.link_bytes
    activations = moved["activations_from_ddr"] + moved["activations_to_ddr"]
    capacities = {scope: getattr(spec, f"{scope}_bytes") for scope in memory}
    count = len(estimate.clusters)
    where = "one cluster" if count == 1 else f"{count} clusters"
    sections = {
        "inputs": [
            f"{printable(name)} {'x'.join(map(str, shape))}"
            for name, shape in estimate.shapes.items()
        ],
        "latency": [f"{estimate.latency_ms:.4g} ms on {where} ({estimate.cycles:,} cycles)"],
        f"by {estimate.split}": list(_clusters(estimate)) if estimate.split else [],
        "throughput": [
            f"{_throughput(estimate)} items a second on {estimate.cards * spec.clusters} clusters, "
            f"at {estimate.items:,} a run"
        ],
        "bound by": [_bound_by(estimate)],
        "busy": [
            f"{_ENGINES[engine]:11}{cycles:>13,} cycles {cycles / max(estimate.cycles, 1):5.0%}"
            for engine, cycles in estimate.busy_cycles.items()
        ],
        "memory": [
            f"{scope.upper():4}{format_size(size)} of {format_size(capacities[scope])}"
            for scope, size in memory.items()
        ],
        "DDR traffic": [
            f"{format_size(moved['weights_from_ddr'])} of weights, "
            f"{format_size(activations)} of activations"
        ],
    }
    yield from _heading([estimate])
    for label, lines in sections.items():
        for number, line in enumerate(lines):
            yield f"{'' if number else label:13}{line}"


def _clusters(estimate: Estimate) -> Iterator[str]:
    for number, each in enumerate(estimate.clusters):
        line = f"cluster {number:<3}{each.cycles:>13,} cycles, {format_size(each.ddr_bytes)} of DDR"
        copies = f"; is sent {format_size(each.peer_bytes)} in {each.peer_cycles:,} cycles"
        yield line + copies if each.peer_cycles else line


def sweep(estimates: Sequence[Estimate]) -> Iterator[str]:
    rows = [["batch", "latency ms", "items/s", "bound by", "DDR", "LLB", "L1", "IM"]]
    for each in estimates:
        speed = f"{each.latency_ms:.4g}", _throughput(each), _bound_by(each)
        rows.append([str(each.items), *speed, *map(format_size, each.memory_bytes.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from _heading(estimates)
    for row in rows:
        yield "  ".join(map(str.rjust, row, widths))


def _heading(estimates: Sequence[Estimate]) -> Iterator[str]:
    first = estimates[0]
    yield f"Modelled, not measured: {printable(first.card)}, {first.precision}, -O{first.level}"
    if first.split:
        yield f"Split by {first.split} across clusters."
    if any(each.extrapolated for each in estimates):
        yield "Extrapolated: the vendor gives no rates for FP32 arithmetic."
    if first.narrow_weights:
        kinds = ", ".join(first.narrow_weights)
        yield f"Hypothetical: the real card cannot multiply floats by narrow weights ({kinds})."


def _throughput(estimate: Estimate) -> str:
    rate = estimate.throughput_per_s
    return "N/A" if rate is None else f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _bound_by(estimate: Estimate) -> str:
    return _ENGINES[estimate.bound_by] if estimate.bound_by else "nothing"
