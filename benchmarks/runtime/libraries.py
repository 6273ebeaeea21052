"""Libraries after `onnxruntime.InferenceSession = npu.InferenceSession`, beside their usual time.

Each figure is the median of three new processes, with the library's own default threads. "All
calls" is one call on each input, from the very first. The libraries' imports are not timed. Name
workloads to run only those.
"""

import os
import sys
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.support.tables import bar, table
from tests.support.libraries.launch import PYTHON, WORKLOADS, launch

PROCESSES, ROUNDS = 3, 3
MOST_OVER_USUAL = 1.5


def figures_ms(workload, on_card, rounds=ROUNDS):
    record = launch(workload, on_card, rounds)
    first, *later = record["calls_s"]
    steady_s = np.min(later, axis=0).mean() if later else np.nan
    return 1000 * np.array([record["constructor_s"], first[0], sum(first), steady_s])


def row(workload):
    with TemporaryDirectory() as kernels:
        os.environ["STC_KERNEL_CACHE"] = kernels
        cold = figures_ms(workload, on_card=True, rounds=1)
        pairs = [[figures_ms(workload, x) for x in (True, False)] for _ in range(PROCESSES)]
    ours, usual = np.median(pairs, axis=0)
    cells = [f"{x:.1f} / {y:.1f} = {x / y:.2f}" for x, y in zip(ours, usual, strict=True)]
    is_met = (ours[1:] <= MOST_OVER_USUAL * usual[1:]).all()
    return workload, *cells, f"{cold[0]:.0f}, {cold[1]:.0f}", bar(f"{MOST_OVER_USUAL}", is_met)


def main():
    if not PYTHON.exists():
        raise SystemExit("first run `make .venv-libraries/.installed`")
    print("Milliseconds, as card / ONNX Runtime = ratio.\n")
    times = ["constructor", "first call", "all calls", "steady call"]
    headings = ["library", *times, "constructor, first call with no cached kernels", "calls"]
    table(headings, map(row, sys.argv[1:] or WORKLOADS))


if __name__ == "__main__":
    main()
