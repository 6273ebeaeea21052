"""The three services that the kubelet calls on a DRA driver, from their .proto descriptors."""

from importlib.resources import files

from daemonkit.descriptors import Descriptors, Method

PLUGIN_TYPE = "DRAPlugin"
SUPPORTED_VERSIONS = ("v1.DRAPlugin", "v1alpha1.DRAResourceHealth")


def _methods(file: str, service: str) -> dict[str, Method]:
    return Descriptors(files(__package__) / f"{file}.binpb").methods(service)


GET_INFO, NOTIFY_STATUS = _methods("registration", "Registration").values()
PREPARE, UNPREPARE = _methods("dra", "DRAPlugin").values()
(WATCH_HEALTH,) = _methods("health", "DRAResourceHealth").values()
