"""The kubelet's vocabulary, loaded from deviceplugin.proto's descriptors."""

from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

from deviceplugin.descriptors import Descriptors

API_VERSION = "v1beta1"
KUBELET_SOCKET = "kubelet.sock"
PLUGIN_SOCKET = "stc-{}.sock"
PLUGIN_SERVICE = f"{API_VERSION}.DevicePlugin"
OPTIONS_METHOD = f"/{PLUGIN_SERVICE}/GetDevicePluginOptions"
REGISTER_METHOD = f"/{API_VERSION}.Registration/Register"
HEALTHY = "Healthy"
UNHEALTHY = "Unhealthy"
CHANNEL_OPTIONS = (
    # Otherwise grpcio sends the escaped path, which some servers refuse as an authority.
    ("grpc.default_authority", "localhost"),
    # Otherwise a new channel inherits the last one's back-off, which grows to two minutes.
    ("grpc.use_local_subchannel_pool", 1),
)

_descriptors = Descriptors(files("deviceplugin") / "deviceplugin.binpb")
_message = _descriptors.message

DESCRIPTORS = _descriptors.file_set
AllocateRequest = _message("AllocateRequest")
AllocateResponse = _message("AllocateResponse")
DevicePluginOptions = _message("DevicePluginOptions")
Empty = _message("Empty")
ListAndWatchResponse = _message("ListAndWatchResponse")
Mount = _message("Mount")
PreferredAllocationRequest = _message("PreferredAllocationRequest")
PreferredAllocationResponse = _message("PreferredAllocationResponse")
RegisterRequest = _message("RegisterRequest")


def address(socket: Path) -> str:
    """gRPC's name for a Unix socket."""
    return f"unix:{quote(str(socket))}"
