"""Files that change: atomic writes, users' outputs, and a file that was written while read."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from npu.errors import InputError, ModelError, StorageError


class SourceReadError(ModelError):
    """A model's file could not be read, or changed while it was. Its content is not at fault."""


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` when the block ends, and leaves no trace if it fails."""
    with _writing(path), _replacement(path) as file:
        yield file


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """As `atomic_write`, for a path that a user chose: only its contents change.

    A link is followed, a file keeps its permissions, and a device or a pipe is written to.
    """
    with _writing(path):
        try:
            mode = path.stat().st_mode
        except FileNotFoundError:
            mode = None
        is_file = mode is None or stat.S_ISREG(mode)
        with _replacement(_linked_file(path), mode) if is_file else path.open("wb") as file:
            yield file


def check_destination(path: Path, sources: Iterable[Path | None] = ()) -> None:
    """Before a command's work: reject an output that has no folder, or is a file that it reads."""
    with _writing(path):
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder; name a file")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    for source in filter(None, sources):
        with suppress(OSError):
            if path.samefile(source):
                raise InputError(f"cannot write {path}: it is also an input; choose another name")


def _linked_file(path: Path) -> Path:
    """The folders are left to the kernel: resolved, `/proc/PID/root` would be our own root."""
    while path.is_symlink():
        path = path.parent / path.readlink()
    return path


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _replacement(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    partial = path.parent / f".stc-{os.urandom(8).hex()}.partial"
    file = partial.open("xb")
    try:
        with file:
            if mode is not None:
                with suppress(PermissionError):  # Some file systems, such as FAT, have no modes.
                    os.fchmod(file.fileno(), mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
