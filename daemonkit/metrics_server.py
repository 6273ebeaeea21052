"""A plain HTTP listener for Prometheus's scrapes and the kubelet's probes."""

import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from socketserver import ThreadingTCPServer

from prometheus_client import CollectorRegistry, MetricsHandler

from daemonkit.address import Address

# By path. Each is called on the request's thread, and returns whether the probe passes.
Probes = Mapping[str, Callable[[], bool]]


@contextmanager
def metrics_server(
    address: Address, registry: CollectorRegistry, probes: Probes | None = None
) -> Iterator[Address]:
    """Serve /metrics and the probes on other threads. Yields the address, with its real port."""
    with _Server(address, registry, probes or {}) as server:
        threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
        try:
            yield Address(address.host, server.server_address[1])
        finally:
            server.shutdown()


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, address: Address, registry: CollectorRegistry, probes: Probes) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self.probes = probes
        super().__init__((address.host, address.port), _Handler.factory(registry))


class _Handler(MetricsHandler):
    server: _Server
    timeout = 30  # A silent client gives its thread back.

    def do_GET(self) -> None:  # noqa: N802
        path = self.path.partition("?")[0]
        if path == "/metrics":
            super().do_GET()
        elif path not in self.server.probes:
            self.send_error(HTTPStatus.NOT_FOUND, explain="Try /metrics")
        elif self.server.probes[path]():
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(b"ok\n")
        else:
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()
