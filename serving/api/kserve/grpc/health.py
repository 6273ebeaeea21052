"""grpc.health.v1, which Kubernetes' gRPC probes call."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from serving.api.kserve.grpc.protocol import SERVICE, Message
from serving.dataplane.plane import DataPlane

HEALTH_SERVICE = "grpc.health.v1.Health"

_WATCH_INTERVAL_S = 0.2


class HealthService:
    """The empty name and the inference service's own mean readiness; `liveness` is always up."""

    def __init__(self, plane: DataPlane, closing: asyncio.Event) -> None:
        self._plane = plane
        self._closing = closing

    def handler(self) -> grpc.GenericRpcHandler:
        """Not the generated one, which demands every method of the version that is installed."""
        codec = HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *codec),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *codec),
        }
        return grpc.method_handlers_generic_handler(HEALTH_SERVICE, methods)

    def _status(self, service: str) -> Any:
        if service not in ("", SERVICE.full_name, "liveness"):
            return HealthCheckResponse.SERVICE_UNKNOWN
        serving = service == "liveness" or self._plane.ready
        return HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING

    async def _check(self, request: Message, context: Any) -> Message:
        status = self._status(request.service)
        if status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return HealthCheckResponse(status=status)

    async def _watch(self, request: Message, _: Any) -> AsyncIterator[Message]:
        sent = None
        while not self._closing.is_set():
            if (status := self._status(request.service)) != sent:
                yield HealthCheckResponse(status=(sent := status))
            await asyncio.sleep(_WATCH_INTERVAL_S)
