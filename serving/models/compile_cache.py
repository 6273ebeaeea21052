"""The daemon's cache of compiled models, keyed by the source's content and the options."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import npu
from npu.compiler.compiled import CompiledModel, open_stcm
from npu.compiler.options import CompileOptions
from npu.disk_cache import DiskCache, source_digest
from npu.errors import ModelError, StorageError
from npu.isa.tile import Shape
from npu.runtime.loading.checksum import HashedModel
from npu.runtime.loading.models import open_model, read_file
from npu.runtime.programs.signature import Signature
from npu.sources.addresses import naming_source
from npu.sources.resolve import fetched, is_remote
from serving.errors import IncompleteModelError
from serving.repository.spec import Source

MAX_CACHE_BYTES = 8 << 30

# Whoever was just given an entry has this long to open it, however full the cache is.
_GRACE_S = 60


@dataclass(frozen=True)
class CompiledFile:
    """A .stcm with no programs. `shapes` are the input shapes of a .stcm source's programs."""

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
    source.policy.check(source.location)
    models = DiskCache(cache_dir, ".stcm", max_bytes, _GRACE_S)
    try:
        models.create()
    except OSError as error:
        raise StorageError(f"cannot make the cache folder {cache_dir}: {error.strerror}") from error
    if source.sha256 and is_remote(source.location):
        # If the model is one ONNX file, its checksum gives the key with no download.
        entry = models.entry(_release(), options.key, source.sha256)
        if entry.exists() and compute(_is_usable, models, entry):
            return CompiledFile(entry)
    with (
        fetched(source.location, cache_dir, source.policy, download) as path,
        naming_source(source.location),
    ):
        compiled: CompiledFile = compute(_compile, path, source.sha256, options, models)
    models.evict()
    return compiled


def _compile(
    path: Path, sha256: str | None, options: CompileOptions, models: DiskCache
) -> CompiledFile:
    try:
        hashed = HashedModel.read(path)
    except ModelError as error:
        raise IncompleteModelError(str(error)) from error
    if sha256:
        hashed.verify(sha256)
    # The key is of the bytes in memory, so it is right even if a file is being replaced.
    model, digests = hashed.model, hashed.digests
    if isinstance(model, CompiledModel):
        model = open_model(model, options)
        shapes = Signature(model.graph).shapes_of(model.programs)
        key = f"as compiled, at -O{model.level}"
        result = CompiledFile(models.entry(_release(), key, *digests), shapes)
    else:
        result = CompiledFile(models.entry(_release(), options.key, *digests))
    if not _is_usable(models, result.path):
        replace(open_model(model, options, self_contained=True), programs=()).save(result.path)
    return result


@cache
def _release() -> tuple[str, str | None]:
    return version("stream-npu"), source_digest(Path(npu.__file__).parent)


def _is_usable(models: DiskCache, entry: Path) -> bool:
    """Whether an entry exists and is intact. It is marked as just used."""
    models.touch(entry)
    try:
        open_stcm(read_file(entry))
    except ModelError:
        return False
    return True
