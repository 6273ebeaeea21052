"""The liveness check: whether the running plugin would answer the kubelet."""

import time
from pathlib import Path

import grpc

from deviceplugin.kubelet import protocol
from deviceplugin.kubelet.sockets import (
    CHANNEL_OPTIONS,
    KUBELET_SOCKET,
    address,
    listens,
    plugin_sockets,
)
from npu.errors import NpuError

_RETRY_S = 0.1


def probe(kubelet_dir: Path, timeout_s: float = 3.0) -> None:
    """Raises NpuError unless all is well at some moment within the time.

    One bad look proves nothing, as sockets come and go while the plugin registers again.
    """
    deadline = time.monotonic() + timeout_s
    while problem := _look(kubelet_dir, deadline):
        time.sleep(_RETRY_S)
        if time.monotonic() >= deadline:
            raise NpuError(problem)


def _look(kubelet_dir: Path, deadline: float) -> str | None:
    try:
        sockets = plugin_sockets(kubelet_dir)
    except OSError as error:
        return f"cannot read {kubelet_dir}: {error.strerror}"
    if not sockets and listens(kubelet_dir / KUBELET_SOCKET):
        return f"the kubelet is up, but the plugin has no socket in {kubelet_dir}"
    for path in sockets:
        with grpc.insecure_channel(address(path), CHANNEL_OPTIONS) as channel:
            get_options = channel.unary_unary(
                protocol.OPTIONS_METHOD,
                protocol.Empty.SerializeToString,
                protocol.DevicePluginOptions.FromString,
            )
            try:
                get_options(protocol.Empty(), timeout=deadline - time.monotonic())
            except grpc.RpcError:
                return f"the plugin does not answer on {path}"
    return None
