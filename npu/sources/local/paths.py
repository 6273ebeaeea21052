"""File names that come from a model or a caller, and so cannot be trusted."""

import os
import re
from pathlib import Path, PurePosixPath

_HUB_SNAPSHOT = re.compile(
    r"(?P<repository>(?P<cache>.*/)models--[^/]+)/snapshots/[0-9a-f]{40}(/.*)?", re.DOTALL
)


def is_downward(name: str) -> bool:
    """Whether a path, by its spelling alone, names something below the folder it starts in."""
    path = PurePosixPath(name)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or "\0" in name)


def real_path(path: Path) -> Path:
    """Like `Path.resolve`, but a loop of links is left for whoever opens it to report."""
    return Path(os.path.realpath(path))


def stays_inside(folder: Path, name: str) -> bool:
    """Symbolic links are allowed if they end inside the folder, as a mounted ConfigMap's do.

    A snapshot in Hugging Face's cache consists of links to that cache's blobs, so those count too.
    """
    if not is_downward(name):
        return False
    target, roots = real_path(folder / name), [real_path(folder)]
    if snapshot := _HUB_SNAPSHOT.fullmatch(str(roots[0])):
        roots += [Path(snapshot[each], "blobs") for each in ("repository", "cache")]
    return any(map(target.is_relative_to, roots))
