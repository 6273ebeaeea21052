"""Where a user's caches go, also where the home is read-only, as in many pods."""

import os
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path

from npu.errors import NpuError


def user_cache_dir(environ: Mapping[str, str], name: str) -> Path | None:
    """By the XDG rules. It may not exist."""
    for variable, below in (("XDG_CACHE_HOME", ""), ("HOME", ".cache")):
        if (base := Path(environ.get(variable, ""))).is_absolute():
            return base / below / "stream-npu" / name
    return None


def writable_cache_dir(name: str) -> Path:
    """The user's or, failing that, a temporary one."""
    environ = os.environ
    folder = user_cache_dir(environ, name)
    return folder if folder and can_write(folder) else private_temporary_dir(environ, name)


def can_write(folder: Path) -> bool:
    """It is made if it is missing."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def temporary_root(environ: Mapping[str, str]) -> Path:
    """A container with a read-only root and no volume can still write to its shared memory."""
    try:
        return Path(environ.get("TMPDIR") or tempfile.gettempdir())
    except FileNotFoundError:
        return Path("/dev/shm")


def private_temporary_dir(environ: Mapping[str, str], name: str) -> Path:
    advice = "set XDG_CACHE_HOME to a folder that can be written to"
    try:
        folder = temporary_root(environ) / f"stream-npu-{name}-{os.getuid()}"
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise NpuError(f"no folder for {name} models: {error.strerror}; {advice}") from error
    # Anyone could have made it first, to plant models in it. A pod's fsGroup may add group rights.
    shared = status.st_uid != os.getuid() or status.st_mode & stat.S_IRWXO
    if shared or not stat.S_ISDIR(status.st_mode):
        raise NpuError(f"{folder} is not private to this user; remove it, or {advice}")
    return folder
