"""Files that change: atomic writes, and the error for a file that was written while it was read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from npu.errors import ModelError, StorageError


class SourceReadError(ModelError):
    """A model's file could not be read, or changed while it was. Its content is not at fault."""


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` when the block ends, and leaves no trace if it fails."""
    partial = path.parent / f".stc-{os.urandom(8).hex()}.partial"
    try:
        file = partial.open("xb")
        try:
            with file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error
