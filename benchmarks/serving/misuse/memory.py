"""The daemon in a cgroup of 1 GiB, offered many times that in uploads and unread answers."""

import sys
import time
from functools import partial
from urllib.parse import urlsplit

import numpy as np

from benchmarks.serving.misuse.bystanders import Caller, Prober
from benchmarks.serving.misuse.loads import (
    ANSWER,
    HUGE_ANSWER,
    STALL_AT_BYTES,
    UPLOAD,
    endings,
    small_models,
)
from benchmarks.support.cgroups import memory_cgroup
from benchmarks.support.daemon import daemon_of
from benchmarks.support.tables import bar, table
from npu.hardware.spec import MIB
from tests.support.daemons import STC
from tests.support.serving.misbehaving import (
    HTTP2_GREETING,
    grpc_unread,
    grpc_unread_stream,
    grpc_upload,
    http_unread,
    http_upload,
    idle_connection,
    in_background,
)
from tests.support.serving.models import TABLE

LIMIT_BYTES = 1024 * MIB
LOAD_S, AFTERMATH_S = 10, 1
LIVENESS_BAR_MS = 100


def _load(count, port, caller, *arguments):
    return [partial(_call, port, caller, arguments)] * count


def _call(port, caller, arguments, addresses):
    return caller(addresses[port], *arguments)


LOADS = {
    "300 unread answers of 64 MiB, HTTP": _load(300, "http", http_unread, ANSWER),
    "300 unread answers of 64 MiB, gRPC": _load(300, "grpc", grpc_unread, ANSWER),
    "10 unread gRPC streams of such answers": _load(10, "grpc", grpc_unread_stream, ANSWER),
    "480 uploads of 60 MiB, HTTP": _load(480, "http", http_upload, UPLOAD),
    "480 uploads of 60 MiB, gRPC": _load(480, "grpc", grpc_upload, UPLOAD),
    "480 that stall at 59 MiB, HTTP": _load(480, "http", http_upload, UPLOAD, STALL_AT_BYTES),
    "480 that stall at 59 MiB, gRPC": _load(480, "grpc", grpc_upload, UPLOAD, STALL_AT_BYTES),
    "10 requests for 748 MiB, HTTP": _load(10, "http", http_unread, HUGE_ANSWER),
    "10 requests for 748 MiB, gRPC": _load(10, "grpc", grpc_unread, HUGE_ANSWER),
    "4,000 idle connections, HTTP": _load(4000, "http", idle_connection),
    "4,000 idle connections, gRPC": _load(4000, "grpc", idle_connection, HTTP2_GREETING),
    "4,000 idle connections, metrics port": _load(4000, "metrics", idle_connection),
}
HEADINGS = [
    "In a cgroup of 1 GiB",
    f"What they got in {LOAD_S} s",
    "Daemon",
    "Peak, MiB",
    "OOM kills",
    "Another caller: answered, refused",
    "Its p99, ms",
    "Liveness: p99, slowest, ms",
    "Bar",
]


def under(repository, bystanders, title, load):
    """The figures include the moment when all the callers leave."""
    with (
        memory_cgroup(LIMIT_BYTES) as cgroup,
        daemon_of(repository, program=cgroup.command(STC)) as daemon,
    ):
        addresses = {"http": daemon.http_address, "grpc": daemon.address}
        addresses["metrics"] = urlsplit(daemon.metrics_url).netloc
        feeds, expected = {"ids": np.array([1])}, {"rows": TABLE[1:2]}
        caller = Caller(daemon.address, daemon.http_address, "lookup", feeds, expected)
        bystanders.once(caller)
        with bystanders.during(caller, Prober(daemon.metrics_url)) as timings:
            with in_background(each(addresses) for each in load) as calls:
                time.sleep(LOAD_S)
                got = endings(calls)
            time.sleep(AFTERMATH_S)
        requests, probes = timings
        is_alive, slowest_ms = daemon.process.poll() is None, max(probes.times_ms)
        failures = requests.failures + probes.failures
        if failures:
            print(f"{title}: {failures[0]}", file=sys.stderr)
        is_unharmed = is_alive and not failures and not cgroup.oom_kills
        is_met = is_unharmed and slowest_ms <= LIVENESS_BAR_MS
        return [
            title,
            got,
            "alive" if is_alive else "**dead**",
            cgroup.peak_bytes // MIB,
            cgroup.oom_kills,
            f"{requests.answered}, {len(requests.failures)}",
            f"{requests.percentile_ms(99):.0f}",
            f"{probes.percentile_ms(99):.0f}, {slowest_ms:.0f}",
            bar(f"served, and live in {LIVENESS_BAR_MS} ms", is_met),
        ]


def report_memory(chosen, bystanders):
    if not (loads := chosen("memory", LOADS)):
        return
    try:
        with memory_cgroup(LIMIT_BYTES):
            pass
    except OSError as error:
        print(f"Memory is not measured: no cgroup could be made ({error.strerror})\n")
        return
    with small_models() as repository:
        table(HEADINGS, (under(repository, bystanders, *each) for each in loads.items()))
