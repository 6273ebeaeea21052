"""Compiled models on disk, named after all that went into them. Processes may share the folder.

An entry appears whole or not at all, and two that have one name are alike, so there are no locks.
"""

import hashlib
import operator
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import npu
from npu.compiler.compiled import CompiledModel, open_stcm
from npu.compiler.options import CompileOptions
from npu.errors import ModelError, StorageError
from npu.isa.tile import Shape
from npu.runtime.loading.checksum import HashedModel
from npu.runtime.loading.models import open_model, read_file
from npu.runtime.programs.signature import Signature
from npu.sources.access import blaming
from npu.sources.resolve import fetched, is_remote
from serving.errors import IncompleteModelError
from serving.repository.spec import Source

MAX_CACHE_BYTES = 8 << 30

_ENTRY_PATTERN = "[0-9a-f]" * 64 + ".stcm"
# Whoever was just given an entry has this long to open it, however full the cache is.
_GRACE_S = 60
# No download or write takes so long, so the process that began it has died.
_ABANDONED_S = 2 * 3600


@dataclass(frozen=True)
class CompiledFile:
    """A .stcm with no programs. `shapes` are the inputs of those that a .stcm source had."""

    path: Path
    shapes: tuple[dict[str, Shape], ...] = ()


def compiled_file(
    source: Source,
    options: CompileOptions,
    cache_dir: Path,
    max_bytes: int = MAX_CACHE_BYTES,
    download: Callable[..., Any] = operator.call,
    compute: Callable[..., Any] = operator.call,
) -> CompiledFile:
    """Fetch and check the source, and compile it unless the cache has the result.

    The slow steps are done by `download(function, *arguments)`, and likewise by `compute`.
    """
    source.access.check(source.location)
    try:
        cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"cannot make the cache folder {cache_dir}: {error.strerror}") from error
    if source.sha256 and is_remote(source.location):
        # If the model is one ONNX file, its checksum says all that a download would.
        entry = _entry(cache_dir, [source.sha256], options.key)
        if entry.exists() and compute(_claim, entry):
            return CompiledFile(entry)
    with (
        fetched(source.location, cache_dir, source.access, download) as path,
        blaming(source.location),
    ):
        compiled: CompiledFile = compute(_compile, path, source.sha256, options, cache_dir)
    _trim(cache_dir, max_bytes)
    return compiled


def _compile(
    path: Path, sha256: str | None, options: CompileOptions, cache_dir: Path
) -> CompiledFile:
    try:
        hashed = HashedModel.read(path)
    except ModelError as error:
        raise IncompleteModelError(str(error)) from error
    if sha256:
        hashed.verify(sha256)
    # The entry is named after the bytes in memory, so it is right even if a file is being replaced.
    model, digests = hashed.model, hashed.digests
    if isinstance(model, CompiledModel):
        model = open_model(model, options)
        shapes = Signature(model.graph).shapes_of(model.programs)
        result = CompiledFile(
            _entry(cache_dir, digests, f"as compiled, at -O{model.level}"), shapes
        )
    else:
        result = CompiledFile(_entry(cache_dir, digests, options.key))
    if not _claim(result.path):
        replace(open_model(model, options, self_contained=True), programs=()).save(result.path)
    return result


def _entry(cache_dir: Path, digests: Sequence[str], options_key: str) -> Path:
    key = hashlib.sha256(repr((_release(), options_key, *digests)).encode())
    return cache_dir / f"{key.hexdigest()}.stcm"


@cache
def _release() -> str:
    """The compiler or its file format can change while the version stays, so the code counts."""
    code = hashlib.sha256()
    for path in sorted(Path(npu.__file__).parent.rglob("*.py")):
        code.update(path.read_bytes())
    return f"{version('stream-npu')}+{code.hexdigest()}"


def _claim(entry: Path) -> bool:
    """Mark an entry as just used, and tell whether it is there and intact."""
    with suppress(OSError):
        os.utime(entry)
    try:
        open_stcm(read_file(entry))
    except ModelError:
        return False
    return True


def _trim(cache_dir: Path, max_bytes: int) -> None:
    """Remove the least recently used entries. Another process may be doing the same."""
    now = time.time()
    total_bytes = 0
    for path, status in _newest_first(cache_dir, _ENTRY_PATTERN):
        total_bytes += status.st_size
        if total_bytes > max_bytes and now - status.st_mtime > _GRACE_S:
            _remove(path)
    for path, status in _newest_first(cache_dir, ".stc-*.partial"):
        if now - status.st_mtime > _ABANDONED_S:
            _remove(path)


def _newest_first(folder: Path, pattern: str) -> list[tuple[Path, os.stat_result]]:
    found = {}
    for path in folder.glob(pattern):
        with suppress(OSError):
            found[path] = path.stat()
    return sorted(found.items(), key=lambda item: item[1].st_mtime, reverse=True)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
