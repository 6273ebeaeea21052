"""The Unix sockets of the kubelet and of the plugin: their names, and reaching them."""

import os
import socket
from pathlib import Path
from urllib.parse import quote

DEVICE_PLUGIN_DIR = Path("/var/lib/kubelet/device-plugins")
POD_RESOURCES_DIR = Path("/var/lib/kubelet/pod-resources")
REGISTRY_DIR = Path("/var/lib/kubelet/plugins_registry")
KUBELET_SOCKET = "kubelet.sock"
DRA_SOCKET = "stc-dra.sock"  # In the registry folder.
CHANNEL_OPTIONS = (
    # Otherwise grpcio sends the escaped path, which some servers refuse as an authority.
    ("grpc.default_authority", "localhost"),
    # Otherwise a new channel inherits the last one's back-off, which grows to two minutes.
    ("grpc.use_local_subchannel_pool", 1),
)

_PLUGIN_SOCKET = "stc-{}.sock"


def address(path: Path) -> str:
    """gRPC's name for a Unix socket."""
    return f"unix:{quote(str(path))}"


def fresh_plugin_socket(kubelet_dir: Path) -> Path:
    """A kubelet refuses a path that it thinks is still connected, so none is used twice."""
    return kubelet_dir / _PLUGIN_SOCKET.format(os.urandom(4).hex())


def plugin_sockets(kubelet_dir: Path) -> list[Path]:
    """Stale ones too. Raises OSError if the folder cannot be read."""
    return sorted(kubelet_dir.glob(_PLUGIN_SOCKET.format("*")))


def listens(path: Path) -> bool:
    """A process that was killed leaves its socket behind, so only connecting can tell."""
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(False)
        try:
            client.connect(str(path))
        except OSError:
            return False
    return True
