"""The DRA driver's part of the liveness probe."""

import os
from pathlib import Path

import grpc

from deviceplugin.dra import protocol
from deviceplugin.kubelet.sockets import CHANNEL_OPTIONS, DRA_SOCKET, address
from npu.errors import NpuError


def probe(registry_dir: Path, timeout_s: float = 3.0) -> bool:
    """Whether there is a driver. Raises NpuError if it would not answer the kubelet."""
    socket = registry_dir / DRA_SOCKET
    if not os.path.exists(socket):  # noqa: PTH110 (it never raises)
        return False
    with grpc.insecure_channel(address(socket), CHANNEL_OPTIONS) as channel:
        try:
            get_info = protocol.GET_INFO.stub(channel)
            get_info(protocol.GET_INFO.request(), timeout=timeout_s, wait_for_ready=True)
        except grpc.RpcError as error:
            raise NpuError(f"the DRA driver does not answer on {socket}") from error
    return True
