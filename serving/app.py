"""Wires the daemon together, and takes it down in the order that loses no request."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client import CollectorRegistry

from daemonkit.address import Address, free_address
from npu.hardware.access.holder import HeldCluster
from npu.hardware.spec import MIB
from serving.api.kserve.grpc.service import serve_grpc
from serving.api.kserve.http.service import serve_http
from serving.api.security import Security
from serving.core.data_plane import Core
from serving.engines.queue import QueueLimits
from serving.k8s.agent.membership import Membership
from serving.models.loader import Loader
from serving.models.reconciler import Control, Plan
from serving.models.registry import Catalog
from serving.models.workers import Workers
from serving.peers.forwarder import Forwarder
from serving.telemetry.collectors import StateCollector, TritonCollector
from serving.telemetry.metrics import Metrics
from serving.telemetry.metrics_port import serve_metrics


@dataclass(frozen=True)
class Settings:
    """Port 0 picks a free one."""

    plan: Plan
    cache_dir: Path
    host: str = "127.0.0.1"
    http_port: int = 0
    grpc_port: int = 0
    metrics_port: int = 0
    precision: str | None = None
    level: int | None = None
    strict_fp16: bool = False
    threads: int | None = None
    queue_limits: QueueLimits = field(default_factory=QueueLimits)
    max_request_bytes: int = 64 * MIB
    security: Security = field(default_factory=Security)
    triton_metrics: bool = False
    shutdown_delay_s: float = 0.0
    max_connection_age_s: float = 0.0
    membership: Membership | None = None


@dataclass(frozen=True)
class Daemon:
    core: Core
    http: Address
    grpc: Address
    metrics: Address


@asynccontextmanager
async def run_daemon(
    settings: Settings, clusters: Sequence[HeldCluster], registry: CollectorRegistry
) -> AsyncIterator[Daemon]:
    """Listen, load, and serve during the block. At its end, answer what was accepted and stop."""
    async with AsyncExitStack() as stack:
        workers = stack.enter_context(closing(Workers()))
        loader = Loader(
            clusters,
            workers,
            settings.cache_dir,
            settings.precision,
            settings.threads,
            settings.strict_fp16,
            settings.level,
            settings.plan.settle_s,
        )
        metrics = Metrics(registry)
        catalog = Catalog(loader, metrics, settings.queue_limits)
        stack.push_async_callback(catalog.close)
        control = Control(catalog, settings.plan)
        member = None
        if settings.membership:
            from serving.k8s.agent.member import Member  # The Kubernetes client is slow to import.

            member = await stack.enter_async_context(
                Member.joined(settings.membership, catalog, control)
            )
        core = Core(catalog, control, metrics, member.holders if member else None)
        security, forwarder = settings.security, None
        stack.callback(asyncio.create_task(security.follow_files()).cancel)
        if member:
            forwarder = Forwarder(member.holders, metrics, security, settings.queue_limits)
            stack.callback(asyncio.create_task(forwarder.keep_tidy()).cancel)
        registry.register(StateCollector(core))
        if settings.triton_metrics:
            registry.register(TritonCollector(core))

        host = settings.host
        page = stack.enter_context(
            serve_metrics(core, registry, free_address(host, settings.metrics_port))
        )
        http, grpc = [
            await stack.enter_async_context(
                serve(
                    core,
                    free_address(host, port),
                    forwarder=forwarder,
                    security=security,
                    max_request_bytes=settings.max_request_bytes,
                    max_connection_age_s=settings.max_connection_age_s,
                )
            )
            for serve, port in ((serve_http, settings.http_port), (serve_grpc, settings.grpc_port))
        ]
        if forwarder:
            stack.push_async_callback(forwarder.drain)
        if member:
            await member.start(grpc.port, http.port, lambda: core.ready)
        await core.start()
        stack.push_async_callback(core.drain)
        stack.callback(asyncio.create_task(control.follow_repository()).cancel)
        yield Daemon(core, http, grpc, page)
        core.turn_unready()
        if member:
            member.withdraw()
        await asyncio.sleep(settings.shutdown_delay_s)
