"""Time to a first answer, and memory, in fresh processes."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import npu
from benchmarks.support.answers import reference
from benchmarks.support.cases import BERT, MINILM, RESNET
from benchmarks.support.tables import bar, table
from npu.emulator.jit.llvm.disk_cache import FOLDER_VARIABLE

STARTS = 3
# Prints the time of the answer, on a clock that all processes share, and the peak memory in KiB.
ANSWER = """
import sys, time, numpy, {runtime}
outputs = {runtime}.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))
print(time.monotonic(), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
numpy.savez(sys.argv[3], *outputs)
"""
# Resident memory once the model is ready, and again once every cluster has run it.
RESIDENT = """
import os, sys, numpy, npu
from concurrent.futures import ThreadPoolExecutor
def report():
    print(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20)
session, feeds = npu.InferenceSession(sys.argv[1]), dict(numpy.load(sys.argv[2]))
report()
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda _: session.run(None, feeds), range(16)))
report()
"""


class Start(NamedTuple):
    answer_s: float
    peak_mib: float


class Figures(NamedTuple):
    from_onnx: Start
    cold_stcm: Start
    warm_stcm: Start
    peer: Start
    resident: list


def python(script, *arguments, cache, **environment):
    """The numbers that it prints."""
    command = [sys.executable, "-c", script, *arguments]
    environment |= {"XDG_CACHE_HOME": cache, FOLDER_VARIABLE: ""}
    return list(map(float, subprocess.check_output(command, env=os.environ | environment).split()))


def measure(case, folder):
    feeds, compiled, answer = folder / "feeds.npz", folder / "model.stcm", folder / "answer.npz"
    np.savez(feeds, **case.feeds)
    npu.compile(case.path, shapes={k: v.shape for k, v in case.feeds.items()}).save(compiled)
    expected = reference(case)

    def start(runtime, model, cache):
        script, began = ANSWER.format(runtime=runtime), time.monotonic()
        answered, peak_kib = python(script, model, feeds, answer, cache=cache)
        with np.load(answer) as outputs:
            expected.check(list(outputs.values()), f"{case.name}, {runtime} from {model.name}")
        return Start(answered - began, peak_kib / 1024)

    def resident(clusters, cache):
        return python(RESIDENT, compiled, feeds, STC_SET_DEVICES=clusters, cache=cache)

    rounds = []
    for _ in range(STARTS):
        empty, cache = tempfile.mkdtemp(dir=folder), tempfile.mkdtemp(dir=folder)
        ours = [("npu", case.path, empty), ("npu", compiled, cache), ("npu", compiled, cache)]
        rounds.append([start(*way) for way in (*ours, ("onnxruntime", case.path, empty))])
    growth = [
        f"{alone:.0f}, {spread:.0f} ({spread / alone - 1:+.1%})"
        for alone, spread in zip(resident("0", cache), resident("0,1,2,3", cache), strict=True)
    ]
    return Figures(*(Start(*medians) for medians in np.median(rounds, axis=0)), growth)


def bars(bert):
    cold_s, warm_s = bert.from_onnx.answer_s, bert.warm_stcm.answer_s
    yield ["First answer from ONNX", f"{cold_s:.1f} s", bar("At most 15 s", cold_s <= 15)]
    yield ["From .stcm, warm cache", f"{warm_s:.1f} s", bar("At most 2 s", warm_s <= 2)]
    ours, peer = max(bert.cold_stcm.peak_mib, bert.warm_stcm.peak_mib), bert.peer.peak_mib
    below = bar(f"Below ONNX Runtime's {peer:.0f} MiB", ours < peer)
    yield ["Peak memory from .stcm, with either cache", f"{ours:.0f} MiB", below]


def main():
    with tempfile.TemporaryDirectory() as folder:
        found = {case.name: measure(case, Path(folder)) for case in (MINILM, RESNET, BERT)}
    ways = "From ONNX, empty cache", "From .stcm, empty cache", "From .stcm, warm", "ONNX Runtime"
    table(
        ["First answer, and peak memory", *ways],
        (
            [name, *(f"{start.answer_s:.1f} s, {start.peak_mib:.0f} MiB" for start in starts)]
            for name, (*starts, _) in found.items()
        ),
    )
    table(
        ["Model", "Loaded on 1 and 4 clusters, MiB", "With activations, MiB"],
        ([name, *figures.resident] for name, figures in found.items()),
    )
    table([BERT.name, "Measured", "Bar"], bars(found[BERT.name]))


if __name__ == "__main__":
    main()
