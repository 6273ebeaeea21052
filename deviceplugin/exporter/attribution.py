"""Which containers have which NPC clusters, according to the kubelet's pod-resources API.

A scrape never waits for the kubelet: it takes the latest answer, unless that has grown stale.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import grpc

from daemonkit.backoff import Backoff
from daemonkit.descriptors import Descriptors
from deviceplugin.inventory.device_ids import npc_clusters_of
from deviceplugin.kubelet.sockets import CHANNEL_OPTIONS, KUBELET_SOCKET, address
from deviceplugin.resources import Mode
from npu.errors import quoted
from npu.hardware.ids import ClusterId
from npu.hardware.spec import MIB

logger = logging.getLogger(__name__)

POD_RESOURCES = Descriptors(files("deviceplugin.exporter") / "podresources.binpb")
POLL_INTERVAL_S = 5.0
MAX_BACKOFF_S = 30.0
STALE_AFTER_S = 60.0
# The reply lists every pod's CPUs, memory and devices, and has outgrown gRPC's default of 4 MiB.
MAX_REPLY_BYTES = 16 * MIB

_CALL_TIMEOUT_S = 10.0
_LIST = POD_RESOURCES.methods("PodResourcesLister")["List"]


@dataclass(frozen=True, order=True)
class Allocation:
    npc_cluster: ClusterId
    resource: str
    namespace: str
    pod: str
    container: str


@dataclass(frozen=True)
class Attribution:
    """`age_s` is the time since the kubelet's last answer, and None before its first."""

    allocations: frozenset[Allocation]
    age_s: float | None
    failing: bool


class PodResourcesPoller:
    """One thread polls, and any thread may call `latest`."""

    def __init__(self, folder: Path, resource_prefix: str, clock: Callable[[], float]) -> None:
        self._socket = folder / KUBELET_SOCKET
        self._resources = {mode.resource(resource_prefix) for mode in Mode}
        self._clock = clock
        self._answer: tuple[frozenset[Allocation], float] | None = None
        self._backoff = Backoff(2 * POLL_INTERVAL_S, MAX_BACKOFF_S)
        self._failing = False

    def poll(self) -> float:
        """Ask the kubelet once, and return the seconds to wait before asking again."""
        try:
            reply = self._list()
        except grpc.RpcError as error:
            if not self._failing:
                logger.warning(
                    "cannot ask %s which pods hold the cards, and will keep trying: %s %s",
                    *(self._socket, error.code().name, quoted(error.details())),
                )
            self._failing = True
            # All of a node's callers share the kubelet's rate limit, so a refusal slows us down.
            return self._backoff.next_s()
        self._answer = (self._allocations(reply), self._clock())
        if self._failing:
            logger.info("%s answers again", self._socket)
        self._failing = False
        self._backoff.reset()
        return POLL_INTERVAL_S

    def latest(self) -> Attribution:
        failing = self._failing
        if self._answer is None:
            return Attribution(frozenset(), None, failing)
        allocations, answered_s = self._answer
        age_s = self._clock() - answered_s
        return Attribution(allocations if age_s <= STALE_AFTER_S else frozenset(), age_s, failing)

    def _list(self) -> Any:
        # A channel for each call finds a restarted kubelet's new socket with no back-off but ours.
        options = [*CHANNEL_OPTIONS, ("grpc.max_receive_message_length", MAX_REPLY_BYTES)]
        with grpc.insecure_channel(address(self._socket), options) as channel:
            return _LIST.stub(channel)(_LIST.request(), timeout=_CALL_TIMEOUT_S)

    def _allocations(self, reply: Any) -> frozenset[Allocation]:
        return frozenset(
            Allocation(npc_cluster, devices.resource_name, pod.namespace, pod.name, container.name)
            for pod in reply.pod_resources
            for container in pod.containers
            for devices in container.devices
            if devices.resource_name in self._resources
            for device_id in devices.device_ids
            for npc_cluster in npc_clusters_of(device_id) or ()
        )
