"""Reads and writes card state defensively: another process may have put anything at a path."""

import errno
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from npu.errors import DeviceError
from npu.files import atomic_write

# Readers ignore keys that they do not know, so adding one needs no new version.
FORMAT_VERSION = 1
MAX_COUNT = 2**64 - 1
_MAX_DOCUMENT_BYTES = 256 * 1024


class NewerStateError(DeviceError):
    """A newer release wrote the file. Unlike a broken one, it is never repaired or replaced."""


@contextmanager
def open_regular_file(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    """Yield a descriptor. Raises OSError for a link or a FIFO, and never blocks."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
            raise OSError(errno.EINVAL, "Not a plain file")
        yield descriptor
    finally:
        os.close(descriptor)


def read_document(path: Path) -> dict[str, Any]:
    """Read a JSON object of the format's version."""
    try:
        with open_regular_file(path) as descriptor:
            document = json.loads(os.read(descriptor, _MAX_DOCUMENT_BYTES))
    except OSError as error:
        raise DeviceError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise DeviceError(f"{path} is not valid JSON") from error
    version = document.get("version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerStateError(
            f"{path} is in version {version} of the state format, and this release reads version "
            f"{FORMAT_VERSION}; upgrade stream-npu"
        )
    if not isinstance(document, dict) or version != FORMAT_VERSION:
        raise DeviceError(f"{path} is not in version {FORMAT_VERSION} of the state format")
    return document


def stored_count(value: Any) -> int:
    """Clamp a count or a time from JSON, whose integers can be negative or arbitrarily large."""
    return min(max(int(value), 0), MAX_COUNT)


def refuse_newer(path: Path) -> None:
    """Raise NewerStateError if a newer release wrote the file. A missing or broken one passes."""
    try:
        read_document(path)
    except NewerStateError:
        raise
    except DeviceError:
        pass


def write_document(path: Path, fields: dict[str, Any]) -> None:
    """Replace a JSON object atomically, readable by every user."""
    refuse_newer(path)
    with atomic_write(path) as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(json.dumps({"version": FORMAT_VERSION, **fields}, indent=2).encode() + b"\n")
