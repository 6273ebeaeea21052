"""Messages and gRPC methods from the descriptor set that `make protos` makes of a .proto file.

Generated Python would tie the package to one protobuf release, and would put its names in the
global pool, where they can clash with another package's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources.abc import Traversable
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.message_factory import GetMessageClass


@dataclass(frozen=True)
class Method:
    path: str
    request: Any
    response: Any

    def stub(self, channel: grpc.Channel | grpc.aio.Channel) -> Callable[..., Any]:
        """The function that makes this unary call."""
        codec = self.request.SerializeToString, self.response.FromString
        return channel.unary_unary(self.path, *codec)


class Descriptors:
    """A .proto file and those that it imports, in a pool of their own."""

    def __init__(self, compiled: Traversable) -> None:
        self.file_set = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes())
        self.pool = descriptor_pool.DescriptorPool()
        for source in self.file_set.file:  # Imports come first.
            self.pool.Add(source)
        self.file: FileDescriptor = self.pool.FindFileByName(self.file_set.file[-1].name)

    def message(self, name: str) -> Any:
        """The class of a message, by its name within the file's package."""
        return GetMessageClass(self.file.message_types_by_name[name])

    def methods(self, service: str) -> dict[str, Method]:
        return {
            each.name: Method(
                f"/{self.file.package}.{service}/{each.name}",
                GetMessageClass(each.input_type),
                GetMessageClass(each.output_type),
            )
            for each in self.file.services_by_name[service].methods
        }
