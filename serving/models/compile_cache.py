"""Gets a compiled model from the cache, which is keyed by content and options, or compiles it."""

import logging
import operator
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import npu
from npu.compiler.compiled import CompiledModel
from npu.compiler.options import CompileOptions
from npu.disk_cache import source_digest
from npu.errors import ModelError, StorageError
from npu.files import SourceReadError
from npu.isa.tile import Shape
from npu.runtime.loading.checksum import NOT_COVERED, HashedModel
from npu.runtime.loading.language_models import LanguageModel
from npu.runtime.loading.models import open_model
from npu.runtime.loading.selection import select_model
from npu.runtime.loading.stcm_files import check_intact
from npu.runtime.loading.task_files import problem_of, select_task_files
from npu.runtime.programs.signature import Signature
from npu.sources.addresses import naming_source, without_secrets
from npu.sources.bundle import Bundle, Folder, Selector
from npu.sources.local.source_file import SourceFile
from npu.sources.resolve import fetched, is_remote
from npu.sources.transfers import DEFAULT_LIMITS, Limits, SourceDownError
from serving.core.config import ModelConfig
from serving.core.tensors import Tensors
from serving.errors import IncompleteModelError
from serving.models.cache.folder import CacheFolder, digest
from serving.models.cache.pins import Pin
from serving.models.cache.records import Record, SourceRecord
from serving.models.cache.scratch import Scratch
from serving.models.graph_inputs import configure_inputs
from serving.repository.spec import Source
from serving.telemetry.redaction import without_credentials

_log = logging.getLogger(__name__)

MAX_CACHE_BYTES = 8 << 30
# For a download that has a copy to fall back on.
IMPATIENT = Limits(read_timeout_s=5, retry_delay_s=0.5, attempts=2, revalidates=True)

_REVALIDATING = Limits(revalidates=True)
_PIN_ATTEMPTS = 3
_NO_CONFIG = ModelConfig()


@dataclass(frozen=True)
class CompiledFile:
    """A .stcm with no programs. `shapes` are the input shapes of a .stcm source's programs.

    The file lasts as long as its `pin` in the cache or, if it is not cached, its `scratch` folder.
    """

    path: Path
    shapes: tuple[dict[str, Shape], ...] = ()
    defaults: Tensors = field(default_factory=dict)  # Of the configuration's optional inputs.
    pin: Pin | None = field(default=None, compare=False)
    scratch: Scratch | None = field(default=None, compare=False)

    def release(self) -> None:
        if self.pin:
            self.pin.release()
        if self.scratch:
            self.scratch.remove()


def compiled_file(
    source: Source,
    options: CompileOptions,
    cache_dir: Path,
    max_bytes: int = MAX_CACHE_BYTES,
    download: Callable[..., Any] = operator.call,
    compute: Callable[..., Any] = operator.call,
    config: ModelConfig = _NO_CONFIG,
    may_fall_back: bool = False,
) -> CompiledFile:
    """Fetch and check the source, and compile it unless the cache has the result.

    With `may_fall_back`, a remote source that is down gives what it last gave, whichever release
    compiled that. The slow steps are done by `download(function, *arguments)`, and likewise by
    `compute`.
    """
    source.policy.check(source.location)
    (folder := CacheFolder(cache_dir, max_bytes)).create()
    load = _Load(source, options, config, folder, download, compute)
    try:
        file = load.by_checksum() or load.from_source(may_fall_back)
    except BaseException:
        load.scratch.remove()
        raise
    if not file.scratch:
        load.scratch.remove()
    return file


