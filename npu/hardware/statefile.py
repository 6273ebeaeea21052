"""Opening files that another process may have replaced with anything at all."""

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
_MAX_DOCUMENT_BYTES = 256 * 1024


@contextmanager
def plain_file(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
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
        with plain_file(path) as descriptor:
            document = json.loads(os.read(descriptor, _MAX_DOCUMENT_BYTES))
    except OSError as error:
        raise DeviceError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise DeviceError(f"{path} is not valid JSON") from error
    if not isinstance(document, dict) or document.get("version") != FORMAT_VERSION:
        raise DeviceError(f"{path} is not in version {FORMAT_VERSION} of the state format")
    return document


def write_document(path: Path, fields: dict[str, Any]) -> None:
    """Replace a JSON object at once, readable by every user."""
    with atomic_write(path) as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(json.dumps({"version": FORMAT_VERSION, **fields}, indent=2).encode() + b"\n")
