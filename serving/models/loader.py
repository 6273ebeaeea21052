"""Puts a source on the card, with all the compiling done in worker processes. Every call blocks."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from npu.compiler.analysis.batch_axis import keeps_rows_independent
from npu.compiler.compiled import CompiledModel
from npu.compiler.multicluster.plan import UNSPLIT
from npu.compiler.options import CompileOptions
from npu.hardware.access.holder import HeldCluster
from npu.hardware.spec import CardSpec
from npu.isa.tile import Shape
from npu.runtime.loading.models import open_model
from npu.runtime.multicluster.loading import Planned, RunnableModel, place_model, spec_to_plan_for
from npu.runtime.programs.outline import Outline
from npu.sources.access import blaming
from npu.sources.external_data import external_files
from npu.sources.resolve import fetched
from serving.models.compile_cache import CompiledFile, compiled_file
from serving.models.workers import Workers
from serving.repository.settling import DEFAULT_SETTLE_S, Snapshot
from serving.repository.spec import ModelConfig, Source
from serving.telemetry.compilations import Compilations


@dataclass(frozen=True)
class Loaded:
    model: RunnableModel
    rows_independent: bool
    stored_shapes: tuple[dict[str, Shape], ...]
    compilations: Compilations


@dataclass(frozen=True)
class Loader:
    """`precision` and `strict_fp16` are for the models whose configuration does not say.

    Whoever compiles for a load holds `turn`, which leaves a worker for requests of a new shape.
    """

    clusters: Sequence[HeldCluster]
    workers: Workers
    cache_dir: Path
    precision: str | None = None
    threads: int | None = None
    strict_fp16: bool = False
    level: int | None = None
    settle_s: float = DEFAULT_SETTLE_S
    turn: threading.Lock = field(default_factory=threading.Lock)

    def snapshot(self, source: Source) -> Snapshot:
        """Of a local model's file and its external data."""
        with fetched(source.location, access=source.access) as path, blaming(source.location):
            snapshot: Snapshot = self._in_turn(_snapshot_of_model, path)
        return snapshot

    def compile(
        self, source: Source, config: ModelConfig, abandoned: threading.Event
    ) -> CompiledFile:
        """Setting `abandoned` ends a download with an error."""
        return compiled_file(
            source,
            CompileOptions(config.precision or self.precision, config.keep_fp32, level=self.level),
            self.cache_dir,
            download=partial(self.workers.download, abandoned),
            compute=self._in_turn,
        )

    def _in_turn(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.turn:
            return self.workers.call(function, *arguments)

    def load(self, file: CompiledFile, config: ModelConfig) -> Loaded:
        count, compilations = config.clusters, Compilations()
        planner = partial(self._plan, compilations, spec_to_plan_for(count, self.clusters))
        compiled = open_model(file.path)
        strict = self.strict_fp16 if config.strict_fp16 is None else config.strict_fp16
        model = place_model(compiled, planner, count, self.clusters, self.threads, strict)
        return Loaded(model, keeps_rows_independent(compiled.graph), file.shapes, compilations)

    def _plan(
        self, compilations: Compilations, spec: CardSpec, compiled: CompiledModel, count: int
    ) -> Planned:
        outline = Outline.of(compiled)
        plan = self.workers.call(outline.plan_split, count, spec) if count > 1 else UNSPLIT
        make = partial(self.workers.call, replace(outline, plan=plan).make_program)
        return plan, compilations.counting(make)


def _snapshot_of_model(path: Path) -> Snapshot:
    before_reading = Snapshot.of([path])
    external = Snapshot.of(path.parent / location for location in external_files(path))
    return Snapshot(before_reading.entries + external.entries)
