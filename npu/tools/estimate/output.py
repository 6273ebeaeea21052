"""Estimates as text for people."""

from collections.abc import Iterator, Mapping, Sequence

from npu.hardware.spec import CardSpec, format_size
from npu.hardware.telemetry import printable
from npu.profiling.views.tables import ENGINE_NAMES
from npu.tools.estimate.figures import Estimate
from npu.tools.estimate.generation import GenerationEstimate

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
            f"{_rate(estimate.throughput_per_s)} items a second on "
            f"{estimate.cards * spec.clusters} clusters, at {estimate.items:,} a run"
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
    yield from _labelled(sections)


def one_generation(estimate: GenerationEstimate, spec: CardSpec) -> Iterator[str]:
    memory = {name: format_size(size) for name, size in estimate.memory_bytes.items()}
    sections = {
        "prompt": [f"{estimate.prompt_tokens:,} tokens"],
        "first token": [
            f"{estimate.time_to_first_token_ms:.4g} ms, at {_rate(estimate.prefill_tokens_per_s)} "
            f"tokens a second; bound by {_ENGINES[estimate.prefill_bound_by]}"
        ],
        "next tokens": [
            f"{estimate.inter_token_latency_ms:.4g} ms each; "
            f"bound by {_ENGINES[estimate.decode_bound_by]}"
        ],
        "throughput": [
            f"{_rate(estimate.tokens_per_s)} tokens a second on one cluster, "
            f"{_rate(estimate.card_tokens_per_s)} on {spec.clusters}"
        ],
        "memory": [
            f"DDR {memory['ddr']} of {format_size(spec.ddr_bytes)}, with {memory['weights']} of "
            f"weights and {memory['kv_cache']} of KV cache"
        ],
    }
    yield from _heading([estimate])
    yield from _labelled(sections)


def _labelled(sections: Mapping[str, Sequence[str]]) -> Iterator[str]:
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
        speed = f"{each.latency_ms:.4g}", _rate(each.throughput_per_s), _bound_by(each)
        rows.append([str(each.items), *speed, *map(format_size, each.memory_bytes.values())])
    yield from _heading(estimates)
    yield from _table(rows)


def generation_sweep(estimates: Sequence[GenerationEstimate]) -> Iterator[str]:
    rows = [["batch", "ms a token", "tokens/s", "on the card", "bound by", "KV cache", "DDR"]]
    for each in estimates:
        rates = map(_rate, (each.tokens_per_s, each.card_tokens_per_s))
        speed = f"{each.inter_token_latency_ms:.4g}", *rates, _ENGINES[each.decode_bound_by]
        sizes = (format_size(each.memory_bytes[name]) for name in ("kv_cache", "ddr"))
        rows.append([str(each.batch), *speed, *sizes])
    first = estimates[0]
    yield from _heading(estimates)
    yield (
        f"A prompt of {first.prompt_tokens:,} tokens, alone, gets its first token in "
        f"{first.time_to_first_token_ms:.4g} ms."
    )
    yield from _table(rows)


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.rjust, row, widths))


def _heading(estimates: Sequence[Estimate | GenerationEstimate]) -> Iterator[str]:
    first = estimates[0]
    yield f"Modelled, not measured: {printable(first.card)}, {first.precision}, -O{first.level}"
    if isinstance(first, Estimate) and first.split:
        yield f"Split by {first.split} across clusters."
    if any(each.extrapolated for each in estimates):
        yield "Extrapolated: the vendor gives no rates for FP32 arithmetic."
    if first.narrow_weights:
        kinds = ", ".join(first.narrow_weights)
        yield f"Hypothetical: the real card cannot multiply floats by narrow weights ({kinds})."


def _rate(rate: float | None) -> str:
    return "N/A" if rate is None else f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _bound_by(estimate: Estimate) -> str:
    return _ENGINES[estimate.bound_by] if estimate.bound_by else "nothing"
