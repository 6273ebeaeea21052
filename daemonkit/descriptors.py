"""Message classes from the descriptor set that `make protos` compiles from a .proto file.

Generated Python would tie the package to one protobuf release, and would put its names in the
global pool, where they can clash with another package's.
"""

from importlib.resources.abc import Traversable
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FileDescriptor


class Descriptors:
    """One self-contained .proto file, in a pool of its own."""

    def __init__(self, compiled: Traversable) -> None:
        self.file_set = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes())
        (source,) = self.file_set.file
        self.pool = descriptor_pool.DescriptorPool()
        self.pool.Add(source)
        self.file: FileDescriptor = self.pool.FindFileByName(source.name)

    def message(self, name: str) -> Any:
        """The class of a message, by its name within the file's package."""
        descriptor = self.pool.FindMessageTypeByName(f"{self.file.package}.{name}")
        return message_factory.GetMessageClass(descriptor)
