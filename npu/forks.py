"""Locks that a forked child finds free, whichever of its parent's threads held them."""

import os
import sys
import threading
from functools import cached_property
from typing import TypeVar
from weakref import WeakSet

_Lock = TypeVar("_Lock", "threading.Lock", "threading.RLock")
_locks: WeakSet[object] = WeakSet()


def fork_safe(lock: _Lock) -> _Lock:
    """What it guards must be usable at any point where its holder may be cut off."""
    _locks.add(lock)
    return lock


def _free_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]


def _free_cached_properties() -> None:
    """Before Python 3.12, all the instances of a class compute such a property under one lock."""
    for name, module in sys.modules.copy().items():
        classes = vars(module).values() if name.startswith("npu.") else ()
        for members in (vars(each).values() for each in classes if isinstance(each, type)):
            for member in members:
                if isinstance(member, cached_property):
                    vars(member)["lock"] = threading.RLock()


os.register_at_fork(after_in_child=_free_locks)
if sys.version_info < (3, 12):
    os.register_at_fork(after_in_child=_free_cached_properties)
