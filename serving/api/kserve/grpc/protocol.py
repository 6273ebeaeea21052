"""The methods and messages of inference.proto, loaded into a descriptor pool of their own.

Generated code would register the package `inference` globally. tritonclient does so too, and
protobuf refuses the second, so the two could not share a process.
"""

from dataclasses import dataclass
from importlib.resources import files
from typing import Any, TypeAlias

from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2

from daemonkit.descriptors import Descriptors
from npu.errors import InputError

# The classes are made at run time, so a type checker cannot know their fields.
Message: TypeAlias = Any


@dataclass(frozen=True)
class Method:
    path: str
    request: type[Message]
    response: type[Message]


def parse(kind: type[Message], data: bytes) -> Message:
    """Left to gRPC, a message that does not parse would count as the daemon's fault."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InputError(f"the request is not a {kind.__name__}") from None


_SCHEMA = Descriptors(files(__package__) / "inference.binpb")
POOL = _SCHEMA.pool
POOL.AddSerializedFile(health_pb2.DESCRIPTOR.serialized_pb)  # For reflection to describe.
SERVICE = _SCHEMA.file.services_by_name["GRPCInferenceService"]

METHODS = {
    method.name: Method(
        path=f"/{SERVICE.full_name}/{method.name}",
        request=GetMessageClass(method.input_type),
        response=GetMessageClass(method.output_type),
    )
    for method in SERVICE.methods
}
INFER = METHODS["ModelInfer"]
