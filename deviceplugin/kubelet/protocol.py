"""The messages of the device plugin API, loaded from deviceplugin.proto's descriptors."""

from importlib.resources import files

from daemonkit.descriptors import Descriptors

API_VERSION = "v1beta1"
PLUGIN_SERVICE = f"{API_VERSION}.DevicePlugin"
HEALTHY = "Healthy"
UNHEALTHY = "Unhealthy"

_descriptors = Descriptors(files(__package__) / "deviceplugin.binpb")
_message = _descriptors.message

DESCRIPTORS = _descriptors.file_set
PLUGIN_METHODS = _descriptors.methods("DevicePlugin")
REGISTER = _descriptors.methods("Registration")["Register"]

AllocateRequest = _message("AllocateRequest")
AllocateResponse = _message("AllocateResponse")
DevicePluginOptions = _message("DevicePluginOptions")
Empty = _message("Empty")
ListAndWatchResponse = _message("ListAndWatchResponse")
PreferredAllocationRequest = _message("PreferredAllocationRequest")
PreferredAllocationResponse = _message("PreferredAllocationResponse")
RegisterRequest = _message("RegisterRequest")
