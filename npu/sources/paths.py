"""File names that come from a model or a caller, and so cannot be trusted."""

import os
from pathlib import Path, PurePosixPath


def is_downward(name: str) -> bool:
    """Whether a path, by its spelling alone, names something below the folder it starts in."""
    path = PurePosixPath(name)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or "\0" in name)


def real_path(path: Path) -> Path:
    """Like `Path.resolve`, but a loop of links is left for whoever opens it to report."""
    return Path(os.path.realpath(path))


def stays_inside(folder: Path, name: str) -> bool:
    """Links are allowed if they end inside the folder, as those of a mounted ConfigMap do."""
    return is_downward(name) and real_path(folder / name).is_relative_to(real_path(folder))
