"""Staying registered with a kubelet that may be absent, restart, or hang up.

The sockets are polled, since a node can run out of inotify watches.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import grpc

from deviceplugin import protocol
from deviceplugin.inventory import Inventory
from deviceplugin.service import PluginService
from npu.errors import NpuError
from npu.hardware.visibility import RESOURCE_NAME

logger = logging.getLogger(__name__)

_SOCKET_PATTERN = "stc-{}.sock"
_MAX_SOCKET_PATH_BYTES = 107
_REGISTER_TIMEOUT_S = 15  # The kubelet spends up to 10 s of it dialling back.
_UNREACHABLE = {
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.UNAVAILABLE,
}


async def stay_registered(inventory: Inventory, kubelet_dir: Path, poll_s: float) -> None:
    """Offer the inventory until cancelled. Raises NpuError if the kubelet refuses it."""
    if len(os.fsencode(_fresh_socket(kubelet_dir))) > _MAX_SOCKET_PATH_BYTES:
        raise NpuError(
            f"a socket in {kubelet_dir} would pass the limit of {_MAX_SOCKET_PATH_BYTES} bytes "
            "for its path; give a shorter --kubelet-dir"
        )
    with suppress(OSError):
        for stale in kubelet_dir.glob(_SOCKET_PATTERN.format("*")):
            stale.unlink()
    last_outcome = None
    while True:
        outcome = await _serve_one_registration(inventory, kubelet_dir, poll_s)
        if outcome != last_outcome:
            logger.warning("not registered: %s; trying again", outcome)
        last_outcome = outcome
        await asyncio.sleep(poll_s)


async def _serve_one_registration(inventory: Inventory, kubelet_dir: Path, poll_s: float) -> str:
    """Register, serve for as long as that lasts, and return why it ended or never began."""
    kubelet_socket = kubelet_dir / protocol.KUBELET_SOCKET
    kubelet_identity = _identity(kubelet_socket)
    if kubelet_identity is None:
        return f"there is no kubelet at {kubelet_socket}"
    socket = _fresh_socket(kubelet_dir)
    service = PluginService(inventory)

    def interruption() -> str | None:
        if _identity(kubelet_socket) != kubelet_identity:
            return "the kubelet stopped or restarted"
        if _identity(socket) is None:
            return "the plugin's socket was deleted"
        return "the kubelet ended the device stream" if service.abandoned else None

    # Serve first: the kubelet dials back before it answers Register.
    async with _serving(service, socket):
        try:
            await _register(kubelet_socket, socket)
        except grpc.aio.AioRpcError as error:
            if error.code() in _UNREACHABLE or interruption():
                return f"the kubelet at {kubelet_socket} does not answer"
            raise NpuError(f"the kubelet refused {RESOURCE_NAME}: {error.details()}") from error
        logger.info("registered %s with the kubelet, on %s", RESOURCE_NAME, socket)
        while not (reason := interruption()):
            await asyncio.sleep(poll_s)
        return reason


@asynccontextmanager
async def _serving(service: PluginService, socket: Path) -> AsyncIterator[None]:
    server = grpc.aio.server(handlers=[service.handler()])
    try:
        server.add_insecure_port(protocol.address(socket))
    except RuntimeError as error:
        raise NpuError(
            f"cannot make a socket in {socket.parent}; run as a user who can write that folder"
        ) from error
    try:
        await server.start()
        yield
    finally:
        await server.stop(grace=None)


async def _register(kubelet_socket: Path, socket: Path) -> None:
    options = [
        # Otherwise grpcio sends the escaped path, which some servers refuse as an authority.
        ("grpc.default_authority", "localhost"),
        # Otherwise a new channel inherits the last one's back-off, which grows to two minutes.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    request = protocol.RegisterRequest(
        version=protocol.API_VERSION, endpoint=socket.name, resource_name=RESOURCE_NAME
    )
    async with grpc.aio.insecure_channel(protocol.address(kubelet_socket), options) as channel:
        register = channel.unary_unary(
            protocol.REGISTER_METHOD,
            protocol.RegisterRequest.SerializeToString,
            protocol.Empty.FromString,
        )
        await register(request, timeout=_REGISTER_TIMEOUT_S)


def _fresh_socket(kubelet_dir: Path) -> Path:
    """A kubelet refuses a path that it thinks is still connected, so none is used twice."""
    return kubelet_dir / _SOCKET_PATTERN.format(os.urandom(4).hex())


def _identity(socket: Path) -> tuple[int, int] | None:
    """Tells a socket from its replacement, which often gets the same inode number."""
    try:
        status = socket.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise NpuError(f"cannot reach {socket}: {error.strerror}") from error
    return status.st_ino, status.st_mtime_ns
