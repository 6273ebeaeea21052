"""The calls that the kubelet makes to a DRA driver."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc

from deviceplugin.dra import protocol
from deviceplugin.dra.allocations import Allocations
from deviceplugin.dra.cdi import CdiFiles
from deviceplugin.dra.claims import Claim, PreparedClaims
from deviceplugin.inventory.devices import Inventory
from deviceplugin.resources import Mode
from npu.errors import DeviceError, NpuError, quoted

logger = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

_REPEAT_HEALTH_S = 10  # The kubelet takes a device's health as unknown after 30 s of silence.
_MAX_MESSAGE_CHARACTERS = 1024


class DriverService:
    """An error of one claim goes in its own entry, since a gRPC error would fail them all."""

    def __init__(
        self,
        driver: str,
        node: str,
        inventory: Inventory,
        allocations: Allocations,
        claims: PreparedClaims,
        cdi: CdiFiles,
    ) -> None:
        self._driver, self._node, self._inventory = driver, node, inventory
        self._allocations, self._claims, self._cdi = allocations, claims, cdi

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        handlers = []
        for method, kind, answer in (
            (protocol.GET_INFO, unary, self._get_info),
            (protocol.NOTIFY_STATUS, unary, self._note_status),
            (protocol.PREPARE, unary, self._prepare),
            (protocol.UNPREPARE, unary, self._unprepare),
            (protocol.WATCH_HEALTH, stream, self._watch_health),
        ):
            _, service, name = method.path.split("/")
            handler = kind(answer, method.request.FromString, method.response.SerializeToString)
            handlers.append(grpc.method_handlers_generic_handler(service, {name: handler}))
        return handlers

    async def _get_info(self, request: Any, context: Context) -> Any:
        return protocol.GET_INFO.response(
            type=protocol.PLUGIN_TYPE,
            name=self._driver,
            supported_versions=protocol.SUPPORTED_VERSIONS,
        )

    async def _note_status(self, request: Any, context: Context) -> Any:
        if request.plugin_registered:
            logger.info("registered %s with the kubelet", self._driver)
        else:  # The kubelet tries again by itself.
            logger.error("the kubelet refused %s: %s", self._driver, request.error)
        return protocol.NOTIFY_STATUS.response()

    async def _prepare(self, request: Any, context: Context) -> Any:
        response = protocol.PREPARE.response()
        for named in request.claims:
            entry = response.claims[named.uid]
            try:
                claim = await self._prepared(named)
            except NpuError as error:
                logger.warning("cannot prepare claim %s/%s: %s", named.namespace, named.name, error)
                entry.error = str(error)
                continue
            for device in claim.devices:
                entry.devices.add(
                    request_names=[device.request],
                    pool_name=self._node,
                    device_name=device.id,
                    cdi_device_ids=[self._cdi.device_name(claim.uid, device.id)],
                )
        return response

    async def _prepared(self, named: Any) -> Claim:
        """The claim is read each time: under the same UID, it may have other devices by now."""
        await self._allocations.check_runtime()
        claim = await self._allocations.read(named.namespace, named.name, named.uid)
        if claim is None:
            raise DeviceError(
                f"claim {quoted(named.name)} was deleted, or has no device of node {self._node}; "
                "delete the pod"
            )
        # A call that the kubelet gives up must not leave the records half written.
        await asyncio.shield(self._claims.prepare(claim))
        return claim

    async def _unprepare(self, request: Any, context: Context) -> Any:
        response = protocol.UNPREPARE.response()
        for named in request.claims:
            entry = response.claims[named.uid]
            try:
                await asyncio.shield(self._claims.unprepare(named.uid))
            except NpuError as error:
                logger.warning("cannot unprepare %s/%s: %s", named.namespace, named.name, error)
                entry.error = str(error)
        return response

    async def _watch_health(self, request: Any, context: Context) -> AsyncIterator[Any]:
        while True:
            changed = self._inventory.next_change()
            yield self._health()
            with suppress(TimeoutError):
                async with asyncio.timeout(_REPEAT_HEALTH_S):
                    await changed.wait()

    def _health(self) -> Any:
        now_s = int(time.time())
        response = protocol.WATCH_HEALTH.response()
        for device in self._inventory.devices:
            if device.mode is Mode.DRA:
                problem = device.problem if device.is_dead else None
                response.devices.add(
                    device={"pool_name": self._node, "device_name": device.id},
                    health="UNHEALTHY" if problem else "HEALTHY",
                    last_updated_time=now_s,
                    message=(problem or "")[:_MAX_MESSAGE_CHARACTERS],
                )
        return response
