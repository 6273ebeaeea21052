"""Puts a source on the card, with all the compiling done in worker processes. Every call blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from npu.compiler.batch_axis import keeps_rows_independent
from npu.hardware.holder import HeldCluster
from npu.isa.tile import Shape
from npu.runtime.loading import open_model
from npu.runtime.model import LoadedModel
from npu.runtime.outline import Outline
from serving.repository.cache import compiled_file
from serving.repository.spec import Source
from serving.worker import Workers


@dataclass(frozen=True)
class Loaded:
    model: LoadedModel
    rows_independent: bool
    stored_shapes: tuple[dict[str, Shape], ...]


@dataclass(frozen=True)
class Loader:
    """`precision` is for the models whose configuration has none."""

    clusters: Sequence[HeldCluster]
    workers: Workers
    cache_dir: Path
    precision: str | None = None
    threads: int | None = None

    def load(self, source: Source, precision: str | None) -> Loaded:
        file = self.workers.call(compiled_file, source, precision or self.precision, self.cache_dir)
        compiled = open_model(file.path)
        make = partial(self.workers.call, Outline.of(compiled).make_executable)
        model = LoadedModel(compiled, self.clusters, self.threads, make)
        return Loaded(model, keeps_rows_independent(compiled.graph), file.shapes)
