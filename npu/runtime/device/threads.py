"""The process's one pool of worker threads, which run native kernels beside the caller."""

import math
import os
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePosixPath
from queue import SimpleQueue

from npu.errors import check_positive


def check_threads(threads: int | None) -> None:
    if threads is not None:
        check_positive("threads", threads)


@cache
def usable_cores(root: Path = Path("/")) -> int:
    """What the affinity mask and the cgroup quota allow. More threads would only be throttled."""
    return max(1, math.floor(min([len(os.sched_getaffinity(0)), *_quotas(root)])))


def _quotas(root: Path) -> list[float]:
    """The limit, in cores, of this process's cgroup and of each one above it."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / name) for name in names).split():
                case [quota, period] if quota.isdigit():
                    quotas.append(int(quota) / int(period))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._work: SimpleQueue[Callable[[bool], None]] = SimpleQueue()
        self._workers = 0
        self._busy = 0  # Threads in runs, callers included.

    def run(self, threads: int, work: Callable[[bool], None]) -> None:
        """Call `work(True)` here and `work(False)` on up to `threads - 1` workers."""
        with self._lock:
            # Runs on other clusters already have some of the cores.
            free = max(threads, usable_cores()) - self._busy
            team = max(1, min(threads, free))
            while self._workers < self._busy + team - 1 and team > 1:
                threading.Thread(target=self._serve, name="npu-worker", daemon=True).start()
                self._workers += 1
            self._busy += team
        try:
            for _ in range(team - 1):
                self._work.put(work)
        finally:
            try:
                work(True)  # Even after Ctrl-C: workers may have started, and must be joined.
            finally:
                with self._lock:
                    self._busy -= team

    def _serve(self) -> None:
        while True:
            self._work.get()(False)


_pool = _Pool()
run_on_threads = _pool.run
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]
