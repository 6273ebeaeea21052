"""What the host, and the cgroups of this process, let it use."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath


@cache
def usable_cores(root: Path = Path("/")) -> int:
    """What the affinity mask and the cgroup quota allow. More threads would only be throttled."""
    limits = _limits(root, "cpu", v1=("cpu.cfs_quota_us", "cpu.cfs_period_us"), v2=("cpu.max",))
    quotas = (quota / period for quota, period in limits)
    return max(1, math.floor(min([len(os.sched_getaffinity(0)), *quotas])))


def usable_memory_bytes(root: Path = Path("/")) -> int:
    """The lowest cgroup limit, or else the host's memory."""
    limits = _limits(root, "memory", v1=("memory.limit_in_bytes",), v2=("memory.max",))
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([host_bytes, *(limit for (limit,) in limits)])


def _limits(
    root: Path, controller: str, v1: Sequence[str], v2: Sequence[str]
) -> Iterator[list[int]]:
    """The numbers in these files, for this process's cgroup and each above it that has a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            words = " ".join(_read(folder / name) for name in (v1 if controllers else v2)).split()
            if words and all(map(str.isdigit, words)):
                yield list(map(int, words))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
