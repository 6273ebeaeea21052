"""Formats a report as text or JSON."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from npu.errors import quoted
from npu.tools.hpaa.report import FP16_MAX, HEADROOM, ErrorMetrics, NodeReport, Report, TensorErrors

_SHOWN = 5
_HEADINGS = ("NaN", "Inf", "cosine", "largest", "mean", "relative", "own", "inherited")
_CAUSES = {
    "nan": "it gives NaN even in FP32",
    "rounding": "it loses digits in FP16 even from exact inputs",
    "amplification": "it magnifies the small errors of its inputs",
}


def as_text(report: Report, every_node: bool) -> Iterator[str]:
    """Without `every_node`: the nodes around the first error, or else the largest errors."""
    nodes = [each for each in report.nodes if any(each.tensors.values())]
    if every_node:
        yield from _table("Every node that is computed", nodes)
    elif report.starts and not report.is_sound:
        first = next((n for n, node in enumerate(nodes) if node.cause), 0)
        yield from _table("Around the first trouble", nodes[max(first - 2, 0) : first + 3])
    else:
        yield from _table("The largest own errors", sorted(nodes, key=_own_error)[::-1][:_SHOWN])
    yield ""
    for number, node in enumerate(report.starts[:_SHOWN]):
        size = f"it stores {node.peak or 0:,.0f}, and FP16 ends at {FP16_MAX:,.0f}"
        opening = "and again at " if number else "Trouble starts at "
        reason = _CAUSES.get(node.cause or "", size)
        yield f"{opening}{quoted(node.name)} ({node.operator}): {reason}"
    if len(report.starts) > _SHOWN:
        yield f"and at {len(report.starts) - _SHOWN} more"
    yield from verdict(report)


def verdict(report: Report) -> Iterator[str]:
    for name, error in report.outputs.items():
        figures = f"relative error {error.relative:.2g}, cosine {error.cosine:.6f}"
        lost = "lost" if report.is_nan_in_fp32 else "lost in FP16"
        yield f"Output {quoted(name)}: {figures if error.relative < math.inf else lost}"
    if report.fp16_share is not None:
        yield f"{report.fp16_share:.1%} of the multiply-adds are in FP16"
    if report.is_nan_in_fp32:
        yield "An output is NaN in FP32 too, so there is nothing to compare with; check the inputs"
    elif report.overflow is not None:
        yield f"Node {quoted(report.overflow)} overflows, so a run is repeated in FP32; try --fix"
    elif not report.is_sound:
        yield f"The error is over {report.tolerance:g}; try --fix"
    else:
        yield f"Nothing overflows, and the error is within {report.tolerance:g}"
        if report.lacking_headroom:
            name = quoted(report.lacking_headroom[0])
            yield f"Node {name} is within a factor of {HEADROOM} of overflowing; try --fix"


def _own_error(node: NodeReport) -> float:
    return max(each.own_error for each in node.tensors.values() if each)


def _table(title: str, nodes: Sequence[NodeReport]) -> Iterator[str]:
    yield f"{title}, against FP32:"
    yield "".join(f"{each:>10}" for each in _HEADINGS) + "  node"
    for node in nodes:
        for name, figures in node.tensors.items():
            if figures:
                error = figures.error
                errors = (error.largest, error.mean, error.relative)
                errors_text = (
                    f"{x:10.2g}" for x in (*errors, figures.own_error, figures.inherited_error)
                )
                tensor = f" {quoted(name)}" if len(node.tensors) > 1 else ""
                yield (
                    f"{figures.nans:10}{figures.infinities:10}{error.cosine:10.6f}"
                    f"{''.join(errors_text)}  {quoted(node.name)} ({node.operator}){tensor}"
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
                "tensors": {name: x and _figures(x) for name, x in node.tensors.items()},
            }
            for node in report.nodes
        ],
    }


def summary(report: Report) -> dict[str, Any]:
    return {
        "sound": report.is_sound,
        "overflow": report.overflow,
        "fp16_share": report.fp16_share,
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
