"""The real `stc serve`: its CPU per request, its throughput, and how it bears overload."""

import onnxruntime

from benchmarks.serving.cpu import report_cpu
from benchmarks.serving.overload import report_overload
from benchmarks.serving.throughput import report_throughput
from benchmarks.support.cases import MINILM
from benchmarks.support.daemon import repository_of


def main():
    (hidden_state,) = onnxruntime.InferenceSession(MINILM.path).run(None, MINILM.feeds)
    expected = {"last_hidden_state": hidden_state}
    report_cpu()
    with repository_of(minilm=MINILM.path.read_bytes()) as repository:
        capacity_per_s = report_throughput(MINILM, repository, expected)
        report_overload(MINILM, repository, expected, capacity_per_s)


if __name__ == "__main__":
    main()
