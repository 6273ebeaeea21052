"""The process of `stc serve`: its allocator, its descriptors and the signals that stop it."""

import asyncio
import gc
import logging
import os
import resource
import signal
import threading
from contextlib import suppress

import uvloop

from npu.hardware.access.holder import held_clusters
from serving.app import run_daemon
from serving.commands.announcement import announcement
from serving.settings import Settings
from serving.system.allocator import keep_freed_memory
from serving.telemetry.metrics import process_registry

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_until_stopped(settings: Settings) -> None:
    keep_freed_memory()
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    uvloop.run(_serve_until_stopped(settings))


def _exit_now() -> None:
    """Whatever is stuck, such as a read from a lost file server, the drain's deadline holds."""
    logging.getLogger(__name__).error("the daemon has not stopped by its drain deadline")
    os._exit(1)


async def _serve_until_stopped(settings: Settings) -> None:
    """The first SIGTERM or Ctrl-C drains, or abandons the start. A second ends the process."""
    registry = process_registry()
    npc_clusters = held_clusters(os.environ)
    gc.freeze()  # Or each full collection would walk every imported module, and stall the loop.
    loop = asyncio.get_running_loop()
    started, stopped = asyncio.Event(), asyncio.Event()

    async def run() -> None:
        async with run_daemon(settings, npc_clusters, registry) as daemon:
            print(announcement(daemon, settings, len(npc_clusters)), flush=True)
            started.set()
            await stopped.wait()

    def stop() -> None:
        stopped.set()
        time_left_s = settings.shutdown_delay_s + settings.drain_timeout_s
        deadline = threading.Timer(min(time_left_s, threading.TIMEOUT_MAX), _exit_now)
        deadline.daemon = True
        deadline.start()
        if not started.is_set():
            running.cancel()
        for number in _STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)

    running = asyncio.create_task(run())
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop)
    with suppress(asyncio.CancelledError):
        await running
