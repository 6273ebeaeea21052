"""Real cgroups, of either version, below this process's own. Making one needs root."""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.daemons import wait_until

CGROUPS = Path("/sys/fs/cgroup")


@contextmanager
def new_cgroup(controller):
    """Gives its folder, and whether it is of version 1. It is removed once it is empty."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = {names: path for _, names, path in (line.split(":", 2) for line in lines)}
    controllers = next((names for names in own if controller in names.split(",")), "")
    folder = CGROUPS / controllers / own[controllers].lstrip("/") / f"stream-npu-{os.getpid()}"
    folder.mkdir()
    try:
        yield folder, bool(controllers)
    finally:
        wait_until(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


@dataclass(frozen=True)
class MemoryCgroup:
    folder: Path
    is_v1: bool

    def command(self, program):
        """It joins before the program starts, as a container does."""
        return "sh", "-c", 'echo $$ > "$0" && exec "$@"', self.folder / "cgroup.procs", program

    @property
    def peak_bytes(self):
        """With the page cache, which the kernel reclaims before it kills."""
        return int(self._read("memory.max_usage_in_bytes", "memory.peak"))

    @property
    def oom_kills(self):
        lines = self._read("memory.oom_control", "memory.events").splitlines()
        return int(dict(map(str.split, lines))["oom_kill"])

    def _read(self, v1, v2):
        return (self.folder / (v1 if self.is_v1 else v2)).read_text()


@contextmanager
def memory_cgroup(limit_bytes):
    with new_cgroup("memory") as (folder, is_v1):
        (folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(str(limit_bytes))
        (folder / ("memory.swappiness" if is_v1 else "memory.swap.max")).write_text("0")
        yield MemoryCgroup(folder, is_v1)
