"""Wires the core to its listeners, and takes them down in the order that loses no request."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, start_http_server

from npu.runtime.model import LoadedModel
from serving.address import Address, free_address
from serving.core import Core
from serving.grpc_api.service import serve_grpc
from serving.metrics import Metrics
from serving.scheduler import QueueLimits


@dataclass(frozen=True)
class Settings:
    """Port 0 picks a free one."""

    host: str = "127.0.0.1"
    grpc_port: int = 0
    metrics_port: int = 0
    queue_limits: QueueLimits = field(default_factory=QueueLimits)


@dataclass(frozen=True)
class Endpoints:
    grpc: Address
    metrics: Address


@asynccontextmanager
async def run_daemon(
    models: Mapping[str, LoadedModel], settings: Settings, registry: CollectorRegistry
) -> AsyncIterator[Endpoints]:
    """Serve the models during the block. At its end, answer what was accepted and then stop."""
    core = Core(models, Metrics(registry), settings.queue_limits)
    with _serve_metrics(registry, free_address(settings.host, settings.metrics_port)) as metrics:
        async with serve_grpc(core, free_address(settings.host, settings.grpc_port)) as grpc:
            try:
                yield Endpoints(grpc, metrics)
            finally:
                await core.drain()


@contextmanager
def _serve_metrics(registry: CollectorRegistry, address: Address) -> Iterator[Address]:
    server, _ = start_http_server(address.port, address.host, registry)
    with server:
        try:
            yield Address(address.host, server.server_port)
        finally:
            server.shutdown()
