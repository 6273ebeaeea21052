"""A client of the kubelet's pod-resources API, which says which containers have which devices."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import grpc

from daemonkit.descriptors import Descriptors
from deviceplugin.inventory.allocations import Allocation
from deviceplugin.inventory.device_ids import npc_clusters_of
from deviceplugin.kubelet.sockets import CHANNEL_OPTIONS, KUBELET_SOCKET, address
from npu.errors import quoted
from npu.hardware.spec import MIB

logger = logging.getLogger(__name__)

POD_RESOURCES = Descriptors(files(__package__) / "podresources.binpb")
# The reply lists every pod's CPUs, memory and devices, and has outgrown gRPC's default of 4 MiB.
MAX_REPLY_BYTES = 16 * MIB
KUBELET_STARTUP_S = 60.0

_CALL_TIMEOUT_S = 5.0
_LIST = POD_RESOURCES.methods("PodResourcesLister")["List"]


class PodResources:
    """Any thread may ask. A failure is logged once, until the kubelet answers again."""

    def __init__(self, folder: Path) -> None:
        self._socket = folder / KUBELET_SOCKET
        self._failing = False

    def allocations(self) -> frozenset[Allocation] | None:
        """Those of every resource whose device ids look like ours, or None without an answer."""
        reply = self._list()
        if reply is None or (not reply.pod_resources and self._kubelet_is_starting()):
            return None
        return frozenset(
            Allocation(npc_cluster, resource, pod.namespace, pod.name, container.name)
            for pod in reply.pod_resources
            for container in pod.containers
            for resource, device_id in _devices(container)
            for npc_cluster in npc_clusters_of(device_id) or ()
        )

    def _kubelet_is_starting(self) -> bool:
        """It lists no pod until the API server has sent them, though their containers run on."""
        with suppress(OSError):
            return abs(time.time() - self._socket.stat().st_mtime) < KUBELET_STARTUP_S
        return True

    def _list(self) -> Any:
        # A channel for each call finds a restarted kubelet's new socket with no back-off but ours.
        options = [*CHANNEL_OPTIONS, ("grpc.max_receive_message_length", MAX_REPLY_BYTES)]
        try:
            with grpc.insecure_channel(address(self._socket), options) as channel:
                reply = _LIST.stub(channel)(_LIST.request(), timeout=_CALL_TIMEOUT_S)
        except grpc.RpcError as error:
            if not self._failing:
                logger.warning(
                    "cannot ask %s which pods hold the cards, and will keep trying: %s %s",
                    *(self._socket, error.code().name, quoted(error.details())),
                )
            self._failing = True
            return None
        if self._failing:
            logger.info("%s answers again", self._socket)
        self._failing = False
        return reply


def _devices(container: Any) -> Iterator[tuple[str, str]]:
    """Each device's resource or DRA driver, and its id."""
    for devices in container.devices:
        for device_id in devices.device_ids:
            yield devices.resource_name, device_id
    for claim in container.dynamic_resources:
        for device in claim.claim_resources:
            yield device.driver_name, device.device_name
