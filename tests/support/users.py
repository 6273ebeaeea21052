"""Acting with fewer rights than root has, on one thread of a test that runs as root."""

import ctypes
from contextlib import contextmanager

_LIBC = ctypes.CDLL(None)
_CAPABILITY_VERSION_3 = 0x20080522


@contextmanager
def acting_as(uid):
    """Files are made and checked as this user's. Only root keeps its capabilities over them."""
    _LIBC.setfsgid(uid)
    _LIBC.setfsuid(uid)
    try:
        assert _LIBC.setfsuid(uid) == uid
        yield
    finally:
        _LIBC.setfsuid(0)
        _LIBC.setfsgid(0)


def without_capabilities(function, *arguments):
    """Call it as the root of a container that drops them all."""
    header, before = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    assert _LIBC.capget(header, before) == 0
    during = type(before)(*before)
    during[0] = during[3] = 0  # The two words of the effective set.
    assert _LIBC.capset(header, during) == 0
    try:
        return function(*arguments)
    finally:
        assert _LIBC.capset(header, before) == 0
