"""Finds a gRPC server's sockets among the process's descriptors, since gRPC does not show them.

They are sampled, displaced, and closed before the server is stopped. A server that stops ends with
CANCELLED every call that has arrived but not yet reached a handler
(github.com/grpc/grpc/issues/41785), and no client retries that. A closed connection is UNAVAILABLE.

Measured over 30 stops with 16 busy callers: 434 calls were CANCELLED without that, 8 without the
`dup2` (their callers had reconnected at once), and none with both.
"""

import asyncio
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from typing import NamedTuple
from urllib.parse import quote

from serving.api.progress import Traffic, traffic_of

_SOCKETS_PER_STEP = 128


class Socket(NamedTuple):
    """gRPC may close it at any time, and the descriptor may then be used for something else."""

    descriptor: int
    inode: int

    def copy(self) -> socket.socket:
        descriptor = os.dup(self.descriptor)
        if os.fstat(descriptor).st_ino != self.inode:
            os.close(descriptor)
            raise ConnectionError("the socket has been closed")
        return socket.socket(fileno=descriptor)

    def traffic(self) -> Traffic:
        with suppress(OSError), self.copy() as copy:
            return traffic_of(copy)
        return Traffic()

    def hang_up(self, how: int = socket.SHUT_RDWR) -> None:
        with suppress(OSError), self.copy() as copy:
            copy.shutdown(how)


class Sockets:
    """This process's TCP sockets with one local port."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._peers: dict[Socket, str | None] = {}

    def connected(self) -> dict[str, Socket]:
        """By their peers, as a call's context names them."""
        known = self._peers
        self._peers = {x: known[x] if x in known else self._peer_of(x) for x in _all_sockets()}
        return {peer: each for each, peer in self._peers.items() if peer}

    async def identify_new(self) -> None:
        """Do the slow part of `connected` ahead, in steps, as thousands may connect at once."""
        new = [each for each in _all_sockets() if each not in self._peers]
        for number, each in enumerate(new, 1):
            self._peers[each] = self._peer_of(each)
            if number % _SOCKETS_PER_STEP == 0:
                await asyncio.sleep(0)

    def stop_listening(self) -> None:
        """Take no more connections, and end those that there are, after what has been written."""
        for each in _all_sockets():
            with suppress(OSError), each.copy() as copy:
                if self._is_ours(copy) and copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    # gRPC will close the descriptor, and would log an error if it were shut down.
                    with socket.socket() as placeholder:
                        os.dup2(placeholder.fileno(), each.descriptor, inheritable=False)
        for each in self.connected().values():
            each.hang_up(socket.SHUT_WR)

    def _is_ours(self, copy: socket.socket) -> bool:
        return copy.proto == socket.IPPROTO_TCP and copy.getsockname()[1] == self._port

    def _peer_of(self, found: Socket) -> str | None:
        with suppress(OSError), found.copy() as copy:
            if self._is_ours(copy):
                return _peer_name(*copy.getpeername())
        return None


def _peer_name(host: str, port: int, _flow: int = 0, scope: int = 0) -> str:
    address = ip_address(host)
    if isinstance(address, IPv6Address) and not address.ipv4_mapped:
        return "ipv6:" + quote(f"[{host}%{scope}]:{port}" if scope else f"[{host}]:{port}", ":")
    return f"ipv4:{host.rpartition(':')[2]}:{port}"


def _all_sockets() -> Iterator[Socket]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        try:
            status = os.fstat(descriptor)
        except OSError:  # Other threads close descriptors meanwhile.
            continue
        if stat.S_ISSOCK(status.st_mode):
            yield Socket(descriptor, status.st_ino)
