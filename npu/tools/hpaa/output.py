"""Formats a report as text or JSON."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from npu.errors import quoted
from npu.tools.hpaa.report import (
    FP16_MAX,
    HEADROOM,
    Clipping,
    ErrorMetrics,
    NodeReport,
    Report,
    TensorErrors,
)

_SHOWN = 5
_HEADINGS = ("NaN", "Inf", "cosine", "largest", "mean", "relative", "own", "inherited")
_CAUSES = {
    "nan": "it gives NaN even in FP32",
    "clipping": "{clipped} of the values that it quantises are clipped",
    "rounding": "it loses digits in {precision} even from exact inputs",
    "amplification": "it magnifies the small errors of its inputs",
}


def as_text(report: Report, every_node: bool) -> Iterator[str]:
    """Without `every_node`: the nodes around the first error, or else the largest errors."""
    nodes = [each for each in report.nodes if any(each.tensors.values())]
    if every_node:
        yield from _table(report, "Every node that is computed", nodes)
    elif report.starts and not report.is_sound and report.precision == "fp16":
        first = next((n for n, node in enumerate(nodes) if node.cause), 0)
        yield from _table(report, "Around the first trouble", nodes[max(first - 2, 0) : first + 3])
    else:
        largest = sorted(nodes, key=lambda node: node.own_error)[::-1][:_SHOWN]
        yield from _table(report, "The largest own errors", largest)
    yield ""
    for number, node in enumerate(report.starts[:_SHOWN]):
        size = f"it stores {node.peak or 0:,.0f}, and FP16 ends at {FP16_MAX:,.0f}"
        opening = "and again at " if number else "Trouble starts at "
        facts = {"precision": report.precision.upper(), "clipped": _percent(node.clipping)}
        reason = _CAUSES[node.cause].format(**facts) if node.cause in _CAUSES else size
        yield f"{opening}{quoted(node.name)} ({node.operator}): {reason}"
    if len(report.starts) > _SHOWN:
        yield f"and at {len(report.starts) - _SHOWN} more"
    yield from verdict(report)


def verdict(report: Report) -> Iterator[str]:
    for name, error in report.outputs.items():
        figures = f"relative error {error.relative:.2g}, cosine {error.cosine:.6f}"
        lost = "lost" if report.is_nan_in_fp32 else f"lost in {report.precision.upper()}"
        yield f"Output {quoted(name)}: {figures if error.relative < math.inf else lost}"
    if report.precision == "int8":
        yield from _int8_facts(report)
    elif report.fp16_share is not None:
        sums = ", and so are their sums" if report.fp16_sums else ""
        yield f"{report.fp16_share:.1%} of the multiply-adds are in FP16{sums}"
    if report.is_nan_in_fp32:
        yield "An output is NaN in FP32 too, so there is nothing to compare with; check the inputs"
    elif report.overflow is not None:
        yield f"Node {quoted(report.overflow)} overflows, so a run is repeated in FP32; try --fix"
    elif not report.is_sound:
        advice = "quantise it again without the nodes whose own errors are largest"
        advice = advice if report.is_quantised_already else "try --fix"
        yield f"The error is over {report.tolerance:g}; {advice}"
    else:
        yield f"Nothing overflows, and the error is within {report.tolerance:g}"
        if report.lacking_headroom:
            name = quoted(report.lacking_headroom[0])
            yield f"Node {name} is within a factor of {HEADROOM} of overflowing; try --fix"


def _int8_facts(report: Report) -> Iterator[str]:
    if report.int8_share is not None:
        yield f"{report.int8_share:.1%} of the multiply-adds are in INT8"
    total, most = report.clipping, max(report.nodes, key=lambda x: x.clipping.share, default=None)
    line = f"{total.clipped:,} of {total.quantised:,} activations are clipped"
    if most and total.clipped:
        line += f" ({_percent(total)}), and {_percent(most.clipping)} at {quoted(most.name)}"
    yield line
    if report.is_quantised_already and not report.has_reference:
        yield "The error of its weights is left out; to include it, give --reference FLOAT.onnx"


def _percent(clipping: Clipping) -> str:
    return f"{100 * clipping.share:.3g}%"


def _table(report: Report, title: str, nodes: Sequence[NodeReport]) -> Iterator[str]:
    is_int8 = report.precision == "int8"
    headings = (*_HEADINGS, "clipped") if is_int8 else _HEADINGS
    yield f"{title}, against FP32:"
    yield "".join(f"{each:>10}" for each in headings) + "  node"
    for node in nodes:
        clipped = f"{node.clipping.clipped:10}" if is_int8 else ""
        for name, figures in node.tensors.items():
            if figures:
                error = figures.error
                errors = (error.largest, error.mean, error.relative)
                errors_text = (
                    f"{x:10.2g}" for x in (*errors, figures.own_error, figures.inherited_error)
                )
                tensor = f" {quoted(name)}" if len(node.tensors) > 1 else ""
                label = f"{quoted(node.name)} ({node.operator}){tensor}"
                yield (
                    f"{figures.nans:10}{figures.infinities:10}{error.cosine:10.6f}"
                    f"{''.join(errors_text)}{clipped}  {label}"
                )


def as_json(report: Report) -> dict[str, Any]:
    return {
        **summary(report),
        "starts": [each.name for each in report.starts],
        "nodes": [
            {
                "name": node.name,
                "operator": node.operator,
                "cause": node.cause,
                "fp16_peak": node.peak,
                **node.clipping._asdict(),
                "tensors": {name: x and _figures(x) for name, x in node.tensors.items()},
            }
            for node in report.nodes
        ],
    }


def summary(report: Report) -> dict[str, Any]:
    return {
        "precision": report.precision,
        "accumulate": "fp16" if report.fp16_sums else "fp32",
        "tolerance": report.tolerance,
        "sound": report.is_sound,
        "overflow": report.overflow,
        "fp16_share": report.fp16_share,
        "int8_share": report.int8_share,
        **report.clipping._asdict(),
        "outputs": {name: _errors(error) for name, error in report.outputs.items()},
    }


def _figures(figures: TensorErrors) -> dict[str, Any]:
    shares = {"own_error": figures.own_error, "inherited_error": figures.inherited_error}
    counts = {"nans": figures.nans, "infinities": figures.infinities}
    return {**counts, **_errors(figures.error), **_finite(shares)}


def _errors(error: ErrorMetrics) -> dict[str, float | None]:
    sizes = {"max_error": error.largest, "mean_error": error.mean, "relative_error": error.relative}
    return _finite({"cosine": error.cosine, **sizes})


def _finite(numbers: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has neither infinities nor NaN."""
    return {name: x if math.isfinite(x) else None for name, x in numbers.items()}
