"""A plain HTTP listener for Prometheus's scrapes and the kubelet's probes."""

import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import TypeVar

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from daemonkit.address import Address

# By path. Each is called on the request's thread, and returns whether the probe passes.
Probes = Mapping[str, Callable[[], bool]]
_Labels = TypeVar("_Labels", bound=tuple[str, ...])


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


def family(
    name: str, text: str, label_names: Sequence[str], values: Mapping[_Labels, float | None]
) -> Metric:
    """For a collector: a gauge, or a counter if it is named so. None leaves a series out."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(name, text, labels=label_names)
    for labels, value in values.items():
        if value is not None:
            metric.add_metric(labels, float(value))
    return metric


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
