"""Server reflection, which lets grpcurl call the daemon without a .proto file."""

from grpc_reflection.v1alpha.reflection import ReflectionServicer
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from serving.api.kserve.grpc.health import HEALTH_SERVICE
from serving.api.kserve.grpc.protocol import POOL, SERVICE, parse

# The two versions differ only in name, so the same messages serve both.
REFLECTION_SERVICES = (
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
)

_SERVICER = ReflectionServicer([SERVICE.full_name, HEALTH_SERVICE], POOL)


async def reflect(data: bytes) -> bytes:
    request = parse(ServerReflectionRequest, data)
    (response,) = _SERVICER.ServerReflectionInfo(iter([request]), None)
    serialized: bytes = response.SerializeToString()
    return serialized
