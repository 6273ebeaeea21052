"""Host latency beside ONNX Runtime and OpenVINO, interleaved, on the same threads."""

import argparse
import re
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import geometric_mean, median

from benchmarks.support import peak
from benchmarks.support.answers import reference
from benchmarks.support.cases import BERT, LONG_BERT, RESNET, cases
from benchmarks.support.contenders import onnx_runtime, open_vino, stream_npu, take_turn
from benchmarks.support.tables import bar, spread, table

OURS, ONNX_RUNTIME, OPENVINO = "stream-npu", "ONNX Runtime", "OpenVINO"
FP16 = "With `fp16`"
EXACT_SUMS = "ONNX Runtime with exact sums"


@dataclass
class Result:
    """Of one case on one number of threads."""

    name: str
    threads: int
    macs: int
    judges: tuple
    times_ms: dict = field(default_factory=lambda: defaultdict(list))
    accuracy: dict = field(default_factory=dict)
    peaks_per_s: list = field(default_factory=list)

    def ms(self, contender):
        return median(self.times_ms[contender])

    @property
    def peer_ms(self):
        return min(map(self.ms, self.judges))

    @property
    def ratio(self):
        return self.ms(OURS) / self.peer_ms

    @property
    def fp16_ratio(self):
        return self.ms(FP16) / self.peer_ms

    def cells(self):
        return [self.name, self.threads, *map(spread, self.times_ms.values()), f"{self.ratio:.2f}"]


def contenders(case, threads):
    if case.is_int8:
        second = {EXACT_SUMS: onnx_runtime(case.path, threads, exact_sums=True)}
    else:
        second = {FP16: stream_npu(case.ours, threads, "fp16")}
    return {
        OURS: stream_npu(case.ours, threads),
        **second,
        ONNX_RUNTIME: onnx_runtime(case.path, threads),
        OPENVINO: open_vino(case.path, case.feeds, threads),
    }


def measure(case, thread_counts, rounds):
    """The numbers of threads take turns too, so that a speed-up compares like with like."""
    expected = reference(case)
    judges = (ONNX_RUNTIME,) if case.is_int8 else (ONNX_RUNTIME, OPENVINO)
    # The others' INT8 sums saturate on some CPUs.
    checked = (OURS, EXACT_SUMS) if case.is_int8 else (OURS, FP16, *judges)
    results = [Result(case.name, threads, expected.macs, judges) for threads in thread_counts]
    runs = {threads: contenders(case, threads) for threads in thread_counts}
    for result in results * rounds:
        result.peaks_per_s.append(peak.macs_per_s(result.threads))
        for name, run in runs[result.threads].items():
            turn = take_turn(run, case.feeds, result.threads)
            result.times_ms[name] += turn.times_ms
            result.accuracy[name], _ = expected.judge(turn.outputs)
            if name in checked:
                precision = "fp16" if name == FP16 else "fp32"
                expected.check(turn.outputs, f"{case.name}, {name}", precision)
    return results


def float_row(result):
    least_ms = result.macs / max(result.peaks_per_s) * 1e3
    shares = f"{least_ms / result.ms(OURS):.0%}, {least_ms / result.peer_ms:.0%}"
    errors = f"{result.accuracy[OURS]}, {result.accuracy[FP16]}"
    return [*result.cells(), f"{result.fp16_ratio:.2f}", shares, errors]


def int8_row(result):
    return [*result.cells(), ", ".join(result.accuracy.values())]


def summary(floats, int8s):
    for threads in sorted({result.threads for result in floats}):
        alike = [result for result in floats if result.threads == threads]
        most = max(max(result.peaks_per_s) for result in alike)
        yield [f"FP32 FMA peak, threads={threads}", f"{2 * most / 1e9:.0f} GFLOP/s", ""]
        mean = geometric_mean(result.ratio for result in alike)
        title = f"Ratio, geometric mean of {len(alike)} float cases, threads={threads}"
        yield [title, f"{mean:.2f}", bar("At most 0.9", mean <= 0.9)]
        yield ["The same with `fp16`", f"{geometric_mean(x.fp16_ratio for x in alike):.2f}", ""]
    long = [result for result in floats if result.name == LONG_BERT.name]
    for kind, group, most in (("float", floats, 1.05), ("INT8", int8s, 1.1), ("long", long, 0.85)):
        if worst := max(group, key=lambda result: result.ratio, default=None):
            title = f"The worst {kind} case: {worst.name}, threads={worst.threads}"
            yield [title, f"{worst.ratio:.2f}", bar(f"At most {most}", worst.ratio <= most)]
    for case in (RESNET, BERT):
        found = {result.threads: result for result in floats if result.name == case.name}
        if {1, 2} <= found.keys():
            gains = {name: found[1].ms(name) / found[2].ms(name) for name in found[1].times_ms}
            ours, _ = gains.pop(OURS), gains.pop(FP16)
            figures = f"{ours:.2f} ({', '.join(f'{x} {gain:.2f}' for x, gain in gains.items())})"
            yield [
                f"Two threads over one: {case.name}",
                figures,
                bar("At least 1.75", ours >= 1.75),
            ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="REGEX", default="", help="of the cases' names")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    flags = parser.parse_args()
    chosen = [case for case in cases() if re.search(flags.only, case.name, re.IGNORECASE)]
    if not chosen:
        parser.error("--only matches none of: " + "; ".join(case.name for case in cases()))
    if min(flags.rounds, *flags.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    def report(group, names, row, *last_headings):
        results = []

        def rows():
            for case in group:
                found = measure(case, flags.threads, flags.rounds)
                results.extend(found)
                yield from map(row, found)

        if group:
            table(["Model", "Threads", *(f"{x}, ms" for x in names), *last_headings], rows())
        return results

    floats = report(
        [case for case in chosen if not case.is_int8],
        (OURS, FP16, ONNX_RUNTIME, OPENVINO),
        float_row,
        *("Over the faster peer", "The same with `fp16`"),
        *("Of the FMA peak: ours, that peer's", "Relative L2: default, `fp16`"),
    )
    int8s = report(
        [case for case in chosen if case.is_int8],
        (OURS, EXACT_SUMS, ONNX_RUNTIME, OPENVINO),
        int8_row,
        *("Over ONNX Runtime", "Cosines with FP32"),
    )
    table(["Summary", "Measured", "Bar"], summary(floats, int8s))


if __name__ == "__main__":
    main()
