"""Keeps the daemon from loading files that are still being written.

A half-written file can be a valid model with the wrong weights. So files are read only after a
quiet period, the settle time, and what was read is dropped if they have changed since.
"""

import asyncio
import logging
import os
import stat
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from npu.errors import NpuError
from serving.errors import UnsettledError

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

DEFAULT_SETTLE_S = 2.0
# A file with holes is usually a preallocated download, which the network may stall for a while.
_SPARSE_FILE_FACTOR = 30


class _Status(NamedTuple):
    """The inode and ctime show a copy that keeps its mtime."""

    is_file: bool
    inode: int
    size_bytes: int
    mtime_ns: int
    ctime_ns: int


@dataclass(frozen=True)
class Snapshot:
    """The status of some files and folders at one time. A missing one has None."""

    entries: tuple[tuple[Path, _Status | None], ...] = ()

    @classmethod
    def of(cls, paths: Iterable[Path]) -> "Snapshot":
        """Each status is read before the next path is asked for."""
        return cls(tuple((path, _status(path)) for path in paths))

    def quiet_period_s(self, settle_s: float) -> float:
        """How long the files must stay as they are. It blocks."""
        files = (path for path, status in self.entries if status and status.is_file)
        return settle_s * _SPARSE_FILE_FACTOR if any(map(_has_holes, files)) else settle_s

    async def settle(self, settle_s: float) -> None:
        """Wait for the rest of the quiet period. Raises UnsettledError if a file changes."""
        changed_ns = max((status.ctime_ns for _, status in self.entries if status), default=0)
        age_s = max(time.time() - changed_ns / 1e9, 0)  # A file server's clock may be ahead.
        left_s = await asyncio.to_thread(self.quiet_period_s, settle_s) - age_s
        while left_s > 0:
            async with self.unchanged():
                await asyncio.sleep(min(left_s, settle_s))
            left_s -= settle_s

    @asynccontextmanager
    async def unchanged(self) -> AsyncIterator[None]:
        """If a file has changed by the block's end, UnsettledError replaces its result or error."""
        try:
            yield
        except NpuError:
            await asyncio.to_thread(self._check)
            raise
        await asyncio.to_thread(self._check)

    def _check(self) -> None:
        for path, status in reversed(self.entries):  # A file says more than its folder.
            if _status(path) != status:
                raise UnsettledError(f"{path} is still being written")


class PollHistory:
    """Debounces polls: times how long each model's snapshot has stayed equal, on a local clock."""

    def __init__(self, settle_s: float) -> None:
        self._settle_s = settle_s
        self._seen: dict[str, tuple[Snapshot, float]] = {}

    async def has_settled(self, name: str, snapshot: Snapshot) -> bool:
        """Always False at the first poll after a change."""
        earlier, settled_at_s = self._seen.get(name, (None, 0.0))
        if snapshot == earlier:
            return time.monotonic() >= settled_at_s
        period_s = await asyncio.to_thread(snapshot.quiet_period_s, self._settle_s)
        self._seen[name] = (snapshot, time.monotonic() + period_s)
        return False

    def keep_only(self, names: Collection[str]) -> None:
        self._seen = {name: seen for name, seen in self._seen.items() if name in names}


async def retry_until_settled(attempt: Callable[[], Awaitable[_T]]) -> _T:
    logged = set()
    while True:
        try:
            return await attempt()
        except UnsettledError as error:
            if str(error) not in logged:
                logged.add(str(error))
                _log.warning("%s; its model will be loaded when that ends", error)


def _status(path: Path) -> _Status | None:
    try:
        found = path.stat()
    except (OSError, ValueError):  # Whoever reads the file reports why it cannot.
        return None
    is_file = stat.S_ISREG(found.st_mode)
    return _Status(is_file, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def _has_holes(path: Path) -> bool:
    with suppress(OSError), path.open("rb", buffering=0) as file:
        return file.seek(0, os.SEEK_HOLE) < file.seek(0, os.SEEK_END)
    return False
