"""How long the daemon takes to end after SIGTERM, whatever it is doing.

Each state is a context manager that gives a future for the last status of each caller.
"""

import os
import signal
import time
from concurrent.futures import Future, wait
from contextlib import contextmanager

import numpy as np

from benchmarks.serving.misuse.abandoned import long_feeds
from benchmarks.serving.misuse.loads import ANSWER, STALL_AT_BYTES, UPLOAD, endings, small_models
from benchmarks.support.cases import MINILM
from benchmarks.support.daemon import TIMEOUT_S, cpu_s, daemon_of, descendants, repository_of
from benchmarks.support.tables import bar, table
from tests.support.daemons import triton_inputs, wait_until
from tests.support.serving.misbehaving import (
    grpc_unread,
    grpc_upload,
    http_unread,
    http_upload,
    in_background,
)

DRAIN_S = 3


@contextmanager
def idle(daemon):
    yield []


@contextmanager
def running(daemon):
    feeds = {"x": np.ones(1, np.float32), "trips": np.array([1])}
    assert daemon.infer("busy", feeds)["y"] == 1
    yield [_at_work(daemon, "busy", feeds | {"trips": np.array([100_000])})]


@contextmanager
def compiling(daemon):
    yield [_at_work(daemon, "minilm", long_feeds())]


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


def minilm():
    return repository_of(minilm=MINILM.path.read_bytes())


STATES = {
    "Idle": (small_models, idle),
    "Running a request of many minutes": (small_models, running),
    "Compiling MiniLM for 64 x 512": (minilm, compiling),
    "The same, with the worker stopped by SIGSTOP": (minilm, stopped_worker),
    "Stalled uploads, HTTP and gRPC": (small_models, stalled_uploads),
    "Unread answers, HTTP and gRPC": (small_models, unread_answers),
}


def stop(title, models, state):
    with (
        models() as repository,
        daemon_of(repository, f"--drain-timeout={DRAIN_S}") as daemon,
        state(daemon) as calls,
    ):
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
        rows = (stop(title, *each) for title, each in states.items())
        table([*headings, "Callers got", "Bar"], rows)


def _at_work(daemon, model, feeds):
    """Sends a request, and waits until it has had some CPU time. Gives a future of its status."""

    def on_reply(result, error):
        status.set_result(error.status().removeprefix("StatusCode.") if error else "OK")

    status, before_s = Future(), cpu_s(daemon.process.pid)
    daemon.client.async_infer(model, triton_inputs(feeds), on_reply)
    wait_until(lambda: cpu_s(daemon.process.pid) > before_s + 0.3)
    return status


def _held_bytes(daemon):
    return daemon.metric("stc_serving_memory_reserved_bytes", use="transfers")
