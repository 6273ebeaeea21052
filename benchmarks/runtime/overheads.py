"""What should cost nothing: a call, a larger batch, an idle model, a limit of one core."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.support.answers import reference
from benchmarks.support.cases import MINILM, RESNET, Case
from benchmarks.support.cgroups import new_cgroup
from benchmarks.support.contenders import onnx_runtime, stream_npu, take_turn
from benchmarks.support.tables import bar, spread, table
from npu.cgroups import usable_cores
from tests.support.serving.models import model

ROUNDS, IDLE_S = 7, 3
PERIOD_US = 100_000
# Once its limit is set, it prints a run's mean time for each line that it reads. Only a mean over
# several of a quota's periods shows throttling.
LIMITED = """
import sys, time
input()
import numpy, npu
session = npu.InferenceSession(sys.argv[1], threads=int(sys.argv[3]) or None)
feeds = dict(numpy.load(sys.argv[2]))
session.run(None, feeds)
print(flush=True)
for _ in sys.stdin:
    start, runs = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < 0.5:
        session.run(None, feeds)
        runs += 1
    print(spent / runs * 1e3, flush=True)
"""


def times_ms(cases, threads):
    """Ours and ONNX Runtime's for each case, by turns. The cases share a model."""
    runs = stream_npu(cases[0].path, threads), onnx_runtime(cases[0].path, threads)
    ways = list(product(zip(cases, map(reference, cases), strict=True), runs))
    found = [[] for _ in ways]
    for _ in range(ROUNDS):
        for times, ((case, expected), run) in zip(found, ways, strict=True):
            turn = take_turn(run, case.feeds, threads)
            expected.check(turn.outputs, case.name)
            times += turn.times_ms
    return list(map(np.array, found))


def a_call(folder):
    weights, path = np.random.default_rng(0).random((16, 16), np.float32), folder / "small.onnx"
    graph = "small (float[n,16] x) => (float[n,16] y) { y = MatMul (x, w) }"
    path.write_bytes(model(graph, w=weights).SerializeToString())
    case = Case("`session.run` on 16 floats, µs", lambda: path, lambda: {"x": weights[:1]})
    ours, peer = (1e3 * each for each in times_ms([case], usable_cores()))
    return [case.name, spread(ours), spread(peer), bar("At most 50", median(ours) <= 50)]


def ten_times_the_batch(case):
    feeds = {name: x.repeat(10, axis=0) for name, x in case.feeds.items()}
    batch = Case(f"{case.name}, ten times", case.make_path, lambda: feeds)
    ours, peer, ours_ten, peer_ten = map(median, times_ms([case, batch], usable_cores()))
    figures = f"{ours:.1f}, {ours_ten / 10:.1f}", f"{peer:.1f}, {peer_ten / 10:.1f}"
    title = f"{case.name}: ms an item, alone and in a batch of 10"
    return [title, *figures, bar("No higher", ours_ten / 10 <= ours)]


def idle_share(runtime):
    """From the moment of an answer, so that threads which spin after it count."""
    run = runtime(MINILM.path, usable_cores())
    run(MINILM.feeds)
    start = time.process_time()
    time.sleep(IDLE_S)
    return (time.process_time() - start) / IDLE_S


def idling():
    ours, peer = idle_share(stream_npu), idle_share(onnx_runtime)
    title = f"Of a core, in the {IDLE_S} s after a run"
    return [title, f"{ours:.2%}", f"{peer:.2%}", bar("Under 1%", ours < 0.01)]


@contextmanager
def cgroup_of_one_core():
    with new_cgroup("cpu") as (folder, is_v1):
        if is_v1:
            (folder / "cpu.cfs_period_us").write_text(str(PERIOD_US))
            (folder / "cpu.cfs_quota_us").write_text(str(PERIOD_US))
        else:
            (folder / "cpu.max").write_text(f"{PERIOD_US} {PERIOD_US}")
        yield folder


def ask(child):
    print(file=child.stdin, flush=True)
    answer = child.stdout.readline()
    assert answer, f"a process being timed ended with status {child.wait()}"
    return answer


def under_limit(title, limit, feeds):
    """The default number of threads beside one, each in a process that `limit(pid)` confines."""
    with ExitStack() as stack:
        children = []
        for threads in ("0", "1"):
            command = [sys.executable, "-c", LIMITED, MINILM.path, feeds, threads]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            children.append(stack.enter_context(subprocess.Popen(command, **pipes)))
            limit(children[-1].pid)
            ask(children[-1])
        rounds = [[float(ask(child)) for child in children] for _ in range(ROUNDS)]
    default, one = np.transpose(rounds)
    ratio = median(default) / median(one)
    return [title, spread(default), spread(one), f"{ratio:.2f}", bar("At most 1.1", ratio <= 1.1)]


def limits(folder):
    feeds, core = folder / "feeds.npz", max(os.sched_getaffinity(0))
    np.savez(feeds, **MINILM.feeds)
    yield under_limit("Pinned to one core", lambda pid: os.sched_setaffinity(pid, {core}), feeds)
    title = "A cgroup quota of one core"
    with ExitStack() as stack:
        try:
            members = stack.enter_context(cgroup_of_one_core()) / "cgroup.procs"
        except OSError as error:
            yield [title, f"Not measured: no cgroup could be made ({error.strerror})", "", "", ""]
        else:
            yield under_limit(title, lambda pid: members.write_text(str(pid)), feeds)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = [idling(), a_call(folder), *map(ten_times_the_batch, (MINILM, RESNET))]
        table([f"With `threads={usable_cores()}`", "stream-npu", "ONNX Runtime", "Bar"], rows)
        table(
            [MINILM.name, "Default threads, ms", "`threads=1`, ms", "Ratio", "Bar"], limits(folder)
        )


if __name__ == "__main__":
    main()
