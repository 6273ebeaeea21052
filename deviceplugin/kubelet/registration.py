"""Staying registered with a kubelet that may be absent, restart, or hang up.

The sockets are polled, since a node can run out of inotify watches.
"""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import grpc

from deviceplugin.kubelet import protocol, sockets
from deviceplugin.kubelet.service import PluginService
from npu.errors import NpuError

logger = logging.getLogger(__name__)

_MAX_SOCKET_PATH_BYTES = 107
_REGISTER_TIMEOUT_S = 15  # The kubelet spends up to 10 s of it dialling back.
_FIRST_WATCH_TIMEOUT_S = 15
_UNREACHABLE = {
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.UNAVAILABLE,
}


def clear_stale_sockets(kubelet_dir: Path) -> None:
    """Remove what a killed plugin left. Raises NpuError if the folder can hold no socket."""
    if len(os.fsencode(sockets.fresh_plugin_socket(kubelet_dir))) > _MAX_SOCKET_PATH_BYTES:
        raise NpuError(
            f"a socket in {kubelet_dir} would pass the limit of {_MAX_SOCKET_PATH_BYTES} bytes "
            "for its path; give a shorter --kubelet-dir"
        )
    with suppress(OSError):
        for stale in sockets.plugin_sockets(kubelet_dir):
            stale.unlink()


async def stay_registered(
    resource: str, new_service: Callable[[], PluginService], kubelet_dir: Path, poll_s: float
) -> None:
    """Advertise one resource until cancelled. Raises NpuError if the kubelet refuses it."""
    last_outcome = None
    while True:
        outcome = await _serve_one_registration(resource, new_service(), kubelet_dir, poll_s)
        if outcome != last_outcome:
            logger.warning("%s is not registered: %s; trying again", resource, outcome)
        last_outcome = outcome
        await asyncio.sleep(poll_s)


async def _serve_one_registration(
    resource: str, service: PluginService, kubelet_dir: Path, poll_s: float
) -> str:
    """Register, serve for as long as that lasts, and return why it ended or never began."""
    kubelet_socket = kubelet_dir / sockets.KUBELET_SOCKET
    kubelet_identity = _identity(kubelet_socket)
    if kubelet_identity is None:
        return f"there is no kubelet at {kubelet_socket}"
    socket = sockets.fresh_plugin_socket(kubelet_dir)

    def interruption() -> str | None:
        if _identity(kubelet_socket) != kubelet_identity:
            return "the kubelet stopped or restarted"
        if _identity(socket) is None:
            return "the plugin's socket was deleted"
        return "the kubelet ended the device stream" if service.abandoned else None

    # Serve first: the kubelet dials back before it answers Register.
    async with _serving(service, socket):
        try:
            await _register(resource, kubelet_socket, socket)
        except grpc.aio.AioRpcError as error:
            if error.code() in _UNREACHABLE or interruption():
                return f"the kubelet at {kubelet_socket} does not answer"
            raise NpuError(f"the kubelet refused {resource}: {error.details()}") from error
        logger.info("registered %s with the kubelet, on %s", resource, socket)
        watch_due = time.monotonic() + _FIRST_WATCH_TIMEOUT_S
        while not (reason := interruption()):
            if not service.ever_watched and time.monotonic() > watch_due:
                return "the kubelet never asked for the devices"
            await asyncio.sleep(poll_s)
        return reason


@asynccontextmanager
async def _serving(service: PluginService, socket: Path) -> AsyncIterator[None]:
    server = grpc.aio.server(handlers=[service.handler()])
    try:
        server.add_insecure_port(sockets.address(socket))
    except RuntimeError as error:
        raise NpuError(
            f"cannot make a socket in {socket.parent}; run as a user who can write that folder"
        ) from error
    try:
        await server.start()
        yield
    finally:
        await server.stop(grace=None)


async def _register(resource: str, kubelet_socket: Path, socket: Path) -> None:
    request = protocol.RegisterRequest(
        version=protocol.API_VERSION, endpoint=socket.name, resource_name=resource
    )
    target = sockets.address(kubelet_socket)
    async with grpc.aio.insecure_channel(target, sockets.CHANNEL_OPTIONS) as channel:
        await protocol.REGISTER.stub(channel)(request, timeout=_REGISTER_TIMEOUT_S)


def _identity(socket: Path) -> tuple[int, int] | None:
    """Tells a socket from its replacement, which often gets the same inode number."""
    try:
        status = socket.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise NpuError(f"cannot reach {socket}: {error.strerror}") from error
    return status.st_ino, status.st_mtime_ns
