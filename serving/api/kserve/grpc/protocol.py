"""The calls and messages of inference.proto, loaded into a descriptor pool of their own.

Generated code would register the package `inference` globally. tritonclient does so too, and
protobuf refuses the second, so the two could not share a process.
"""

from dataclasses import dataclass
from importlib.resources import files
from typing import Any, TypeAlias

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2

from npu.errors import InputError

# The classes are made at run time, so a type checker cannot know their fields.
Message: TypeAlias = Any

# What a message's constructor takes, with a nested message as another dictionary.
Fields: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Call:
    path: str
    request: type[Message]
    response: type[Message]


def parse(kind: type[Message], data: bytes) -> Message:
    """Left to gRPC, a message that does not parse would count as the daemon's fault."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InputError(f"the request is not a {kind.__name__}") from None


def _load_pool() -> DescriptorPool:
    serialized = files(__package__).joinpath("inference.binpb").read_bytes()
    pool = DescriptorPool()
    for file in FileDescriptorSet.FromString(serialized).file:
        pool.Add(file)
    pool.AddSerializedFile(health_pb2.DESCRIPTOR.serialized_pb)  # For reflection to describe.
    return pool


POOL = _load_pool()
SERVICE = POOL.FindServiceByName("inference.GRPCInferenceService")

CALLS = {
    method.name: Call(
        path=f"/{SERVICE.full_name}/{method.name}",
        request=GetMessageClass(method.input_type),
        response=GetMessageClass(method.output_type),
    )
    for method in SERVICE.methods
}
