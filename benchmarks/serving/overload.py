"""The daemon at ten times its capacity: its memory, how soon it refuses, and its liveness."""

import multiprocessing
import queue
import time
from contextlib import contextmanager
from functools import partial

import numpy as np
import tritonclient.grpc as triton
import tritonclient.http as triton_http

from benchmarks.support.daemon import TIMEOUT_S, check, daemon_of, resident_mib
from benchmarks.support.tables import table
from tests.support.daemons import triton_inputs

OVERLOAD = 10
PERIODS, PERIOD_S = 5, 4
PROBES_PER_S = 10
QUEUE_REQUESTS = 64


def on_schedule(per_s):
    """For one period, each time at which something is due, as it comes."""
    start = time.perf_counter()
    for index in range(round(per_s * PERIOD_S)):
        due = start + index / per_s
        time.sleep(max(0, due - time.perf_counter()))
        yield due
    time.sleep(max(0, start + PERIOD_S - time.perf_counter()))


def probe_ms(client_type, address):
    times_ms = []
    with client_type(address) as client:
        for _ in on_schedule(PROBES_PER_S):
            start = time.perf_counter()
            assert client.is_server_live()
            times_ms.append((time.perf_counter() - start) * 1e3)
    return times_ms


@contextmanager
def probing_processes():
    """Like a kubelet, a probe shares neither its interpreter nor its connection with the load."""
    context = multiprocessing.get_context("spawn")
    started = context.Barrier(3)
    with context.Pool(2, initializer=started.wait) as pool:
        started.wait(TIMEOUT_S)
        yield pool


class OpenLoop:
    """Sends on a schedule, whatever comes back. A wait counts from when its request was due."""

    def __init__(self, client, feeds, expected):
        self._client, self._inputs, self._expected = client, triton_inputs(feeds), expected
        self._replies = queue.SimpleQueue()
        self.unanswered = 0

    def offer(self, per_s):
        for due in on_schedule(per_s):
            on_reply = partial(self._on_reply, due)
            self._client.async_infer("minilm", self._inputs, on_reply, client_timeout=TIMEOUT_S)
            self.unanswered += 1

    def _on_reply(self, due, result, error):
        self._replies.put(((time.perf_counter() - due) * 1e3, result, error))

    def collect(self):
        """Since the last call: how many were served, and how long each refusal took in ms."""
        served, refusals_ms = 0, []
        for _ in range(self._replies.qsize()):
            wait_ms, result, error = self._replies.get()
            self.unanswered -= 1
            if error:
                assert error.status() == "StatusCode.UNAVAILABLE", error
                refusals_ms.append(wait_ms)
            else:
                check(result, self._expected)
                served += 1
        return served, refusals_ms


def measure_period(daemon, load, per_s, probers):
    targets = [
        (triton.InferenceServerClient, daemon.address),
        (triton_http.InferenceServerClient, daemon.http_address),
    ]
    probes = [probers.apply_async(probe_ms, target) for target in targets]
    load.offer(per_s)
    served, refusals_ms = load.collect()
    return [
        f"{served}, {len(refusals_ms)}, {load.unanswered}",
        f"{resident_mib(daemon.process.pid):.0f}",
        ", ".join(f"{each:.1f}" for each in np.percentile(refusals_ms, [50, 99])),
        ", ".join(f"{max(probe.get()):.0f}" for probe in probes),
    ]


def report_overload(case, repository, expected, capacity_per_s):
    per_s = OVERLOAD * capacity_per_s
    headings = [
        f"At {per_s:.0f} requests a second",
        "Served, refused, waiting",
        "Resident, MiB",
        "Refusal: median, p99, ms",
        "Slowest liveness: gRPC, HTTP, ms",
    ]
    periods = [f"{n * PERIOD_S} to {(n + 1) * PERIOD_S} s" for n in range(PERIODS)]
    with (
        probing_processes() as probers,
        daemon_of(repository, "--max-queue-requests", str(QUEUE_REQUESTS)) as daemon,
    ):
        daemon.infer("minilm", case.feeds)
        load = OpenLoop(daemon.client, case.feeds, expected)
        table(headings, ([x, *measure_period(daemon, load, per_s, probers)] for x in periods))
