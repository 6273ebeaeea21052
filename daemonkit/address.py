"""The host and port that a server listens on."""

import os
import socket
from dataclasses import dataclass

from npu.errors import NpuError

_ANY_IPV4, _ANY_IPV6 = "0.0.0.0", "::"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}"


def free_address(host: str, port: int) -> Address:
    """The numeric address to listen on, after a trial bind has shown that it is free.

    `*` and `::` are every address of whichever IP families there are.
    When gRPC cannot listen it logs a screenful, and raises an error that gives no reason.
    """
    problem = f"cannot listen on {Address(host, port)}"
    try:
        address = Address(_numeric(host), port)
        listening_socket(address).close()
    except (socket.gaierror, UnicodeError) as error:
        raise NpuError(f"{problem}: unknown host") from error
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise NpuError(f"{problem}: {reason}; choose another host or port") from error
    return address


def listening_socket(address: Address, backlog: int = socket.SOMAXCONN) -> socket.socket:
    """On `::` it accepts IPv4 too, as gRPC's does, whatever the system's default is."""
    family, _, _, _, where = socket.getaddrinfo(address.host, address.port)[0]
    is_dual_stack = address.host == _ANY_IPV6
    return socket.create_server(where, family=family, backlog=backlog, dualstack_ipv6=is_dual_stack)


def _numeric(host: str) -> str:
    if host != "*":  # To glibc, that is loopback.
        where = socket.getaddrinfo(host, 0)[0][4]
        # Unlike `where[0]`, this keeps a link-local address's interface.
        host, _ = socket.getnameinfo(where, socket.NI_NUMERICHOST)
    if host in ("*", _ANY_IPV6):
        return _ANY_IPV6 if _has_ipv6() else _ANY_IPV4
    return host


def _has_ipv6() -> bool:
    """gRPC's own test, so that all ports agree. With IPv6 disabled, `::` binds but is unusable."""
    try:
        listening_socket(Address("::1", 0)).close()
    except OSError:
        return False
    return True
