"""The kubelet's vocabulary, loaded from deviceplugin.proto's descriptors.

Generated Python would tie the package to one protobuf release, and would put its names in the
global pool, where they can clash with another package's.
"""

from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import quote

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

API_VERSION = "v1beta1"
KUBELET_SOCKET = "kubelet.sock"
PLUGIN_SERVICE = f"{API_VERSION}.DevicePlugin"
REGISTER_METHOD = f"/{API_VERSION}.Registration/Register"
HEALTHY = "Healthy"
UNHEALTHY = "Unhealthy"

DESCRIPTORS = descriptor_pb2.FileDescriptorSet.FromString(
    files("deviceplugin").joinpath("deviceplugin.binpb").read_bytes()
)
_pool = descriptor_pool.DescriptorPool()
_pool.Add(DESCRIPTORS.file[0])


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"{API_VERSION}.{name}"))


AllocateRequest = _message("AllocateRequest")
AllocateResponse = _message("AllocateResponse")
DevicePluginOptions = _message("DevicePluginOptions")
Empty = _message("Empty")
ListAndWatchResponse = _message("ListAndWatchResponse")
RegisterRequest = _message("RegisterRequest")


def address(socket: Path) -> str:
    """gRPC's name for a Unix socket."""
    return f"unix:{quote(str(socket))}"
