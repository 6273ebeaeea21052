"""The daemon's metrics port. It also answers probes, as the kubelet has no client certificate."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager

from prometheus_client import CollectorRegistry

from daemonkit.address import Address
from daemonkit.metrics_server import metrics_server

_PROBE_TIMEOUT_S = 30


def serve_metrics(
    is_ready: Callable[[], bool], registry: CollectorRegistry, address: Address
) -> AbstractContextManager[Address]:
    """The event loop answers the probes, so a daemon whose loop is stuck does not look alive."""
    loop = asyncio.get_running_loop()

    def on_the_loop(check: Callable[[], bool]) -> bool:
        async def call() -> bool:
            return check()

        try:
            return asyncio.run_coroutine_threadsafe(call(), loop).result(_PROBE_TIMEOUT_S)
        except TimeoutError:
            return False

    probes = {
        "/v2/health/live": lambda: on_the_loop(lambda: True),
        "/v2/health/ready": lambda: on_the_loop(is_ready),
    }
    return metrics_server(address, registry, probes)
