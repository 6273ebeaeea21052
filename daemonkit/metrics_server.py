"""A plain HTTP listener for Prometheus's scrapes and the kubelet's probes."""

import math
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from socketserver import BaseServer, ThreadingTCPServer
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from daemonkit.address import Address, listening_socket

# By path. Each is called on the request's thread, and returns whether the probe passes.
Probes = Mapping[str, Callable[[], bool]]
_Labels = TypeVar("_Labels", bound=tuple[str, ...])

# Each has a thread and a descriptor. One more displaces the oldest that has not sent its request.
MAX_CONNECTIONS = 16
# For a whole exchange, so that a client which trickles does not evade it.
TIMEOUT_S = 30


@contextmanager
def metrics_server(
    address: Address, registry: CollectorRegistry, probes: Probes | None = None
) -> Iterator[Address]:
    """Serve /metrics and the probes on other threads. Yields the address, with its real port."""
    with _Server(address, registry, probes or {}) as server:
        threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
        try:
            yield Address(address.host, server.socket.getsockname()[1])
        finally:
            server.socket.shutdown(socket.SHUT_RD)  # Wakes the thread, which otherwise polls.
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
    daemon_threads = True

    def __init__(self, address: Address, registry: CollectorRegistry, probes: Probes) -> None:
        self.probes = probes
        self.answering: set[socket.socket] = set()
        self._deadlines_s: dict[socket.socket, float] = {}  # Oldest first.
        self._lock = threading.RLock()
        self.socket = listening_socket(address)
        # Not TCPServer's, which would make a socket of its own.
        BaseServer.__init__(self, self.socket.getsockname(), _Handler.factory(registry))
        # The kernel keeps a connection until it has sent something, so idle ones delay no probe.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, math.ceil(TIMEOUT_S))

    def verify_request(self, request: Any, _: Any) -> bool:
        if _has_left(request):
            return False
        with self._lock:
            if len(self._deadlines_s) >= MAX_CONNECTIONS:
                silent = [each for each in self._deadlines_s if each not in self.answering]
                if not silent:
                    return False
                del self._deadlines_s[silent[0]]
                _hang_up(silent[0])
            self._deadlines_s[request] = time.monotonic() + TIMEOUT_S
        return True

    def service_actions(self) -> None:
        with self._lock:
            for connection, deadline_s in self._deadlines_s.items():
                if time.monotonic() > deadline_s:
                    _hang_up(connection)

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._deadlines_s.pop(request, None)
            self.answering.discard(request)
            request.close()


def _has_left(connection: socket.socket) -> bool:
    """Whether it was closed with no request, and so is not worth a thread."""
    try:
        return not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


def _hang_up(connection: socket.socket) -> None:
    """Its thread wakes, and closes it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class _Handler(MetricsHandler):
    server: _Server

    def do_GET(self) -> None:  # noqa: N802
        self.server.answering.add(self.request)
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
