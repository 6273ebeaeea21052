"""One timed trial of a stream: a new session of one runtime, in a process of its own."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnxruntime

from benchmarks.support.daemon import cpu_s, daemon_of, repository_of

# Long enough to show work that a runtime has put off until after its last answer.
AFTERWARDS_S = 1


class Pass(NamedTuple):
    wall_s: float
    cpu_s: float
    answers: list


class Trial(NamedTuple):
    loading_s: float
    passes: list
    cpu_afterwards_s: float = 0


class TrialError(Exception):
    """A runtime failed, or gave a wrong answer."""


def in_new_process(trial, *arguments, cores=None, **environment):
    """With `cores`, the process and its children may use only so many."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_run, partial(trial, *arguments), cores, environment).result()


def _run(trial, cores, environment):
    os.environ.update(environment)
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    try:
        return trial()
    except Exception as error:  # Not every runtime's exceptions can be pickled.
        raise TrialError(f"{type(error).__name__}: {error}") from error


def stream_npu(paths, play, inputs, passes, threads, compile_first=False):
    from npu import InferenceSession, compile  # Before the clock starts: it imports on demand.

    models = list(map(compile, paths)) if compile_first else paths
    loading_s, sessions = _timed(lambda: [InferenceSession(x, threads=threads) for x in models])
    played = _passes(partial(play, sessions, inputs), passes, os.getpid())
    return Trial(loading_s, played, _cpu_afterwards_s(os.getpid()))


def onnx_runtime(paths, play, inputs, passes, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    loading_s, sessions = _timed(lambda: [onnxruntime.InferenceSession(x, options) for x in paths])
    return Trial(loading_s, _passes(partial(play, sessions, inputs), passes, os.getpid()))


def daemon(paths, requests, passes, callers):
    """Loading is the daemon's whole start, and the CPU time is its own and its workers'."""
    (path,) = paths
    with repository_of(model=Path(path).read_bytes()) as repository:
        started = time.perf_counter()
        with daemon_of(repository) as served:
            assert served.client.is_model_ready("model")
            loading_s, pid = time.perf_counter() - started, served.process.pid

            def infer(feeds):
                return list(served.infer("model", feeds).values())

            played = _passes(partial(_called_by, callers, infer, requests), passes, pid)
            return Trial(loading_s, played, _cpu_afterwards_s(pid))


def concurrently(callers, sessions, requests):
    (session,) = sessions
    return _called_by(callers, partial(session.run, None), requests)


def _called_by(callers, infer, requests):
    """Each caller sends its next request once it has an answer."""
    with ThreadPoolExecutor(callers) as pool:
        return list(pool.map(infer, requests))


def _timed(function):
    started = time.perf_counter()
    result = function()
    return time.perf_counter() - started, result


def _passes(play, count, pid):
    passes = []
    for _ in range(count):
        before_s = cpu_s(pid)
        wall_s, answers = _timed(lambda: list(play()))
        passes.append(Pass(wall_s, cpu_s(pid) - before_s, answers))
    return passes


def _cpu_afterwards_s(pid):
    before_s = cpu_s(pid)
    time.sleep(AFTERWARDS_S)
    return cpu_s(pid) - before_s
