"""A disk that really fills: a tmpfs in a mount namespace of its own.

Where a user may make no namespace, a limit on the size of files stands in for it.
"""

import os
import resource
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOM_BYTES = 32 << 10
NO_SPACE = "No space left on device|File too large"

_MOUNT = 'unshare -rm sh -c \'mount -t tmpfs -o size=4m tmpfs "$0" && echo mounted && cat\' "$0"'


@dataclass(frozen=True)
class Disk:
    path: Path
    is_mounted: bool

    def files(self):
        return {each: each.read_bytes() for each in self.path.rglob("*") if each.is_file()}

    @contextmanager
    def full(self):
        """During the block, no more than ROOM_BYTES can be written."""
        if self.is_mounted:
            status, filler = os.statvfs(self.path), self.path / "filler"
            filler.write_bytes(bytes(status.f_bavail * status.f_frsize - ROOM_BYTES))
            try:
                yield
            finally:
                filler.unlink()
        else:
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM_BYTES, limits[1]))
            try:
                yield
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def small_disk(folder):
    """The mount lasts until its process's input closes, and is reached through its root."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["sh", "-c", f"exec {_MOUNT}", folder], **pipes) as holder:
        if holder.stdout.readline() == b"mounted\n":
            yield Disk(Path(f"/proc/{holder.pid}/root{folder}"), is_mounted=True)
        else:
            yield Disk(folder, is_mounted=False)
