"""Finds a small set of nodes to keep in FP32."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate

from npu.errors import ModelError
from npu.tools.hpaa.report import Report

_MAX_ROUNDS = 8


def find_fix(
    report: Report, kept: Sequence[str], analyse: Callable[[Sequence[str]], Report]
) -> tuple[list[str], Report]:
    """The nodes to keep, and the report with them in FP32. `report` is that with `kept` alone."""
    if report.is_nan_in_fp32:
        raise ModelError("an output is NaN in FP32 too, so no list of nodes can help")
    kept = list(kept)
    for _ in range(_MAX_ROUNDS):
        if not (more := _to_keep(report, kept)):
            break
        kept += more
        report = analyse(kept)
    if not report.is_sound:
        raise ModelError(
            f"found no small set of nodes that brings the error within {report.tolerance:g}; "
            "use --precision fp32, or give a larger --tolerance"
        )
    return kept, report


def _to_keep(report: Report, kept: Sequence[str]) -> list[str]:
    """Overflows come first, since they mask other errors. Errors that miss the outputs stay."""
    choices = [report.lacking_headroom, [report.overflow or ""]]
    if not report.is_sound and report.precision == "int8":
        choices.append(_noisiest(report))
    elif not report.is_sound:
        for cause in ("rounding", "amplification"):
            choices.append([x for n in report.starts if n.cause == cause for x in n.culprits])
    for names in choices:
        if new := [name for name in dict.fromkeys(names) if name and name not in kept]:
            return new
    return []


def _noisiest(report: Report) -> list[str]:
    """The fewest nodes that make half the quantisation noise, since independent errors add in
    their squares. In INT8 every product adds some, so no one place is where the error starts.
    """
    nodes = sorted(report.nodes, key=lambda node: -node.own_error)
    powers = list(accumulate(min(node.own_error, 1) ** 2 for node in nodes))
    count = bisect_left(powers, powers[-1] / 2) + 1 if powers else 0
    return [node.name for node in nodes[:count] if node.own_error]
