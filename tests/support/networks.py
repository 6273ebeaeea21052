"""Running a test's function on a host with other IP families, in a network namespace."""

import socket
import subprocess
import sys

import pytest

from tests.support.commands import installed, missing, run

IPV4, IPV6, LINK_LOCAL = "192.0.2.1", "2001:db8::1", "fe80::1%lo"

_UNSHARE = ["unshare", "--map-root-user", "--net"]
_ADD_IPV4 = f"ip address add {IPV4} dev lo"
_ADD_IPV6 = f"ip address add {IPV6} dev lo nodad && ip address add fe80::1/64 dev lo nodad"
# By name: the commands that make it, and the addresses that it then has.
NETWORKS = {
    "ipv4": (f"{_ADD_IPV4} && echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6", [IPV4]),
    "ipv6": (f"{_ADD_IPV6} && ip address delete 127.0.0.1/8 dev lo", [IPV6]),
    # Here an IPv6 socket takes IPv4 only if it asks to.
    "both": (f"{_ADD_IPV4} && {_ADD_IPV6} && echo 1 >/proc/sys/net/ipv6/bindv6only", [IPV4, IPV6]),
}


def _has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


needs_ipv6 = pytest.mark.skipif(not _has_ipv6(), reason="loopback has no IPv6 address")


def call_in(network, function, *arguments):
    """The function must be at the top of its module, and the arguments must be literals."""
    installed("ip", "install iproute2")
    probe = [*_UNSHARE, "test", "-d", "/proc/sys/net/ipv6"]
    if subprocess.run(probe, capture_output=True).returncode:
        missing("this user cannot make a network namespace with IPv6")
    set_up = f'ip link set lo up && {NETWORKS[network][0]} && exec "$@"'
    name = function.__name__
    call = f"from {function.__module__} import {name}; {name}(*{arguments!r})"
    run(*_UNSHARE, "sh", "-c", set_up, "-", sys.executable, "-c", call)
