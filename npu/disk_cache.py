"""A content-addressed cache on disk with LRU eviction, for native kernels.

Processes share a folder without locks: an entry appears atomically, and two entries with one name
have the same contents.
"""

import hashlib
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

_BLOCK_BYTES = 4096  # What the smallest file takes on disk.
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# No write takes this long, so the process that began it has died.
_ABANDONED_S = 2 * 3600


@dataclass(frozen=True)
class DiskCache:
    """`read` and `write` keep an entry private and checksummed."""

    folder: Path
    suffix: str
    max_bytes: int

    def entry(self, *key: object) -> Path:
        """The key's `repr` must describe everything that the contents depend on."""
        return self.folder / (hashlib.sha256(repr(key).encode()).hexdigest() + self.suffix)

    def create(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def touch(self, entry: Path) -> None:
        """Mark an entry as just used."""
        with suppress(OSError):
            os.utime(entry)

    def read(self, entry: Path) -> bytes | None:
        """None if the entry is missing or damaged, or if another user could have written it."""
        try:
            with (
                self._private_folder() as folder,
                open(entry.name, "rb", opener=partial(_open_in, folder)) as file,
            ):
                _check_private(file.fileno())
                checksum, body = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(entry, body):
            return None
        self.touch(entry)
        return body

    def write(self, entry: Path, body: bytes) -> None:
        """Raises OSError. There is no fsync, which is slow: the checksum covers a crash."""
        self.create()
        unfinished = f".stc-{os.urandom(8).hex()}.partial"
        with self._private_folder() as folder:
            try:
                with open(unfinished, "xb", opener=partial(_open_in, folder)) as file:
                    file.write(_checksum(entry, body) + body)
                os.replace(unfinished, entry.name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(unfinished, dir_fd=folder)

    def evict(self) -> None:
        """Remove the least recently used entries beyond the limit, and abandoned partial files."""
        total_bytes = 0
        for _, size_bytes, path in self._newest_first("[0-9a-f]" * 64 + self.suffix):
            total_bytes += max(size_bytes, _BLOCK_BYTES)
            if total_bytes > self.max_bytes:
                _remove(path)
        for age_s, _, path in self._newest_first(".stc-*.partial"):
            if age_s > _ABANDONED_S:
                _remove(path)

    def _newest_first(self, pattern: str) -> list[tuple[float, int, Path]]:
        found, now_s = [], time.time()
        for path in self.folder.glob(pattern):
            with suppress(OSError):  # Another process may be evicting too.
                status = path.lstat()
                found.append((now_s - status.st_mtime, status.st_size, path))
        return sorted(found)

    @contextmanager
    def _private_folder(self) -> Iterator[int]:
        """Files are opened through this descriptor, so the folder that was checked is used."""
        descriptor = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _check_private(descriptor)
            yield descriptor
        finally:
            os.close(descriptor)


def source_digest(*folders: Path) -> str | None:
    """A hash of the Python modules below, for keys: in a checkout, code changes between versions.

    None if they cannot be read.
    """
    modules = [path for each in folders for path in sorted(each.rglob("*.py"))]
    try:
        sources = [path.read_bytes() for path in modules if path.stem.isidentifier()]
    except OSError:
        return None
    return hashlib.sha256(b"\0".join(sources)).hexdigest() if sources else None


def _check_private(descriptor: int) -> None:
    """Entries may be executed, so whoever can write one can act as this user."""
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError


def _open_in(folder: int, name: str, flags: int) -> int:
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)


def _checksum(entry: Path, body: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + body).digest()


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
