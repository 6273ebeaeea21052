"""The cache's folder: a hard size limit, and LRU eviction of the entries that no daemon has pinned.

An entry is `KEY.stcm` and any other files named `KEY.*`, which are evicted with it. Room is made
before a file comes in. Files with other names are neither counted nor removed.
"""

import errno
import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from npu.errors import StorageError
from serving.models.cache.pins import Pin, is_pinned, locked

_BLOCK_BYTES = 4096  # A file takes whole blocks on disk.
_ENTRY_FILES = "[0-9a-f]" * 64 + ".*"
_PARTIAL_FILES = ".stc-*.partial"


def digest(*key: object) -> str:
    """A name for a file. The key's `repr` must describe everything that its contents depend on."""
    return hashlib.sha256(repr(key).encode()).hexdigest()


@dataclass
class _Entry:
    files: list[Path] = field(default_factory=list)
    size_bytes: int = 0
    used_ns: int = 0
    is_pinned: bool = False


@dataclass(frozen=True)
class CacheFolder:
    path: Path
    limit_bytes: int

    def entry(self, key: str) -> Path:
        return self.path / f"{key}.stcm"

    def create(self) -> None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            message = f"cannot make the cache folder {self.path}: {error.strerror}"
            raise StorageError(message) from error

    def pin(self, file: Path) -> Pin | None:
        """Keep a file from eviction, and mark it as just used. None if it is missing."""
        try:
            with locked(self.path):
                pin = Pin(file)
        except OSError:
            return None
        pin.touch()
        return pin

    def trim(self) -> None:
        """Remove what killed daemons left, and what is over a limit that has been lowered."""
        with suppress(OSError), locked(self.path):
            entries = self._entries()
            _evict(entries, sum(each.size_bytes for each in entries) - self.limit_bytes)

    def add(self, file: Path, target: Path, outdated: Collection[str] = ()) -> Pin:
        """Move or copy a file in, or raise StorageError. `outdated` keys are evicted first."""
        partial = self.path / _PARTIAL_FILES.replace("*", os.urandom(8).hex())
        try:
            size_bytes = file.stat().st_size
            # Whoever may write to the folder may use its files: the next daemon's uid may differ.
            mode = self.path.stat().st_mode & 0o666
            with locked(self.path):
                self._make_room(size_bytes, outdated)
                file.chmod(mode)
                if not target.exists() and _renamed(file, target):
                    return Pin(target)
                partial.touch()
                partial.chmod(mode)
                os.truncate(partial, size_bytes)  # So that others count it in full from now on.
                pin = Pin(partial)
            with file.open("rb") as reader, partial.open("r+b") as writer:
                shutil.copyfileobj(reader, writer)
                writer.flush()
                os.fsync(writer.fileno())
            with locked(self.path):
                if is_pinned(target):  # Another daemon has just added the same.
                    return Pin(target)
                partial.replace(target)
            return pin
        except OSError as error:
            raise StorageError(f"cannot write to {self.path}: {error.strerror}") from error
        finally:
            _remove(partial)

    def _make_room(self, size_bytes: int, outdated: Collection[str]) -> None:
        """Nothing is evicted for a file that would not fit even so."""
        entries, room_bytes = self._entries(outdated), self.limit_bytes - _on_disk(size_bytes)
        pinned_bytes = sum(each.size_bytes for each in entries if each.is_pinned)
        if pinned_bytes > room_bytes:
            raise StorageError(
                f"it takes {_on_disk(size_bytes)} bytes, and models in use take {pinned_bytes} of "
                f"the cache's {self.limit_bytes}; raise --cache-limit"
            )
        _evict(entries, sum(each.size_bytes for each in entries) - room_bytes)

    def _entries(self, outdated: Collection[str] = ()) -> list[_Entry]:
        """In the order of eviction. Partial files count as entries, unless they are abandoned."""
        for path in self.path.glob(_PARTIAL_FILES):
            if not is_pinned(path):
                _remove(path)
        entries = defaultdict[str, _Entry](_Entry)
        for path in (*self.path.glob(_ENTRY_FILES), *self.path.glob(_PARTIAL_FILES)):
            with suppress(FileNotFoundError):
                status, entry = path.lstat(), entries[path.name[:64]]
                entry.files.append(path)
                entry.size_bytes += _on_disk(status.st_size)
                entry.used_ns = max(entry.used_ns, status.st_mtime_ns)
                entry.is_pinned |= is_pinned(path)
        order = sorted(entries, key=lambda key: (key not in outdated, entries[key].used_ns))
        return [entries[key] for key in order]


def _evict(entries: list[_Entry], excess_bytes: int) -> None:
    for entry in entries:
        if excess_bytes > 0 and not entry.is_pinned:
            for path in entry.files:
                path.unlink(missing_ok=True)
            excess_bytes -= entry.size_bytes


def _on_disk(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _BLOCK_BYTES


def _renamed(file: Path, target: Path) -> bool:
    """False if they are on different file systems."""
    try:
        file.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return False
    return True


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
