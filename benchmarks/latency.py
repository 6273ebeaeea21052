"""Host latency beside ONNX Runtime in FP32, interleaved, on the same threads."""

import time

import numpy as np
import onnxruntime

import npu
from benchmarks.cases import cases
from tests.onnx_models import relative_error

ROUNDS, RUNS_PER_ROUND = 10, 5
# ONNX Runtime's threads spin for a while after a run, which would slow whoever comes next.
PAUSE_S = 0.2


def time_ms(session, feeds):
    start = time.perf_counter()
    session.run(None, feeds)
    return (time.perf_counter() - start) * 1e3


def spread(times_ms):
    low, median, high = np.percentile(times_ms, [10, 50, 90])
    return f"{median:.1f} ({low:.1f} to {high:.1f})"


def compare(case, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    ours = npu.InferenceSession(case.path, threads=threads)
    peer = onnxruntime.InferenceSession(case.path, options)
    error = relative_error(ours.run(None, case.feeds)[0], peer.run(None, case.feeds)[0])
    times_ms = {ours: [], peer: []}
    for _ in range(ROUNDS):
        for session, found in times_ms.items():
            time.sleep(PAUSE_S)
            session.run(None, case.feeds)
            found += [time_ms(session, case.feeds) for _ in range(RUNS_PER_ROUND)]
    ratio = np.median(times_ms[ours]) / np.median(times_ms[peer])
    figures = f"{spread(times_ms[ours])} | {spread(times_ms[peer])} | {ratio:.2f} | {error:.1e}"
    print(f"| {case.name} | {threads} | {figures} |", flush=True)


def main():
    print("| Model | Threads | stream-npu, ms | ONNX Runtime, ms | Ratio | Relative L2 |")
    print("|---|---|---|---|---|---|")
    for case in cases():
        for threads in (1, 2):
            compare(case, threads)


if __name__ == "__main__":
    main()
