"""The port in plain text: metrics, and probes, since the kubelet has no certificate to show."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app, start_http_server

from daemonkit.address import Address
from serving.core.data_plane import Core

_LIVE, _READY = "/v2/health/live", "/v2/health/ready"
_STUCK_S = 30


@contextmanager
def serve_metrics(core: Core, registry: CollectorRegistry, address: Address) -> Iterator[Address]:
    """Listen during the block, on other threads, at the address that is yielded."""
    loop, metrics = asyncio.get_running_loop(), make_wsgi_app(registry)

    async def passes(probe: str) -> bool:
        return probe == _LIVE or core.ready

    def application(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if (path := environ["PATH_INFO"]) not in (_LIVE, _READY):
            page: Iterable[bytes] = metrics(environ, start)
            return page
        try:  # The event loop answers, so that a daemon whose loop is stuck does not look alive.
            passed = asyncio.run_coroutine_threadsafe(passes(path), loop).result(_STUCK_S)
        except TimeoutError:
            passed = False
        start("200 OK" if passed else "503 Service Unavailable", [])
        return []

    server, _ = start_http_server(address.port, address.host, registry)
    server.set_app(application)
    with server:
        try:
            yield Address(address.host, server.server_port)
        finally:
            server.shutdown()
