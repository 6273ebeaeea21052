"""The liveness probe: whether the running plugin would answer the kubelet."""

import time
from pathlib import Path

import grpc
from tenacity import Retrying, retry_if_exception_type, stop_before_delay, wait_fixed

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


def probe(kubelet_dir: Path, timeout_s: float = 3.0, *, needs_socket: bool = True) -> None:
    """Raises NpuError unless a check passes before the timeout.

    One failed check proves nothing, as sockets come and go while the plugin registers again.
    A node whose cards are all DRA's has none.
    """
    retrying = Retrying(
        retry=retry_if_exception_type(NpuError),
        wait=wait_fixed(_RETRY_S),
        stop=stop_before_delay(timeout_s),
        reraise=True,
    )
    retrying(_check, kubelet_dir, time.monotonic() + timeout_s, needs_socket)


def _check(kubelet_dir: Path, deadline: float, needs_socket: bool) -> None:
    try:
        sockets = plugin_sockets(kubelet_dir)
    except OSError as error:
        raise NpuError(f"cannot read {kubelet_dir}: {error.strerror}") from error
    if needs_socket and not sockets and listens(kubelet_dir / KUBELET_SOCKET):
        raise NpuError(f"the kubelet is up, but the plugin has no socket in {kubelet_dir}")
    for path in sockets:
        with grpc.insecure_channel(address(path), CHANNEL_OPTIONS) as channel:
            get_options = protocol.PLUGIN_METHODS["GetDevicePluginOptions"].stub(channel)
            try:
                get_options(protocol.Empty(), timeout=deadline - time.monotonic())
            except grpc.RpcError as error:
                raise NpuError(f"the plugin does not answer on {path}") from error
