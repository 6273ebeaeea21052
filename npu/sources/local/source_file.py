"""A model's file, read piece by piece for as long as its compilation lasts.

It is never mapped: its pages would count as the process's memory, and truncating it would be a
SIGBUS. Every read gives the bytes that the file had when it was opened, or else fails.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import FileIO
from pathlib import Path

import numpy as np

from npu.files import SourceReadError
from npu.isa.dtypes import Array
from npu.isa.memory import ALIGNMENT

BLOCK_BYTES = 1 << 14
_HASHED_AT_ONCE_BYTES = 16 * BLOCK_BYTES


class SourceFile:
    """`label` is what errors call it. Unless `keep_open`, it holds no descriptor between reads.

    A change is detected by the file's size and time of modification or, once it has been hashed,
    by its content. While it is open, another file may take its name.
    """

    def __init__(self, path: Path, label: str = "it", keep_open: bool = True) -> None:
        self._path, self.label = path, label
        self._states: list[hashlib._Hash] = []  # Of SHA-256, before each block and after the last.
        with self._reporting():
            self._file = self._open()
            self.status = os.fstat(self._file.fileno())
        self.size_bytes = self.status.st_size
        if not keep_open:
            self.close()

    def close(self) -> None:
        self._file.close()

    def sha256(self) -> str:
        """The first call reads the whole file. Later reads are verified against this digest."""
        if not self._states:
            state = hashlib.sha256()
            states = [state.copy()]
            for start in range(0, self.size_bytes, _HASHED_AT_ONCE_BYTES):
                data = self.read(start, min(start + _HASHED_AT_ONCE_BYTES, self.size_bytes))
                for offset in range(0, len(data), BLOCK_BYTES):
                    state.update(data[offset : offset + BLOCK_BYTES].data)
                    states.append(state.copy())
            self._states = states
        return self._states[-1].hexdigest()

    def read(self, start: int, stop: int) -> Array:
        """These bytes, aligned for any type."""
        low, high = start, stop
        if self._states:
            low, high = (
                start - start % BLOCK_BYTES,
                min(stop + -stop % BLOCK_BYTES, self.size_bytes),
            )
        padding = (low - start) % ALIGNMENT
        data = np.empty(padding + high - low, np.uint8)[padding:]
        status = self.read_into(data, low)
        if not self._states and _version(status) != _version(self.status):
            raise self._changed(status)
        return data[start - low : stop - low]

    def read_into(self, data: Array, start: int) -> os.stat_result:
        """For content with a checksum of its own: the file's time is ignored. Gives its status.

        Once the file has been hashed, `data` must be for whole blocks.
        """
        with (
            self._reporting(),
            self._open() if self._file.closed else nullcontext(self._file) as file,
        ):
            is_whole, status = _fill(data, file, start), os.fstat(file.fileno())
        if not is_whole or (self._states and not self._matches_digest(data, start)):
            raise self._changed(status)
        return status

    def _matches_digest(self, data: Array, start: int) -> bool:
        state = self._states[start // BLOCK_BYTES].copy()
        state.update(data.data)
        return state.digest() == self._states[-(-(start + len(data)) // BLOCK_BYTES)].digest()

    def _changed(self, status: os.stat_result) -> SourceReadError:
        change = "was truncated" if status.st_size < self.size_bytes else "changed"
        return SourceReadError(
            f"cannot read {self.label}: the file {change} while it was being read; load it "
            "again when it is complete, and replace a model's files by renaming new ones"
        )

    def _open(self) -> FileIO:
        """Without O_NONBLOCK, opening a named pipe would wait for a writer."""
        return FileIO(self._path, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK))

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SourceReadError(f"cannot read {self.label}: {error.strerror}") from error


def _fill(data: Array, file: FileIO, offset: int) -> bool:
    """Whether the file had that many bytes. One system call reads at most 2 GiB."""
    while len(data) and (count := os.preadv(file.fileno(), [data.data], offset)):
        data, offset = data[count:], offset + count
    return not len(data)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
