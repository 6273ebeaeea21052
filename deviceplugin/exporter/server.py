"""The exporter's HTTP listener: /metrics for Prometheus, and /healthz for probes."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from socketserver import ThreadingTCPServer

from prometheus_client import CollectorRegistry, MetricsHandler

from npu.errors import NpuError, quoted


class _Handler(MetricsHandler):
    timeout = 30  # A silent client gives its thread back.

    def do_GET(self) -> None:  # noqa: N802
        match self.path.partition("?")[0]:
            case "/metrics":
                super().do_GET()
            case "/healthz":
                # Restarting the exporter mends neither a card nor the kubelet, so neither counts.
                self.send_response(HTTPStatus.OK)
                self.send_header("Content-Type", "text/plain")
                self.end_headers()
                self.wfile.write(b"ok\n")
            case _:
                self.send_error(HTTPStatus.NOT_FOUND, explain="Try /metrics or /healthz")

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler.factory(registry))


@contextmanager
def serve_http(host: str, port: int, registry: CollectorRegistry) -> Iterator[str]:
    """Serve during the block, and give the URL of the metrics. Port 0 picks a free one."""
    try:
        server = _Server(host, port, registry)
    except (OSError, TypeError) as error:  # The latter is for a name that IDNA cannot encode.
        reason = error.strerror if isinstance(error, OSError) else "not a host name"
        raise NpuError(
            f"cannot listen on port {port} of {quoted(host)}: {reason}; choose another host or port"
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url_host = f"[{host}]" if ":" in host else host
            yield f"http://{url_host}:{server.server_address[1]}/metrics"
        finally:
            server.shutdown()
