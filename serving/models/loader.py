"""Compiles a model in worker processes and loads it on the card. Calls block, until cancelled."""

import logging
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from npu.cancellation import holding
from npu.compiler.analysis.batch_axis import keeps_rows_independent
from npu.compiler.compiled import CompiledModel
from npu.compiler.multicluster.plan import UNSPLIT
from npu.errors import DeviceMemoryError, InputError, ModelError, quoted
from npu.generation.core import GenerationCore
from npu.hardware.access.holder import HeldCluster
from npu.hardware.spec import CardSpec
from npu.isa.tile import Shape
from npu.memory_budget import MemoryBudget
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.load import Planned, RunnableModel, place_model, spec_to_plan_for
from npu.runtime.loading.models import open_model
from npu.runtime.programs.weightless import WeightlessModel
from npu.sources.resolve import fetched, is_remote
from serving.backends.backend import BackendSource
from serving.backends.kinds import kind_of, own_parameters, read_files, select_files
from serving.core.config import BuiltInBackend, ModelConfig
from serving.core.declared import declared_interface
from serving.core.interface import ModelInterface
from serving.core.options import ModelOptions
from serving.engines.sequences.layout import SequenceLayout
from serving.models.cache.pins import Pin
from serving.models.compile_cache import MAX_CACHE_BYTES, CompiledFile, compiled_file
from serving.models.language_model import check_settings, ready_core, text_interface
from serving.repository.local_models import snapshot_of_model
from serving.repository.settling import DEFAULT_SETTLE_S, Snapshot
from serving.repository.spec import ModelSpec, Source
from serving.security.source_credentials import SourceCredentials
from serving.tasks.kinds import NoTask, load_task
from serving.tasks.task import Task, TaskSource
from serving.telemetry.compilations import Compilations
from serving.workers.pool import Workers

_log = logging.getLogger(__name__)

_GENERATES = NoTask("it generates text; call /v1/completions or /v1/chat/completions")
_IS_ENSEMBLE = NoTask("it is an ensemble, which takes tensors")
_IS_STATEFUL = NoTask("it is stateful, and takes tensors")


@dataclass(frozen=True)
class LoadedVersion:
    model: RunnableModel | None  # None if it has no graph of its own.
    interface: ModelInterface
    compilations: Compilations
    pin: Pin | None  # On its entry in the cache.
    core: GenerationCore | None = None  # Of a language model.
    task: Task | NoTask = _GENERATES
    task_resources: ExitStack = field(default_factory=ExitStack)
    sequences: SequenceLayout | None = None  # Of a stateful model.

    @classmethod
    def of_ensemble(cls, config: ModelConfig) -> "LoadedVersion":
        """It has nothing on the card."""
        return cls(None, declared_interface(config), Compilations(), None, task=_IS_ENSEMBLE)

    def close(self) -> None:
        """Release its DDR."""
        self.task_resources.close()
        if self.core:
            self.core.close()
        if self.model:
            self.model.close()


