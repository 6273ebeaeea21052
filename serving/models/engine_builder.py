"""Chooses and makes the engine of a loaded version."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from npu.generation.core import GenerationCore
from npu.hardware.access.holder import HeldCluster
from npu.memory_budget import MemoryBudget
from serving.backends.backend import Backend
from serving.backends.engine import BackendEngine
from serving.core.interface import ModelInterface
from serving.engines.batching.batcher import Batcher
from serving.engines.engine import ModelEngine
from serving.engines.ensembles.engine import Ensemble, EnsembleHost
from serving.engines.ensembles.members import Find
from serving.engines.generation.generator import Generator, GeneratorHooks
from serving.engines.queue import QueueLimits
from serving.engines.scheduler import Scheduler
from serving.engines.sequences.engine import SequenceBatcher
from serving.engines.sequences.layout import SequenceLayout
from serving.models.loader import LoadedVersion
from serving.repository.spec import ModelSpec
from serving.telemetry.counters import ModelCounters
from serving.telemetry.metrics import Metrics
from serving.telemetry.sequences import SequenceSeries


@dataclass(frozen=True)
class EngineBuilder:
    spec: ModelSpec
    version: str
    loaded: LoadedVersion
    scheduler: Scheduler
    limits: QueueLimits
    memory: MemoryBudget
    metrics: Metrics
    counters: ModelCounters
    make_room: Callable[[], Awaitable[bool]]  # Evicts a model to free DDR, and says if it did.
    find: Find

    def build(self) -> ModelEngine:
        spec, loaded, count_run = self.spec, self.loaded, self.counters.count_run
        if loaded.core:
            return self._generator(loaded.core)
        if isinstance(loaded.task, Backend):
            return BackendEngine(loaded.task, loaded.interface, count_run)
        if spec.config.steps:
            host = EnsembleHost(self.find, self.scheduler.npc_clusters, self.make_room, count_run)
            return Ensemble(spec.name, spec.config, loaded.interface, host)
        if loaded.sequences:
            return self._sequence_batcher(loaded.sequences)
        return self._batcher(loaded.interface)

    def _generator(self, core: GenerationCore) -> Generator:
        scheduler, counters = self.scheduler, self.counters
        statistics = self.metrics.generation(self.spec.name, self.version, core.context_length)
        hooks = GeneratorHooks(
            scheduler.wake, self.make_room, counters.count_batch, counters.count_generation
        )
        return Generator(core, scheduler.npc_clusters, self.limits, self.memory, statistics, hooks)

    def _sequence_batcher(self, layout: SequenceLayout) -> SequenceBatcher:
        batchers = {each: self._batcher(layout.inner, each) for each in self.scheduler.npc_clusters}
        series = SequenceSeries(self.metrics.sequences, self.spec.name, self.version)
        return SequenceBatcher(self.spec.name, layout, batchers, self.limits, self.memory, series)

    def _batcher(self, interface: ModelInterface, home: HeldCluster | None = None) -> Batcher:
        assert self.loaded.model is not None
        return Batcher(
            self.spec.name,
            self.loaded.model,
            interface,
            self.loaded.compilations,
            self.spec.config.queue,
            self.limits,
            self.memory,
            self.scheduler.wake,
            self.counters.count_run,
            home,
        )
