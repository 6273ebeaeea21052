"""The driver's socket, which the kubelet finds by watching its plugins_registry folder."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

import grpc

from deviceplugin.kubelet import sockets
from npu.errors import NpuError

logger = logging.getLogger(__name__)

# After an uninstall, the last unprepare is what stops the driver. If its reply were cut off, the
# kubelet would try again with no driver to answer, and the pod would never end.
_GRACE_S = 2.0


async def serve(
    handlers: Sequence[grpc.GenericRpcHandler], registry_dir: Path, poll_s: float
) -> None:
    """Serve until cancelled. A kubelet that starts finds the socket by itself."""
    socket = registry_dir / sockets.DRA_SOCKET
    while True:
        server = grpc.aio.server(handlers=handlers)
        try:
            socket.unlink(missing_ok=True)  # A killed driver leaves its own behind.
            server.add_insecure_port(sockets.address(socket))
        except (OSError, RuntimeError) as error:
            raise NpuError(
                f"cannot make the socket {socket}; give the kubelet's plugins_registry folder as "
                "--registry-dir, and run as a user who can write it"
            ) from error
        try:
            await server.start()
            while socket.is_socket():
                await asyncio.sleep(poll_s)
        finally:
            # gRPC removes the socket, which the kubelet would otherwise go on dialling.
            await server.stop(_GRACE_S)
        logger.warning("%s was deleted; making it again", socket)
