"""The methods and messages of inference.proto, loaded into a descriptor pool of their own.

Generated code would register the package `inference` globally. tritonclient does so too, and
protobuf refuses the second, so the two could not share a process.
"""

from importlib.resources import files
from typing import Any, TypeAlias

from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2

from daemonkit.descriptors import Descriptors
from npu.errors import InputError

# The classes are made at run time, so a type checker cannot know their fields.
Message: TypeAlias = Any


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
METHODS = _SCHEMA.methods(SERVICE.name)
INFER, STREAM_INFER = METHODS["ModelInfer"], METHODS["ModelStreamInfer"]
TENSOR_CONTENTS = _SCHEMA.message("InferTensorContents")
