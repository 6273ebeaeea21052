"""`stc exporter`: its flags, environment and signals."""

import os
import signal
import time
from contextlib import suppress
from typing import Annotated

import typer

from deviceplugin.kubelet.sockets import DEVICE_PLUGIN_DIR, POD_RESOURCES_DIR, REGISTRY_DIR
from deviceplugin.options import (
    KubeletDir,
    PodResourcesDir,
    RegistryDir,
    ResourcePrefix,
    checked_prefix,
)
from deviceplugin.resources import DEFAULT_PREFIX
from npu.hardware.access.visibility import configured_state_dir
from npu.hardware.state.node import NODE_STATE_DIR


def exporter(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 9836,
    host: Annotated[
        str, typer.Option(help="The address to listen on; '*' is all, IPv4 and IPv6.")
    ] = "127.0.0.1",
    pod_resources_dir: PodResourcesDir = POD_RESOURCES_DIR,
    kubelet_dir: KubeletDir = DEVICE_PLUGIN_DIR,
    registry_dir: RegistryDir = REGISTRY_DIR,
    resource_prefix: ResourcePrefix = DEFAULT_PREFIX,
) -> None:
    """Serve Prometheus metrics of this node's cards, and of which pods hold them."""
    from prometheus_client import CollectorRegistry

    from daemonkit.address import free_address
    from daemonkit.logs import log_as_json
    from daemonkit.metrics_server import metrics_server
    from deviceplugin.exporter.attribution import PodResourcesPoller
    from deviceplugin.exporter.collector import NodeCollector

    prefix = checked_prefix(resource_prefix)
    log_as_json("info")
    state_dir = configured_state_dir(os.environ) or NODE_STATE_DIR
    poller = PodResourcesPoller(pod_resources_dir.absolute(), prefix, time.monotonic)
    # Without auto_describe, a scrape that filters by `name[]` gets nothing.
    registry = CollectorRegistry(auto_describe=True)
    registry.register(NodeCollector(state_dir, kubelet_dir, registry_dir, poller.latest))
    # Restarting the exporter mends neither a card nor the kubelet, so neither fails the probe.
    server = metrics_server(free_address(host, port), registry, {"/healthz": lambda: True})
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Polling has the main thread, so that it cannot die and leave the listener serving old answers.
    with suppress(KeyboardInterrupt), server as address:
        print(f"metrics  http://{address}/metrics", flush=True)
        while True:
            time.sleep(poller.poll())
