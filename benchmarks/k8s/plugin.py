"""The real `stc plugin` with 16 cards: Allocate's latency, resident memory and idle CPU.

Its peers are the tests' fake kubelet and mock API server.
"""

import os
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks.support.tables import table
from npu.hardware.faults.injection import inject, reset_card
from npu.hardware.faults.records import Kind
from tests.support.daemons import wait_until
from tests.support.fake_kubelet import FakeKubelet
from tests.support.mock_api_server import MockApiServer
from tests.support.plugins import first_connections, stc_plugin

CONFIG = "cards: [{count: 8}, {count: 4, mode: cluster}, {count: 4, mode: shared, replicas: 4}]"
CALLS = 2000
FAULTS = 10
IDLE_S = 30


def allocate_p99_ms(connection, device_ids):
    def once():
        start = time.perf_counter()
        connection.allocate(device_ids)
        return time.perf_counter() - start

    return 1000 * np.percentile([once() for _ in range(CALLS)], 99)


def slowest_fault_s(connection, state_dir):
    def once():
        start = time.perf_counter()
        inject(state_dir, Kind.LOST, 0, time.time_ns())
        connection.wait_for_unhealthy("card-0")
        elapsed_s = time.perf_counter() - start
        reset_card(state_dir, 0)
        connection.wait_for_unhealthy()
        return elapsed_s

    return max(once() for _ in range(FAULTS))


def idle_cpu_percent(pid):
    def cpu_s():
        user, system = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    before = cpu_s()
    time.sleep(IDLE_S)
    return 100 * (cpu_s() - before) / IDLE_S


def peak_resident_mb(pid):
    kib = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return int(kib) * 1024 / 1e6


def measure(folder, kubelet, api):
    config, state_dir = folder / "config.yaml", folder / "cards"
    config.write_text(CONFIG)
    flags = ("--config", config, "--node-name", "node-1")
    with stc_plugin(
        state_dir, kubelet.folder, *flags, stderr=subprocess.DEVNULL, **api.environ
    ) as process:
        whole, _, _ = first_connections(kubelet)
        wait_until(lambda: api.labels["node-1"])
        return [
            ("Allocate of one card, p99, ms", allocate_p99_ms(whole, ["card-0"]), 10),
            ("Allocate of eight cards, p99, ms", allocate_p99_ms(whole, list(whole.devices)), 10),
            ("From a fault to the kubelet, slowest, s", slowest_fault_s(whole, state_dir), 1),
            ("Idle CPU, % of a core", idle_cpu_percent(process.pid), 1),
            ("Peak resident memory, MB", peak_resident_mb(process.pid), 120),
        ]


def main():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        kubelet, api = FakeKubelet(folder / "kubelet"), MockApiServer(folder / "kubeconfig")
        api.labels["node-1"] = {}
        threading.Thread(target=api.serve_forever, daemon=True).start()
        kubelet.start()
        rows = measure(folder, kubelet, api)
        kubelet.stop()
    table(["Measure", "Result", "Limit"], ([title, f"{x:.2f}", most] for title, x, most in rows))


if __name__ == "__main__":
    main()
