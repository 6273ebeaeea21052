import socket
from contextlib import ExitStack, suppress

import httpx
from prometheus_client import CollectorRegistry, Gauge

from daemonkit.address import Address
from daemonkit.metrics_server import MAX_CONNECTIONS, metrics_server


def test_it_serves_metrics_and_probes_and_nothing_else():
    Gauge("answer", "", registry=(registry := CollectorRegistry())).set(42)
    probes = {"/live": lambda: True, "/ready": lambda: False}
    with (
        metrics_server(Address("127.0.0.1", 0), registry, probes) as address,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as client,
    ):
        assert "answer 42.0" in client.get("/metrics").text
        statuses = [client.get(path).status_code for path in ("/live?a=b", "/ready", "/")]
    assert statuses == [200, 503, 404]


def test_unfinished_requests_are_displaced_by_a_probe():
    with ExitStack() as stack:
        served = metrics_server(Address("127.0.0.1", 0), CollectorRegistry(), {"/": lambda: True})
        address = stack.enter_context(served)
        silent = [
            stack.enter_context(socket.create_connection((address.host, address.port), 60))
            for _ in range(100)
        ]
        for each in silent:
            each.sendall(b"G")
        assert httpx.get(f"http://{address}", trust_env=False).status_code == 200
        for each in silent[:-MAX_CONNECTIONS]:
            with suppress(ConnectionResetError):
                assert each.recv(1) == b""


def test_a_request_that_never_ends_is_cut_off(monkeypatch):
    monkeypatch.setattr("daemonkit.metrics_server.TIMEOUT_S", 0.01)
    with (
        metrics_server(Address("127.0.0.1", 0), CollectorRegistry()) as address,
        socket.create_connection((address.host, address.port), 60) as slow,
    ):
        slow.sendall(b"GET /met")
        assert slow.recv(1) == b""
