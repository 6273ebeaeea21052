"""The calls that the kubelet makes. Each is answered from the inventory's snapshot, in memory."""

import logging
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Any

import grpc

from deviceplugin import protocol
from deviceplugin.inventory import Device, Inventory
from npu.hardware.node import HOLDERS_FOLDER, NODE_STATE_DIR, cluster_folder
from npu.hardware.visibility import STATE_DIR_VARIABLE

logger = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]


class PluginService:
    """The DevicePlugin service, for the life of one registration."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._ever_watched = False
        self._watchers = 0

    @property
    def abandoned(self) -> bool:
        """Whether the device stream has ended. The kubelet never opens it again by itself."""
        return self._ever_watched and not self._watchers

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(
                self._get_options,
                protocol.Empty.FromString,
                protocol.DevicePluginOptions.SerializeToString,
            ),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(
                self._list_and_watch,
                protocol.Empty.FromString,
                protocol.ListAndWatchResponse.SerializeToString,
            ),
            "Allocate": grpc.unary_unary_rpc_method_handler(
                self._allocate,
                protocol.AllocateRequest.FromString,
                protocol.AllocateResponse.SerializeToString,
            ),
        }
        return grpc.method_handlers_generic_handler(protocol.PLUGIN_SERVICE, methods)

    async def _get_options(self, request: Any, context: Context) -> Any:
        return protocol.DevicePluginOptions()

    async def _list_and_watch(self, request: Any, context: Context) -> AsyncIterator[Any]:
        self._ever_watched = True
        self._watchers += 1
        try:
            sent = None
            async for devices in self._inventory.watch():
                listing = protocol.ListAndWatchResponse(devices=map(_listed, devices))
                # Every message makes the kubelet write a checkpoint, and a new reason is no news.
                if listing != sent:
                    yield listing
                    sent = listing
        finally:
            self._watchers -= 1

    async def _allocate(self, request: Any, context: Context) -> Any:
        known = {device.id: device for device in self._inventory.devices}
        response = protocol.AllocateResponse()
        for container in request.container_requests:
            wanted = sorted(set(container.devices_ids))
            for name in wanted:
                if name not in known:
                    await _refuse(context, grpc.StatusCode.INVALID_ARGUMENT, f"no device {name!r}")
                if problem := known[name].problem:
                    reason = f"{name} is unhealthy: {problem}"
                    await _refuse(context, grpc.StatusCode.FAILED_PRECONDITION, reason)
            response.container_responses.add(
                envs={STATE_DIR_VARIABLE: str(NODE_STATE_DIR)},
                mounts=_mounts(self._inventory.state_dir, (known[name] for name in wanted)),
            )
            logger.info("allocated %s", ", ".join(wanted))
        return response


def _listed(device: Device) -> dict[str, str]:
    return {"ID": device.id, "health": protocol.UNHEALTHY if device.problem else protocol.HEALTHY}


def _mounts(state_dir: Path, devices: Iterable[Device]) -> list[dict[str, object]]:
    """For each cluster: its folder read-only, and over that its holders' folder, writable."""
    return [
        {
            "container_path": str(cluster_folder(NODE_STATE_DIR, cluster_id) / part),
            "host_path": str(cluster_folder(state_dir, cluster_id) / part),
            "read_only": read_only,
        }
        for device in devices
        for cluster_id in device.clusters
        for part, read_only in ((".", True), (HOLDERS_FOLDER, False))
    ]


async def _refuse(context: Context, code: grpc.StatusCode, reason: str) -> None:
    logger.warning("refused an allocation: %s", reason)
    await context.abort(code, reason)
