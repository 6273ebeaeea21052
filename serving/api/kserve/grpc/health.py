"""grpc.health.v1, which Kubernetes' gRPC probes call."""

import asyncio
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from daemonkit.descriptors import Method
from serving.api.kserve.grpc.call import GrpcCall, Rpc
from serving.api.kserve.grpc.protocol import SERVICE
from serving.api.kserve.responses import Fields
from serving.dataplane.local import LocalServer
from serving.errors import UnknownModelError

HEALTH_SERVICE = "grpc.health.v1.Health"
# `Watch` has the same messages.
CHECK = Method(f"/{HEALTH_SERVICE}/Check", HealthCheckRequest, HealthCheckResponse)

_WATCH_INTERVAL_S = 0.2


async def check(server: LocalServer, call: GrpcCall) -> Fields:
    if (status := _status(server, call)) == HealthCheckResponse.SERVICE_UNKNOWN:
        raise UnknownModelError("unknown service")
    return {"status": status}


async def watch(rpc: Rpc, closing: asyncio.Event, server: LocalServer, call: GrpcCall) -> None:
    sent = None
    while not closing.is_set():
        if (status := _status(server, call)) != sent:
            await rpc.write(HealthCheckResponse(status=(sent := status)).SerializeToString())
        await asyncio.sleep(_WATCH_INTERVAL_S)


def _status(server: LocalServer, call: GrpcCall) -> Any:
    """The empty name and the inference service's own mean readiness; `liveness` is always up."""
    if (service := call.message.service) not in ("", SERVICE.full_name, "liveness"):
        return HealthCheckResponse.SERVICE_UNKNOWN
    serving = service == "liveness" or server.ready
    return HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING
