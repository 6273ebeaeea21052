"""The daemon's cache of compiled models, keyed by the source's content and the options."""

import operator
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import npu
from npu.compiler.compiled import CompiledModel
from npu.compiler.options import CompileOptions
from npu.disk_cache import DiskCache, source_digest
from npu.errors import ModelError, StorageError
from npu.files import SourceReadError
from npu.isa.tile import Shape
from npu.runtime.loading.checksum import HashedModel
from npu.runtime.loading.models import open_model
from npu.runtime.loading.stcm_files import check_intact
from npu.runtime.programs.signature import Signature
from npu.sources.addresses import naming_source
from npu.sources.resolve import fetched, is_remote
from npu.sources.source_file import SourceFile
from serving.core.config import ModelConfig
from serving.core.tensors import Tensors
from serving.errors import IncompleteModelError
from serving.models.graph_inputs import configure_inputs
from serving.repository.spec import Source

MAX_CACHE_BYTES = 8 << 30

# Whoever was just given an entry has this long to open it, however full the cache is.
_GRACE_S = 60
_NO_CONFIG = ModelConfig()


@dataclass(frozen=True)
class CompiledFile:
    """A .stcm with no programs. `shapes` are the input shapes of a .stcm source's programs."""

    path: Path
    shapes: tuple[dict[str, Shape], ...] = ()
    defaults: Tensors = field(default_factory=dict)  # Of the configuration's optional inputs.


def compiled_file(
    source: Source,
    options: CompileOptions,
    cache_dir: Path,
    max_bytes: int = MAX_CACHE_BYTES,
    download: Callable[..., Any] = operator.call,
    compute: Callable[..., Any] = operator.call,
    config: ModelConfig = _NO_CONFIG,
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
    has_optional = any(each.optional for each in config.inputs)  # Their defaults are in the source.
    if source.sha256 and is_remote(source.location) and not has_optional:
        # If the model is one ONNX file, its checksum gives the key with no download.
        entry = models.entry(_release(), options.key, source.sha256)
        if entry.exists() and compute(_is_usable, models, entry):
            return CompiledFile(entry)
    with (
        fetched(source.location, cache_dir, source.policy, download) as path,
        naming_source(source.location),
    ):
        compiled: CompiledFile = compute(_compile, path, source.sha256, options, config, models)
    models.evict()
    return compiled


def _compile(
    path: Path, sha256: str | None, options: CompileOptions, config: ModelConfig, models: DiskCache
) -> CompiledFile:
    try:
        hashed = HashedModel.read(path)
    except ModelError as error:
        raise IncompleteModelError(str(error)) from error
    with closing(hashed):
        if sha256:
            hashed.verify(sha256)
        try:
            return _cached(hashed, options, config, models)
        except SourceReadError as error:
            raise IncompleteModelError(str(error)) from error


def _cached(
    hashed: HashedModel, options: CompileOptions, config: ModelConfig, models: DiskCache
) -> CompiledFile:
    """Only bytes that match the digests are compiled, so the key holds if a file changes."""
    model, digests = hashed.model, hashed.digests
    if isinstance(model, CompiledModel):
        model = open_model(model, options)
        shapes = Signature(model.graph).shapes_of(model.programs)
        key = f"as compiled, at -O{model.level}"
        result = CompiledFile(models.entry(_release(), key, *digests), shapes)
    else:
        edits = configure_inputs(model, config)
        entry = models.entry(_release(), options.key, *edits.key, *digests)
        result = CompiledFile(entry, defaults=edits.defaults)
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
        with closing(SourceFile(entry)) as file:
            check_intact(file)
    except ModelError:
        return False
    return True
