"""Which addresses reach a server, on hosts with either IP family or both."""

import errno
import socket

import pytest

from daemonkit.address import Address, free_address, listening_socket
from npu.errors import NpuError
from tests.support.networks import IPV4, IPV6, LINK_LOCAL, call_in

_HOSTS = ("127.0.0.1", "::1", IPV4, IPV6, LINK_LOCAL)


def assert_reached_only_at(host, expected):
    def is_reached(other):
        try:
            socket.create_connection((other, server.getsockname()[1]), 60).close()
        except OSError:
            return False
        return True

    with listening_socket(address := free_address(host, 0)) as server:
        assert is_reached(address.host), "the address that is printed"
        assert list(filter(is_reached, _HOSTS)) == list(expected)


@pytest.mark.parametrize(
    ("network", "host", "expected"),
    [
        ("both", "*", _HOSTS),
        ("ipv4", "*", ["127.0.0.1", IPV4]),
        ("ipv6", "*", ["::1", IPV6, LINK_LOCAL]),
        ("both", "::", _HOSTS),
        ("ipv4", "::", ["127.0.0.1", IPV4]),
        ("both", "0.0.0.0", ["127.0.0.1", IPV4]),
        ("both", "::1", ["::1"]),
        ("both", LINK_LOCAL, [LINK_LOCAL]),
    ],
)
def test_a_server_is_reached_at_the_addresses_that_its_host_names(network, host, expected):
    call_in(network, assert_reached_only_at, host, expected)


def test_a_kernel_without_ipv6_listens_on_ipv4(monkeypatch):
    class Ipv4Socket(socket.socket):
        def __init__(self, family, *rest):
            if family == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, "")
            super().__init__(family, *rest)

    monkeypatch.setattr(socket, "socket", Ipv4Socket)
    assert free_address("*", 0) == Address("0.0.0.0", 0)
    with pytest.raises(NpuError, match=r"on \[::1\]:0: Address family not supported"):
        free_address("::1", 0)


def test_a_port_that_is_taken_in_one_family_is_not_free_in_both():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(NpuError, match=rf"on \*:{port}: Address already in use"):
            free_address("*", port)
