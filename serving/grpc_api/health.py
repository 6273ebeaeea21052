"""grpc.health.v1, which Kubernetes' gRPC probes call."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from serving.core import Core
from serving.grpc_api.protocol import SERVICE, Message

_WATCH_INTERVAL_S = 0.2


class HealthService:
    """The empty name and the inference service's own mean readiness; `liveness` is always up."""

    def __init__(self, core: Core, closing: asyncio.Event) -> None:
        self._core = core
        self._closing = closing

    def _status(self, service: str) -> Any:
        if service not in ("", SERVICE.full_name, "liveness"):
            return HealthCheckResponse.SERVICE_UNKNOWN
        serving = service == "liveness" or self._core.ready
        return HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING

    async def Check(self, request: Message, context: Any) -> Message:  # noqa: N802
        status = self._status(request.service)
        if status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return HealthCheckResponse(status=status)

    async def Watch(self, request: Message, _: Any) -> AsyncIterator[Message]:  # noqa: N802
        sent = None
        while not self._closing.is_set():
            if (status := self._status(request.service)) != sent:
                yield HealthCheckResponse(status=(sent := status))
            await asyncio.sleep(_WATCH_INTERVAL_S)
