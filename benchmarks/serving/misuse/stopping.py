"""How long the daemon takes to end after SIGTERM, whatever it is doing.

Each state is a context manager that gives a future for the last status of each caller.
"""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
from tritonclient.utils import InferenceServerException

from benchmarks.serving.misuse.loads import ANSWER, STALL_AT_BYTES, UPLOAD, endings, small_models
from benchmarks.support.daemon import TIMEOUT_S, cpu_s, daemon_of, descendants
from benchmarks.support.tables import bar, table
from tests.support.daemons import triton_inputs, wait_until
from tests.support.serving.misbehaving import (
    grpc_unread,
    grpc_upload,
    http_unread,
    http_upload,
    in_background,
)
from tests.support.serving.models import model

DRAIN_S = 3


@contextmanager
def idle(daemon):
    yield []


@contextmanager
def running(daemon):
    feeds = {"x": np.ones(1, np.float32), "trips": np.array([1])}
    assert daemon.infer("busy", feeds)["y"] == 1
    inputs = triton_inputs(feeds | {"trips": np.array([100_000])})
    with _at_work(daemon, daemon.client.infer, "busy", inputs) as calls:
        yield calls


@contextmanager
def compiling(daemon):
    with _at_work(daemon, daemon.client.load_model, "slow") as calls:
        yield calls


@contextmanager
def stopped_worker(daemon):
    with compiling(daemon) as calls:
        workers = descendants(daemon.process.pid)
        assert workers
        for pid in workers:
            os.kill(pid, signal.SIGSTOP)
        yield calls


@contextmanager
def stalled_uploads(daemon):
    over_http = http_upload(daemon.http_address, UPLOAD, STALL_AT_BYTES)
    with in_background([over_http, grpc_upload(daemon.address, UPLOAD, STALL_AT_BYTES)]) as calls:
        wait_until(lambda: _held_bytes(daemon) >= 2 * STALL_AT_BYTES)
        time.sleep(0.5)
        yield calls


@contextmanager
def unread_answers(daemon):
    callers = http_unread(daemon.http_address, ANSWER), grpc_unread(daemon.address, ANSWER)
    with in_background(callers) as calls:
        wait_until(lambda: daemon.metric("stc_serving_requests_total", outcome="ok") == 2)
        yield calls


STATES = {
    "Idle": idle,
    "Running a request of many minutes": running,
    "Compiling a model that takes longer": compiling,
    "The same, with the worker stopped by SIGSTOP": stopped_worker,
    "Stalled uploads, HTTP and gRPC": stalled_uploads,
    "Unread answers, HTTP and gRPC": unread_answers,
}


def stop(repository, title, state):
    flags = [f"--load-model={name}" for name in ("busy", "top", "wide")]
    flags += ["--model-control=explicit", f"--drain-timeout={DRAIN_S}"]
    with daemon_of(repository, *flags) as daemon, state(daemon) as calls:
        start_s = time.perf_counter()
        daemon.process.terminate()
        wait_until(lambda: daemon.process.poll() is not None)
        time_s, status = time.perf_counter() - start_s, daemon.process.returncode
        wait(calls, TIMEOUT_S)
        is_met = time_s <= DRAIN_S and status == 0
        return [title, f"{time_s:.2f}", status, endings(calls), bar(f"{DRAIN_S} s", is_met)]


def report_stopping(chosen):
    if states := chosen("stop", STATES):
        headings = [f"SIGTERM, with `--drain-timeout={DRAIN_S}`", "Exit after, s", "Status"]
        with small_models(slow_to_compile()) as repository:
            rows = (stop(repository, *each) for each in states.items())
            table([*headings, "Callers got", "Bar"], rows)


def slow_to_compile(nodes=20_000):
    chain = " ".join(f"x{n + 1} = MatMul (x{n}, x0)" for n in range(nodes))
    return model(f"slow (float[n,n] x0) => (float[n,n] x{nodes}) {{ {chain} }}")


@contextmanager
def _at_work(daemon, call, *arguments):
    """Makes the call on another thread, and waits until it has cost the daemon a second of CPU."""

    def status():
        try:
            call(*arguments, client_timeout=TIMEOUT_S)
        except InferenceServerException as error:
            return error.status().removeprefix("StatusCode.")
        return "OK"

    before_s = cpu_s(daemon.process.pid)
    with ThreadPoolExecutor() as threads:
        future = threads.submit(status)
        wait_until(lambda: future.done() or cpu_s(daemon.process.pid) > before_s + 1)
        assert not future.done(), f"the call ended too soon, with {future.result()}"
        yield [future]


def _held_bytes(daemon):
    return daemon.metric("stc_serving_memory_reserved_bytes", use="transfers")
