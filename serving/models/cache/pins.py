"""File locks that mark a file as in use. The kernel drops them however their process ends."""

import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Pin:
    """A shared lock on a file, until it is released or garbage-collected. Raises OSError."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        _lock(self._descriptor, fcntl.LOCK_SH)

    def touch(self) -> None:
        """Mark the file as just used."""
        if self._close.alive:
            with suppress(OSError):
                os.utime(self._descriptor)

    def release(self) -> None:
        self._close()


def is_pinned(path: Path) -> bool:
    """By any process, this one included."""
    # Over NFS, an exclusive lock needs a descriptor that can write.
    mode = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
    try:
        descriptor = os.open(path, mode | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        _lock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One thread of one process at a time. Hold it only to list, pin, rename and remove files."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _lock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _lock(descriptor: int, operation: int) -> None:
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        raise
    except OSError:  # A file system with no locks still suits one daemon.
        pass
