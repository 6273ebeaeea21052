"""Message classes from the descriptor set that `make protos` compiles from a .proto file.

Generated Python would tie the package to one protobuf release, and would put its names in the
global pool, where they can clash with another package's.
"""

from importlib.resources.abc import Traversable
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


class Descriptors:
    """One self-contained .proto file, in a pool of its own."""

    def __init__(self, compiled: Traversable) -> None:
        self.file_set = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes())
        (file,) = self.file_set.file
        self._package = file.package
        self._pool = descriptor_pool.DescriptorPool()
        self._pool.Add(file)

    def message(self, name: str) -> Any:
        descriptor = self._pool.FindMessageTypeByName(f"{self._package}.{name}")
        return message_factory.GetMessageClass(descriptor)
