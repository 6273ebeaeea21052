"""Running the plugin: on a thread, where it polls fast, or as the real command."""

import asyncio
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

import msgspec

from deviceplugin.config import Config
from deviceplugin.plugin import run
from tests.support.daemons import STC
from tests.support.fake_kubelet import PATIENCE_S
from tests.support.paths import REPOSITORY

WHOLE, CLUSTER, SHARED = (f"stream.com/npu{suffix}" for suffix in ("", "-cluster", "-shared"))
TWO_CARDS = [{"count": 2}]
ALL_HEALTHY = {"card-0": "Healthy", "card-1": "Healthy"}
SECOND_BROKEN = {"card-0": "Healthy", "card-1": "Unhealthy"}
EVERY_MODE = [
    {"count": 1, "mode": "whole"},
    {"count": 2, "mode": "cluster"},
    {"count": 2, "mode": "shared", "replicas": 2},
]


def pod_resources_dir(kubelet_dir):
    """It exists only in the tests that take the `pod_resources` fixture."""
    return kubelet_dir.parent / "pod-resources"


@contextmanager
def running_plugin(
    state_dir, kubelet, cards=TWO_CARDS, node_name=None, holders_dir=None, **settings
):
    config = msgspec.convert({"cards": cards, **settings}, Config)
    folders = {"pod_resources_dir": pod_resources_dir(kubelet.folder), "holders_dir": holders_dir}
    folders |= {f"{name}_dir": kubelet.folder.parent / name for name in ("registry", "cdi")}
    started = Future()

    async def main():
        started.set_result(asyncio.current_task())
        with suppress(asyncio.CancelledError):
            await run(config, state_dir, kubelet.folder, node_name, poll_s=0.01, **folders)

    with ThreadPoolExecutor(1) as pool:
        finished = pool.submit(asyncio.run, main())
        try:
            yield
        finally:
            task = started.result()
            if not task.done():
                task.get_loop().call_soon_threadsafe(task.cancel)
            finished.result()


def first_connections(kubelet):
    """For EVERY_MODE: each resource's connection, once it has sent its first list."""
    connections = [kubelet.next_registration(resource) for resource in (WHOLE, CLUSTER, SHARED)]
    for connection in connections:
        connection.next_listing()
    return connections


@contextmanager
def stc_plugin(state_dir, kubelet_dir, *flags, stderr=subprocess.PIPE, **environ):
    """Two cards, unless there are flags. It inherits no variable, so it finds no real cluster."""
    command = [STC, "plugin", "--kubelet-dir", kubelet_dir, *(flags or ("--cards", "2"))]
    command += ["--pod-resources-dir", pod_resources_dir(kubelet_dir)]
    environ |= {"STC_STATE_DIR": str(state_dir), "PYTHONPATH": str(REPOSITORY)}
    with subprocess.Popen(command, env=environ, stderr=stderr, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def final_log(process):
    _, log = process.communicate(timeout=PATIENCE_S)
    assert "Traceback" not in log
    return log
