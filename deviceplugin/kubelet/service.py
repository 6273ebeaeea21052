"""The calls that the kubelet makes. They are answered from the inventory's snapshot."""

import logging
from collections.abc import AsyncIterator
from typing import Any

import grpc

from deviceplugin.config import Placement
from deviceplugin.inventory.devices import Device, Inventory
from deviceplugin.inventory.mounts import CONTAINER_ENV
from deviceplugin.inventory.placement import prefer
from deviceplugin.kubelet import protocol
from deviceplugin.resources import Mode
from npu.errors import DeviceError

logger = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]


class PluginService:
    """The DevicePlugin service of one resource, for the life of one registration."""

    def __init__(self, inventory: Inventory, mode: Mode, placement: Placement) -> None:
        self.ever_watched = False
        self._inventory = inventory
        self._mode = mode
        self._placement = placement
        self._watchers = 0

    @property
    def abandoned(self) -> bool:
        """Whether the device stream has ended. The kubelet never opens it again by itself."""
        return self.ever_watched and not self._watchers

    def handler(self) -> grpc.GenericRpcHandler:
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for name, kind, answer in (
            ("GetDevicePluginOptions", unary, self._get_options),
            ("ListAndWatch", stream, self._list_and_watch),
            ("GetPreferredAllocation", unary, self._get_preferred_allocation),
            ("Allocate", unary, self._allocate),
        ):
            each = protocol.PLUGIN_METHODS[name]
            methods[name] = kind(answer, each.request.FromString, each.response.SerializeToString)
        return grpc.method_handlers_generic_handler(protocol.PLUGIN_SERVICE, methods)

    def _devices(self) -> list[Device]:
        return [device for device in self._inventory.devices if device.mode is self._mode]

    async def _get_options(self, request: Any, context: Context) -> Any:
        return protocol.DevicePluginOptions(get_preferred_allocation_available=True)

    async def _list_and_watch(self, request: Any, context: Context) -> AsyncIterator[Any]:
        self.ever_watched = True
        self._watchers += 1
        try:
            sent = None
            async for _ in self._inventory.watch():
                listing = protocol.ListAndWatchResponse(devices=map(_listed, self._devices()))
                # Every message makes the kubelet write a checkpoint, so a new reason sends none.
                if listing != sent:
                    yield listing
                    sent = listing
        finally:
            self._watchers -= 1

    async def _get_preferred_allocation(self, request: Any, context: Context) -> Any:
        """This never fails, since an error would reject the pod."""
        cards = {device.id: device.card for device in self._devices() if not device.problem}
        response = protocol.PreferredAllocationResponse()
        for container in request.container_requests:
            chosen = prefer(
                self._placement,
                cards,
                container.available_deviceIDs,
                container.must_include_deviceIDs,
                container.allocation_size,
            )
            response.container_responses.add(deviceIDs=chosen)
        return response

    async def _allocate(self, request: Any, context: Context) -> Any:
        known = {device.id: device for device in self._devices()}
        response = protocol.AllocateResponse()
        for container in request.container_requests:
            wanted = sorted(set(container.devices_ids))
            for name in wanted:
                if name not in known:
                    await _refuse(context, grpc.StatusCode.INVALID_ARGUMENT, f"no device {name!r}")
                if problem := known[name].problem:
                    reason = f"{name} is unhealthy: {problem}"
                    await _refuse(context, grpc.StatusCode.FAILED_PRECONDITION, reason)
            npc_clusters = [each for name in wanted for each in known[name].npc_clusters]
            try:
                await self._inventory.hand_over(npc_clusters)
            except DeviceError as error:
                await _refuse(context, grpc.StatusCode.FAILED_PRECONDITION, str(error))
            mounts = map(vars, self._inventory.mounts(npc_clusters))
            response.container_responses.add(envs=CONTAINER_ENV, mounts=mounts)
            logger.info("allocated %s", ", ".join(wanted))
        return response


def _listed(device: Device) -> dict[str, str]:
    return {"ID": device.id, "health": protocol.UNHEALTHY if device.problem else protocol.HEALTHY}


async def _refuse(context: Context, code: grpc.StatusCode, reason: str) -> None:
    logger.warning("refused an allocation: %s", reason)
    await context.abort(code, reason)
