"""Server CPU per request, beside KServe and MLServer on the same files and client."""

import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import onnxruntime
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from benchmarks.support.daemon import cpu_s, daemon_of, keep_busy, repository_of
from benchmarks.support.tables import spread, table
from tests.support.daemons import wait_until
from tests.support.serving.models import model

ROUNDS, ROUND_S = 7, 1


class Case(NamedTuple):
    title: str
    content: bytes
    shape: tuple
    bar: str


class Server(NamedTuple):
    pid: int
    client: triton.InferenceServerClient


def cases():
    weights = np.random.default_rng(0).random((16, 16), np.float32)
    small = model("small (float[n,16] x) => (float[n,16] y) { y = MatMul (x, w) }", w=weights)
    large = model(
        "large (float[n,3,224,224] x) => (float[n,3,1,1] y) { y = GlobalAveragePool (x) }"
    )
    return {
        "small": Case("16 floats", small.SerializeToString(), (1, 16), "below 1"),
        "large": Case("602 KB", large.SerializeToString(), (1, 3, 224, 224), "at most 0.5"),
    }


@contextmanager
def peer(name, repository, models, *, grpc_port, http_port):
    python, script = f"{sys.prefix}-{name}/bin/python", f"benchmarks.serving.peers.{name}_server"
    command = [python, "-m", script, repository, str(grpc_port), str(http_port)]

    def is_ready():
        assert process.poll() is None, f"{name} ended before it was ready"
        try:
            return all(client.is_model_ready(each) for each in models)
        except InferenceServerException:
            return False

    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL) as process,
        triton.InferenceServerClient(f"127.0.0.1:{grpc_port}") as client,
    ):
        try:
            wait_until(is_ready)
            yield Server(process.pid, client)
        finally:
            process.kill()


def for_one_round():
    deadline = time.monotonic() + ROUND_S
    while time.monotonic() < deadline:
        yield


def measure(name, case, servers):
    feeds = {"x": np.random.default_rng(1).random(case.shape, np.float32)}
    (y,) = onnxruntime.InferenceSession(case.content).run(None, feeds)

    def round_us(server):
        before_s = cpu_s(server.pid)
        count = keep_busy(server.client, name, feeds, {"y": y}, for_one_round())
        return (cpu_s(server.pid) - before_s) / count * 1e6

    _warm_up, *rounds = [[round_us(each) for each in servers] for _ in range(1 + ROUNDS)]
    ours, *peers = np.median(rounds, axis=0)
    return [case.title, *map(spread, np.transpose(rounds)), f"{ours / min(peers):.2f}", case.bar]


def _compare():
    by_name = cases()
    with ExitStack() as stack:
        enter = stack.enter_context
        repository = enter(repository_of(**{name: each.content for name, each in by_name.items()}))
        daemon = enter(daemon_of(repository, "--threads", "1"))
        servers = [
            Server(daemon.process.pid, daemon.client),
            enter(peer("kserve", repository, by_name, grpc_port=8081, http_port=8080)),
            enter(peer("mlserver", repository, by_name, grpc_port=9081, http_port=9080)),
        ]
        times = "stream-npu, µs", "KServe, µs", "MLServer, µs"
        table(
            ["Input", *times, "Over the better peer", "Bar"],
            (measure(name, case, servers) for name, case in by_name.items()),
        )


def report_cpu():
    """KServe listens on every interface, so this runs where there is only a loopback."""
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"']
    script = f"import {__name__}; {__name__}._compare()"
    subprocess.run([*isolated, "-", sys.executable, "-c", script], check=True)
