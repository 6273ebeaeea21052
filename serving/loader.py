"""Puts a source on the card, with all the compiling done in worker processes. Every call blocks."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from npu.compiler.batch_axis import keeps_rows_independent
from npu.compiler.options import CompileOptions
from npu.hardware.holder import HeldCluster
from npu.isa.tile import Shape
from npu.runtime.loading import open_model
from npu.runtime.model import LoadedModel
from npu.runtime.outline import Outline
from serving.repository.cache import CompiledFile, compiled_file
from serving.repository.spec import ModelConfig, Source
from serving.worker import Workers


@dataclass(frozen=True)
class Loaded:
    model: LoadedModel
    rows_independent: bool
    stored_shapes: tuple[dict[str, Shape], ...]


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
    turn: threading.Lock = field(default_factory=threading.Lock)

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
        compiled = open_model(file.path)
        make = partial(self.workers.call, Outline.of(compiled).make_executable)
        strict = self.strict_fp16 if config.strict_fp16 is None else config.strict_fp16
        model = LoadedModel(compiled, self.clusters, self.threads, make, strict)
        return Loaded(model, keeps_rows_independent(compiled.graph), file.shapes)
