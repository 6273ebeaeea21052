"""A well-behaved caller and a kubelet's probe. Neither shares its interpreter with the load."""

import multiprocessing
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from itertools import cycle
from urllib.parse import urlsplit

import numpy as np
import tritonclient.grpc as triton
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks.support.daemon import TIMEOUT_S, check
from tests.support.daemons import triton_inputs

PAUSE_S = 0.02


@dataclass
class Timings:
    """`times_ms` are of all the attempts, and `failures` say why some were not answered."""

    times_ms: list = field(default_factory=list)
    failures: list = field(default_factory=list)

    @property
    def answered(self):
        return len(self.times_ms) - len(self.failures)

    def percentile_ms(self, percent):
        return np.percentile(self.times_ms, percent)


@dataclass(frozen=True)
class Caller:
    """Stock tritonclient over gRPC and HTTP in turn, which never retries. It checks each answer."""

    grpc_address: str
    http_address: str
    model: str
    feeds: dict
    expected: dict

    def attempts(self):
        with (
            triton.InferenceServerClient(self.grpc_address) as grpc,
            triton_http.InferenceServerClient(self.http_address) as http,
        ):
            for client, inputs in cycle([(grpc, triton_inputs), (http, http_inputs)]):
                start_s = time.perf_counter()
                try:
                    result = client.infer(self.model, inputs(self.feeds))
                except (InferenceServerException, OSError, HTTPException) as error:
                    yield time.perf_counter() - start_s, str(error)
                else:
                    time_s = time.perf_counter() - start_s
                    check(result, self.expected)
                    yield time_s, None


@dataclass(frozen=True)
class Prober:
    """Like the kubelet, it asks the metrics port, over a new connection each time."""

    metrics_url: str

    def attempts(self):
        while True:
            start_s = time.perf_counter()
            connection = HTTPConnection(urlsplit(self.metrics_url).netloc, timeout=TIMEOUT_S)
            try:
                connection.request("GET", "/v2/health/live")
                status = connection.getresponse().status
                failure = None if status == 200 else str(status)
            except (OSError, HTTPException) as error:
                failure = str(error)
            connection.close()
            yield time.perf_counter() - start_s, failure


class Bystanders:
    def __init__(self, pool, manager):
        self._pool, self._manager = pool, manager

    def once(self, bystander):
        """The time of one attempt, in ms, on a new connection."""
        time_s, failure = self._pool.apply(_first, [bystander])
        assert not failure, failure
        return time_s * 1e3

    @contextmanager
    def during(self, *bystanders):
        """Each makes attempts throughout the block. Afterwards, the list has their timings."""
        stop, started, timings = self._manager.Event(), self._manager.Semaphore(0), []
        results = [self._pool.apply_async(_repeat, [each, started, stop]) for each in bystanders]
        try:
            assert all(started.acquire(timeout=TIMEOUT_S) for _ in bystanders)
            yield timings
        finally:
            stop.set()
        timings += [each.get(2 * TIMEOUT_S) for each in results]


@contextmanager
def bystander_processes():
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(2) as pool:
        yield Bystanders(pool, manager)


def http_inputs(feeds):
    return [
        triton_http.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in feeds.items()
    ]


def _first(bystander):
    return next(bystander.attempts())


def _repeat(bystander, started, stop):
    timings = Timings()
    started.release()
    for time_s, failure in bystander.attempts():
        timings.times_ms.append(time_s * 1e3)
        if failure:
            timings.failures.append(failure)
        if stop.wait(PAUSE_S):
            break
    return timings
