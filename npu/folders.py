"""Where a user's caches go, also when the home is read-only, as in many pods."""

import os
import stat
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from npu.errors import NpuError


def user_cache_dir(name: str) -> Path | None:
    """It may not exist yet. None for a user who has no home."""
    try:
        return user_cache_path("stream-npu") / name
    except RuntimeError:
        return None


def writable_cache_dir(name: str) -> Path:
    """The user's cache folder or, if that is read-only, a private temporary one."""
    folder = user_cache_dir(name)
    return folder if folder and can_write(folder) else private_temporary_dir(name)


def can_write(folder: Path) -> bool:
    """Creates the folder if it is missing."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def private_temporary_dir(name: str) -> Path:
    """The same folder for all of a user's processes."""
    advice = "set XDG_CACHE_HOME to a folder that can be written to"
    try:
        folder = Path(tempfile.gettempdir(), f"stream-npu-{name}-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise NpuError(
            f"no folder for {name} models: {error.strerror}; mount a volume at /tmp, or {advice}"
        ) from error
    # Anyone could have made it first, to plant models in it. A pod's fsGroup may add group rights.
    shared = status.st_uid != os.getuid() or status.st_mode & stat.S_IRWXO
    if shared or not stat.S_ISDIR(status.st_mode):
        raise NpuError(f"{folder} is not private to this user; remove it, or {advice}")
    return folder
