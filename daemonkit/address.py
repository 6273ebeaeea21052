"""The host and port that a server listens on."""

import os
import socket
from dataclasses import dataclass

from npu.errors import NpuError


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}"


def free_address(host: str, port: int) -> Address:
    """The numeric address to listen on, after a trial bind has shown that it is free.

    When gRPC cannot listen it logs a screenful, and raises an error that gives no reason.
    """
    problem = f"cannot listen on {Address(host, port)}"
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (socket.gaierror, UnicodeError) as error:
        raise NpuError(f"{problem}: unknown host") from error
    try:
        socket.create_server(address, family=family).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise NpuError(f"{problem}: {reason}; choose another host or port") from error
    return Address(str(address[0]), port)
