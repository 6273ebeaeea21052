"""Wires the daemon together, and takes it down in the order that loses no request."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial

from prometheus_client import CollectorRegistry

from daemonkit.address import Address, free_address
from daemonkit.metrics_server import Probes, metrics_server
from npu.cgroups import usable_memory_bytes
from npu.hardware.access.holder import HeldCluster
from npu.memory_budget import MemoryBudget
from serving.api.http.service import serve_http
from serving.api.kserve.grpc.service import outlast_connections, serve_grpc
from serving.api.kserve.http import routes as kserve
from serving.api.openai import routes as openai
from serving.api.picker import with_picker_page
from serving.dataplane.local import LocalServer
from serving.dataplane.plane import DataPlane
from serving.models.cache.folder import CacheFolder
from serving.models.collectors import MemoryCollector, StateCollector, TritonCollector
from serving.models.loader import Loader
from serving.models.model_control import ModelControl
from serving.models.reconciler import Reconciler
from serving.models.registry import ModelRegistry
from serving.peers.forwarder import Forwarder
from serving.settings import Settings
from serving.system.host_memory import HostMemory
from serving.telemetry.metrics import Metrics
from serving.workers.pool import Workers

_PROBE_TIMEOUT_S = 30


@dataclass(frozen=True)
class Daemon:
    local: LocalServer
    http: Address
    grpc: Address
    metrics: Address


@asynccontextmanager
async def run_daemon(
    settings: Settings, npc_clusters: Sequence[HeldCluster], prometheus: CollectorRegistry
) -> AsyncIterator[Daemon]:
    """Listen, load, and serve during the block. At its end, answer what was accepted and stop."""
    async with AsyncExitStack() as stack:
        host_memory = HostMemory(settings.memory_limit_bytes or usable_memory_bytes())
        stack.callback(asyncio.create_task(host_memory.measure_periodically()).cancel)
        memory = host_memory.budget
        transfers = MemoryBudget(settings.max_transfer_bytes, parent=memory, admits_one_larger=True)
        workers = stack.enter_context(closing(Workers(host_memory.for_workers)))
        memory.reclaimers.append(workers.end_idle)
        loader = Loader(
            npc_clusters,
            workers,
            settings.cache_dir,
            settings.default_options,
            settings.threads,
            settings.control.settle_s,
            memory,
            settings.cache_limit_bytes,
            settings.source_credentials,
        )
        await asyncio.to_thread(CacheFolder(settings.cache_dir, settings.cache_limit_bytes).trim)
        metrics = Metrics(prometheus, settings.vllm_metrics)
        registry = ModelRegistry(loader, metrics, settings.queue_limits)
        stack.push_async_callback(registry.close)
        reconciler = Reconciler(registry)
        control = ModelControl(registry, reconciler, settings.control)
        credentials, member, forwarder = settings.credentials, None, None
        stack.callback(asyncio.create_task(credentials.watch_files()).cancel)
        if settings.agent_settings:
            from serving.k8s.agent.member import Member  # The Kubernetes client is slow to import.

            member = await stack.enter_async_context(
                Member.joined(settings.agent_settings, registry, reconciler, control)
            )
            forwarder = Forwarder(member.peers, metrics, credentials, settings.queue_limits)
            stack.callback(asyncio.create_task(forwarder.prune_periodically()).cancel)
            local = LocalServer(registry, control, member.peers, member.may_turn_ready)
        else:
            local = LocalServer(registry, control)
        plane = DataPlane(
            local,
            control,
            forwarder,
            credentials,
            metrics,
            settings.max_request_bytes,
            transfers,
            settings.sequences_per_connection,
        )
        prometheus.register(StateCollector(registry, lambda: local.ready))
        prometheus.register(MemoryCollector(memory, transfers, host_memory.for_workers))
        if settings.triton_metrics:
            prometheus.register(TritonCollector(registry))

        host = settings.host
        address = free_address(host, settings.metrics_port)
        page = stack.enter_context(metrics_server(address, prometheus, _probes(local)))
        last = kserve.ADAPTER
        if metrics.picker_page:
            last = with_picker_page(last, metrics.picker_page)
        serve_apis = partial(serve_http, [openai.ADAPTER, last])
        http, grpc = [
            await stack.enter_async_context(
                serve(plane, free_address(host, port), credentials, settings.connection_limits)
            )
            for serve, port in ((serve_apis, settings.http_port), (serve_grpc, settings.grpc_port))
        ]
        if forwarder:
            stack.push_async_callback(forwarder.drain, lambda: local.time_left_s)
        if member:
            member.start(grpc.port, http.port, lambda: local.ready)
        stack.push_async_callback(local.drain)
        try:
            await local.start()
            if member:
                await member.settle()
        except BaseException:
            local.turn_unready(settings.drain_timeout_s)
            raise
        stack.callback(asyncio.create_task(control.poll_repository()).cancel)
        yield Daemon(local, http, grpc, page)
        local.turn_unready(settings.shutdown_delay_s + settings.drain_timeout_s)
        if member:
            member.withdraw()
        await asyncio.sleep(settings.shutdown_delay_s)
        if settings.shutdown_delay_s:  # Then a load balancer sends new connections elsewhere.
            await outlast_connections(
                grpc, settings.connection_limits, settings.drain_timeout_s / 2
            )


def _probes(local: LocalServer) -> Probes:
    """The metrics port answers these too, as the kubelet has no client certificate.

    They go through the event loop, so a daemon whose loop is stuck does not look alive.
    """
    loop = asyncio.get_running_loop()

    def on_the_loop(check: Callable[[], bool]) -> bool:
        result = Future[bool]()  # A task would take three passes of the loop, and this takes one.
        loop.call_soon_threadsafe(lambda: result.set_result(check()))
        try:
            return result.result(_PROBE_TIMEOUT_S)
        except TimeoutError:
            return False

    return {
        "/v2/health/live": lambda: on_the_loop(lambda: True),
        "/v2/health/ready": lambda: on_the_loop(lambda: local.ready),
    }