@dataclass(frozen=True)
class Loader:
    """`defaults` are the options of a model whose configuration does not set them.

    A load compiles only while it holds `load_lock`, which leaves a worker free for new shapes.
    """

    npc_clusters: Sequence[HeldCluster]
    workers: Workers
    cache_dir: Path
    defaults: ModelOptions = field(default_factory=ModelOptions)
    threads: int | None = None
    settle_s: float = DEFAULT_SETTLE_S
    memory: MemoryBudget = field(default_factory=MemoryBudget)
    cache_limit_bytes: int = MAX_CACHE_BYTES
    credentials: SourceCredentials = field(default_factory=SourceCredentials)
    load_lock: threading.Lock = field(default_factory=threading.Lock)

    def snapshot(self, source: Source) -> Snapshot:
        """The status of a local model's files."""
        source.policy.check(source.location)
        snapshot: Snapshot = self._call_locked(snapshot_of_model, source.location)
        return snapshot

    def compile(self, source: Source, spec: ModelSpec) -> CompiledFile:
        source, download = self._with_credentials(source)
        return compiled_file(
            source,
            spec.config.options.with_defaults(self.defaults).for_compiler(),
            self.cache_dir,
            self.cache_limit_bytes,
            download,
            self._call_locked,
            spec.config,
            spec.may_fall_back,
        )

    def load_backend(
        self, source: Source, spec: ModelSpec, backend: BuiltInBackend
    ) -> LoadedVersion:
        """Read a built-in backend's files, and put its graphs on the card."""
        kind, parameters = kind_of(backend), own_parameters(spec.name, backend)
        if source.sha256:
            raise ModelError("sha256 does not cover a backend's files; name a commit in the source")
        check_settings(spec.config, is_language_model=False)
        interface, files = declared_interface(spec.config), self._read_files(source, kind.files)
        options, compilations = spec.config.options.with_defaults(self.defaults), Compilations()
        with holding(self.load_lock), ExitStack() as resources:
            planner = partial(self._plan, compilations, spec_to_plan_for(1, self.npc_clusters))
            target = LoadTarget(self.npc_clusters, self.threads, False, self.memory)
            placer = (spec.config, options, target, self.workers, planner, resources)
            task = kind.load(BackendSource(*placer, interface, parameters, files))
            return LoadedVersion(
                None, interface, compilations, None, None, task, resources.pop_all()
            )

    def _read_files(self, source: Source, names: Sequence[str]) -> dict[str, bytes]:
        if not (source.location and names):
            return {}
        source, download = self._with_credentials(source)
        call = download if is_remote(source.location) else operator.call
        select = partial(select_files, names)
        with fetched(source.location, None, source.policy, call, select=select) as bundle:
            return read_files(bundle)

    def _with_credentials(self, source: Source) -> tuple[Source, Callable[..., Any]]:
        """Credentials are read for each download, so that they can be rotated."""
        given = self.credentials if is_remote(source.location) else SourceCredentials()
        credentials = given.read()

        def download(function: Callable[..., Any], *arguments: Any) -> Any:
            with credentials.hidden_in_errors():
                return self.workers.download(function, *arguments, variables=credentials.variables)

        return replace(source, policy=credentials.added_to(source.policy)), download

    def _call_locked(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with holding(self.load_lock):
            return self.workers.call(function, *arguments)

    def load(self, file: CompiledFile, spec: ModelSpec) -> LoadedVersion:
        """Put the model on the card, check its configuration, and warm it up."""
        options = spec.config.options.with_defaults(self.defaults)
        count, strict = options.clusters or 1, bool(options.strict_fp16)
        compilations = Compilations()
        with holding(self.load_lock), ExitStack() as on_failure:
            planner = partial(self._plan, compilations, spec_to_plan_for(count, self.npc_clusters))
            # Once it is placed, the runtime holds a reservation for the weights.
            with self.memory.reserve(file.path.stat().st_size, "the model", lasting=True):
                compiled = open_model(file.path)
            check_settings(spec.config, is_language_model=compiled.decoder is not None)
            target = LoadTarget(self.npc_clusters, self.threads, strict, self.memory)
            model = place_model(compiled, planner, count, target)
            on_failure.callback(model.close)
            resources = on_failure.enter_context(ExitStack())
            task: Task | NoTask = _GENERATES
            layout = None
            if compiled.decoder:
                interface, tokens = text_interface(spec.config), options.kv_cache_tokens
                core = ready_core(compiled, model, self.npc_clusters, self.memory, tokens)
            elif spec.config.sequences:
                layout = _ready_layout(model, file, spec, keeps_rows_independent(compiled.graph))
                interface, core, task = layout.interface, None, _IS_STATEFUL
            else:
                rows_independent = keeps_rows_independent(compiled.graph)
                placer = (spec.config, options, target, self.workers, planner, resources)
                task = load_task(spec.name, TaskSource(*placer, compiled, model))
                del compiled  # Its weights are on the card now.
                interface, core = _ready_interface(model, file, spec, rows_independent), None
            on_failure.pop_all()
        if file.scratch:
            file.scratch.remove()
        return LoadedVersion(
            model, interface, compilations, file.pin, core, task, resources, layout
        )

    def _plan(
        self, compilations: Compilations, spec: CardSpec, compiled: CompiledModel, count: int
    ) -> Planned:
        outline = WeightlessModel.of(compiled)
        plan = self.workers.call(outline.plan_split, count, spec) if count > 1 else UNSPLIT
        make = partial(self.workers.call, replace(outline, plan=plan).make_program)
        return plan, compilations.counting(make)


def _ready_interface(
    model: RunnableModel, file: CompiledFile, spec: ModelSpec, rows_independent: bool
) -> ModelInterface:
    signature = model.signature
    interface = ModelInterface(
        signature.inputs, signature.outputs, spec.config, rows_independent, file.defaults
    )
    if interface.wants_batching and not interface.batching:
        message = "model %s is not batched: its rows may depend on each other"
        _log.warning(message, quoted(spec.name))
    configured = map(interface.model_shapes, spec.config.warmup_shapes)
    _warm_up(model, interface, [*file.shapes, *configured])
    return interface


def _ready_layout(
    model: RunnableModel, file: CompiledFile, spec: ModelSpec, rows_independent: bool
) -> SequenceLayout:
    if model.clusters_per_run > 1:
        raise ModelError("a sequence's state is on one NPC cluster, so its model cannot be split")
    layout = SequenceLayout(model.signature, spec.config, rows_independent, file.defaults)
    _warm_up(model, layout.inner, [*file.shapes, *layout.warmup_shapes(spec.config.warmup_shapes)])
    return layout


def _warm_up(
    model: RunnableModel, interface: ModelInterface, known: list[Mapping[str, Shape]]
) -> None:
    """Compile a program for each known shape and any static one, at each batch size."""
    model.warm()
    for shapes in known:
        model.prepare(shapes)
    declared = {name: each.shape for name, each in interface.inputs.items()}
    if interface.max_batch_size:
        declared = {name: (1, *shape[1:]) for name, shape in declared.items()}
    if not any(-1 in shape for shape in declared.values()):
        known = [*known, interface.model_shapes(declared)]
        with suppress(InputError):  # One row may be too few for it. Requests will get the error.
            model.prepare(known[-1])
    for shapes in known:
        with suppress(InputError, DeviceMemoryError):  # It will form smaller batches.
            for rows in interface.batching.preferred_sizes if interface.batching else ():
                model.prepare({name: (rows, *shape[1:]) for name, shape in shapes.items()})