@dataclass(frozen=True)
class _Load:
    source: Source
    options: CompileOptions
    config: ModelConfig
    folder: CacheFolder
    download: Callable[..., Any]
    compute: Callable[..., Any]
    scratch: Scratch = field(default_factory=Scratch)

    def by_checksum(self) -> CompiledFile | None:
        """A checksum gives the key with no download, unless the source is a .stcm file."""
        has_optional = any(each.optional for each in self.config.inputs)  # The source has defaults.
        if not self.source.sha256 or not is_remote(self.source.location) or has_optional:
            return None
        for rest in ([problem_of(NOT_COVERED)], []):
            record = Record(digest(_release(), self.options.key, self.source.sha256, *rest))
            if (file := self._pinned(record)) and self.compute(_is_usable, file.path):
                self._remember(record)
                return file
        return None

    def from_source(self, may_fall_back: bool) -> CompiledFile:
        location, last = self.source.location, self._record.read()
        copy = self._pinned(last) if last and may_fall_back else None
        limits = IMPATIENT if copy else _REVALIDATING if last else DEFAULT_LIMITS
        with ExitStack() as pinned, ExitStack() as downloaded:
            if copy:
                pinned.callback(copy.release)
            call = self.download if is_remote(location) else partial(_selected, self.compute)
            policy = self.source.policy
            fetch = fetched(
                location, self.scratch.path, policy, call, limits, select_model, select_task_files
            )
            try:
                bundle = downloaded.enter_context(fetch)
                if bundle.is_outage and self.source.needs_settings:
                    raise SourceDownError(bundle.problem)
            except SourceDownError as error:
                if not (copy and self.compute(_is_usable, copy.path)):
                    raise
                _log.warning("loading the cached copy instead: %s", without_credentials(str(error)))
                pinned.pop_all()
                return copy
            pinned.close()  # So that its successor may take its room.
            with naming_source(location):
                return self._compiled(bundle, [last.entry_key] if last else [])

    def _compiled(self, bundle: Bundle, outdated: list[str]) -> CompiledFile:
        output = self.scratch.path / "model.stcm"
        arguments = (bundle, self.source, self.options, self.config, self.folder, output)
        # Another daemon may evict an entry between the worker's look at it and the pin.
        for _ in range(_PIN_ATTEMPTS):
            record: Record = self.compute(_compile, *arguments)
            is_new = output.exists()
            if file := self._added(output, record, outdated) if is_new else self._pinned(record):
                break
        else:
            raise StorageError(f"cannot open its entry in the cache folder {self.folder.path}")
        if file.pin:
            self._remember(record)
        else:
            self._record.remove()  # It is no longer what the source last gave.
        return file

    def _added(self, output: Path, record: Record, outdated: list[str]) -> CompiledFile:
        entry = self.folder.entry(record.entry_key)
        try:
            pin = self.folder.add(output, entry, outdated)
        except StorageError as error:
            self._warn_uncached(error)
            return CompiledFile(output, record.shapes, record.defaults, scratch=self.scratch)
        return CompiledFile(entry, record.shapes, record.defaults, pin)

    def _pinned(self, record: Record) -> CompiledFile | None:
        pin = self.folder.pin(entry := self.folder.entry(record.entry_key))
        return CompiledFile(entry, record.shapes, record.defaults, pin) if pin else None

    @property
    def _record(self) -> SourceRecord:
        return SourceRecord(self.folder, self.source, self.options, self.config)

    def _remember(self, record: Record) -> None:
        last = self._record.read()
        if is_remote(self.source.location) and not (last and last.entry_key == record.entry_key):
            try:
                self._record.write(record, self.scratch.path)
            except StorageError as error:
                self._warn_uncached(error)

    def _warn_uncached(self, error: StorageError) -> None:
        location = without_secrets(self.source.location)
        _log.warning("%s: loading it uncached: %s", location, str(error))


def _selected(compute: Callable[..., Any], select: Selector, folder: Folder) -> Any:
    try:
        return compute(select, folder)
    except ModelError as error:
        raise IncompleteModelError(str(error)) from error


def _compile(
    bundle: Bundle,
    source: Source,
    options: CompileOptions,
    config: ModelConfig,
    folder: CacheFolder,
    output: Path,
) -> Record:
    """It writes `output` only if the cache lacks the entry."""
    try:
        hashed = HashedModel.read(bundle)
    except ModelError as error:
        raise IncompleteModelError(str(error)) from error
    with closing(hashed):
        files = hashed.verify(source.sha256) if source.sha256 else hashed.task_files
        try:
            return _compile_hashed(hashed, files, options, config, folder, output)
        except SourceReadError as error:
            raise IncompleteModelError(str(error)) from error


def _compile_hashed(
    hashed: HashedModel,
    files: Mapping[str, bytes],
    options: CompileOptions,
    config: ModelConfig,
    folder: CacheFolder,
    output: Path,
) -> Record:
    """Only bytes that match the digests are compiled, so the key holds if a file changes."""
    model = hashed.model
    if isinstance(model, CompiledModel):
        model = open_model(model, options)
        shapes = Signature(model.graph).shapes_of(model.programs)
        key = digest(_release(), f"as compiled, at -O{model.level}", hashed.sha256())
        record = Record(key, shapes)
    elif isinstance(model, LanguageModel):
        record = Record(digest(_release(), options.key, hashed.sha256()))
    else:
        edits = configure_inputs(model, config)
        problem = problem_of(files)
        contents = [hashed.graph_sha256(), problem] if problem else [hashed.sha256()]
        key = digest(_release(), options.key, *edits.key, *contents)
        record = Record(key, defaults=edits.defaults)
    entry = folder.entry(record.entry_key)
    if entry.exists():
        if _is_usable(entry):
            return record
        with suppress(OSError):
            entry.unlink()
    if isinstance(model, LanguageModel):
        model.compile(options).save(output)
    else:
        compiled = open_model(model, options, self_contained=True)
        kept = compiled.files if isinstance(model, CompiledModel) else files
        replace(compiled, programs=(), files=kept).save(output)
    return record


@cache
def _release() -> tuple[str, str | None]:
    return version("stream-npu"), source_digest(Path(npu.__file__).parent)


def _is_usable(entry: Path) -> bool:
    try:
        with closing(SourceFile(entry)) as file:
            check_intact(file)
    except ModelError:
        return False
    return True
