"""One loaded version of a model: its engine and its counters."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from npu.errors import DeviceFullError, quoted
from npu.generation.core import GenerationCore
from npu.hardware.access.holder import HeldCluster
from npu.memory_budget import MemoryBudget
from npu.runtime.device.clusters import first_working
from serving.backends.backend import Backend
from serving.backends.engine import BackendEngine
from serving.core.interface import ModelInterface
from serving.core.request import InferRequest
from serving.core.tensors import Tensors
from serving.engines.batching.batcher import Batcher
from serving.engines.engine import Engine, InferResult
from serving.engines.ensembles.engine import Ensemble, EnsembleHost
from serving.engines.generation.generator import Generator, GeneratorHooks
from serving.engines.queue import QueueLimits
from serving.engines.scheduler import Scheduler
from serving.engines.sequences.engine import SequenceBatcher
from serving.errors import (
    Outcome,
    ParameterError,
    UnavailableModelError,
    UnsupportedError,
    outcome_of,
)
from serving.models.loader import LoadedVersion
from serving.repository.spec import ModelSpec
from serving.tasks.kinds import NoTask
from serving.tasks.task import Task, TaskHost
from serving.telemetry.metrics import Metrics
from serving.telemetry.sequences import SequenceSeries
from serving.telemetry.statistics import RunTiming, Statistics
from serving.workers.decoders import Decoders

# Classifying more scores than this, or encoding more strings, would hold up the event loop.
_QUICK_ELEMENTS = 10_000

_Task = TypeVar("_Task", bound=Task)


@dataclass(frozen=True)
class SharedServices:
    """What all models share. `make_room` evicts a model to free DDR, and says if it did."""

    scheduler: Scheduler
    metrics: Metrics
    limits: QueueLimits
    memory: MemoryBudget
    make_room: Callable[["ServedModel"], Awaitable[bool]]
    decoders: Decoders
    find: Callable[[str, str], "ServedModel"]  # By name and version.


class ServedModel:
    """Use it from one event loop. Only a language model has a `generator`, which is its engine.

    `engine` runs the raw tensors. `engines` has that, and those of its `task`.
    """

    def __init__(
        self, spec: ModelSpec, version: int, loaded: LoadedVersion, services: SharedServices
    ) -> None:
        self.name, self.version, self.config = spec.name, str(version), spec.config
        self.model, self.interface = loaded.model, loaded.interface
        self.compilations, self.pin = loaded.compilations, loaded.pin
        self.statistics = Statistics()
        self.last_used_ns = time.monotonic_ns()
        self._services, self._loaded = services, loaded
        self._series = services.metrics.add_model(self.name, self.version)
        limits = services.limits.tightened(spec.config.queue)
        self.generator = self._generator(loaded.core, limits) if loaded.core else None
        self.engine = self.generator or self._tensor_engine(spec, limits)
        self.ensemble = self.engine if isinstance(self.engine, Ensemble) else None
        self.sequences = self.engine if isinstance(self.engine, SequenceBatcher) else None
        self._in_flight = self.holders = 0
        self._idle = asyncio.Event()
        self.task = loaded.task if isinstance(loaded.task, Task) else None
        self.engines = [
            self.engine,
            *(self.sequences.batchers.values() if self.sequences else ()),
            *(self.task.start(self._host(self.task, limits)) if self.task else ()),
        ]
        for engine in self.engines:
            services.scheduler.add(engine)

    def _tensor_engine(self, spec: ModelSpec, limits: QueueLimits) -> Engine:
        services, npc_clusters = self._services, self._services.scheduler.npc_clusters
        if isinstance(self._loaded.task, Backend):
            return BackendEngine(self._loaded.task, self.interface, self._count_run)
        if spec.config.steps:
            make_room = partial(services.make_room, self)
            host = EnsembleHost(services.find, npc_clusters, make_room, self._count_run)
            return Ensemble(self.name, spec.config, self.interface, host)
        if layout := self._loaded.sequences:
            batchers = {each: self._batcher(layout.inner, limits, each) for each in npc_clusters}
            series = SequenceSeries(services.metrics.sequences, self.name, self.version)
            return SequenceBatcher(self.name, layout, batchers, limits, services.memory, series)
        return self._batcher(self.interface, limits)

    def _batcher(
        self, interface: ModelInterface, limits: QueueLimits, home: HeldCluster | None = None
    ) -> Batcher:
        assert self.model is not None
        return Batcher(
            self.name,
            self.model,
            interface,
            self.compilations,
            self.config.queue,
            limits,
            self._services.memory,
            self._services.scheduler.wake,
            self._count_run,
            home,
        )

    def can_run(self) -> bool:
        """Whether it has healthy NPC clusters: for every part or member, if it has several."""
        if runner := self.model or self.ensemble:
            return runner.can_run()
        return first_working(self._services.scheduler.npc_clusters) is not None

    @property
    def is_idle(self) -> bool:
        return not (self._in_flight or self.holders)

    def _host(self, task: Task, limits: QueueLimits) -> TaskHost:
        services, counts = self._services, not isinstance(self.task, Backend)
        return TaskHost(
            self.name,
            self.version,
            services.scheduler,
            limits,
            services.memory,
            services.metrics,
            partial(services.make_room, self),
            self._count_run if counts else lambda _run: None,
            self._count_result if counts else lambda _queue_ns, _run: None,
            services.metrics.task_inputs.labels(self.name, self.version, task.name).inc,
            self.infer,
            self.interface.max_batch_size if self.interface.batching else 1,
            services.decoders,
        )

    def task_of(self, kind: type[_Task], what: str) -> _Task:
        """Its task, for a route that needs one of this class. `what` is as in "embed text"."""
        task = self._loaded.task
        if isinstance(task, kind):
            return task
        reason = task.reason if isinstance(task, NoTask) else f"its task is {task.name}"
        message = f"model {quoted(self.name)} cannot {what}: {reason}"
        raise ParameterError(message, "model", "model_not_supported")

    @property
    def queued(self) -> int:
        return sum(engine.queued for engine in self.engines)

    def abort(self, error: Exception) -> None:
        for engine in self.engines:
            engine.abort(error)

    def _generator(self, core: GenerationCore, limits: QueueLimits) -> Generator:
        services, scheduler = self._services, self._services.scheduler
        statistics = services.metrics.generation(self.name, self.version, core.context_length)
        hooks = GeneratorHooks(
            scheduler.wake,
            partial(services.make_room, self),
            self._series.batch_rows.observe,
            self._count_sequence,
        )
        return Generator(core, scheduler.npc_clusters, limits, services.memory, statistics, hooks)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The span of one request. However it ends it is counted, and `retire` waits for it."""
        self._in_flight += 1
        started_ns = self.last_used_ns = time.monotonic_ns()
        outcome = Outcome.OK
        try:
            yield
        except BaseException as error:
            outcome = outcome_of(error)
            raise
        finally:
            total_ns = time.monotonic_ns() - started_ns
            self.statistics.count_request(outcome, total_ns)
            self._series.requests[outcome].inc()
            # Only answers are timed: refusals are instant, and would make an overload look fast.
            if outcome is Outcome.OK:
                self._series.total_seconds.observe(total_ns / 1e9)
            self._in_flight -= 1
            if self.is_idle:
                self._idle.set()

    @contextmanager
    def held(self) -> Iterator[None]:
        """The span of a request to an ensemble that it is a member of. `retire` waits for it."""
        self.holders += 1
        try:
            yield
        finally:
            self.holders -= 1
            if self.is_idle:
                self._idle.set()

    async def infer(self, request: InferRequest) -> Tensors:
        """Check, queue and run a request. Cancelling it stops its work."""
        if request.sequence:
            self._check_is_stateful()
        return (await self.run(request)).outputs

    async def run(self, request: InferRequest) -> InferResult:
        """As `infer`, with what an ensemble needs to know of its step."""
        while True:
            try:
                result = await self.engine.infer(request)
                break
            except DeviceFullError:
                if not await self._services.make_room(self):
                    raise
        self._count_result(result.queue_ns, result.run)
        answer = partial(self.interface.for_caller, result.outputs, request.outputs, result.labels)
        is_slow = False
        if request.outputs or self.interface.gives_strings:
            slow = (
                x for k, x in result.outputs.items() if request.outputs.get(k) or x.dtype.hasobject
            )
            is_slow = sum(each.size for each in slow) > _QUICK_ELEMENTS
        outputs = await asyncio.to_thread(answer) if is_slow else answer()
        return InferResult(outputs, result.queue_ns, result.run, result.npc_cluster, result.labels)

    def _check_is_stateful(self) -> None:
        """Or the caller would take answers that remember nothing for those of a sequence."""
        if self.ensemble:
            self.ensemble.check_is_ready()
        members = self.ensemble.members() if self.ensemble else ()
        if not (self.sequences or any(each.config.sequences for each in members)):
            raise UnsupportedError(
                f"model {quoted(self.name)} keeps no state, as it has no sequence_batching, so "
                '"sequence_id", "sequence_start" and "sequence_end" are not supported'
            )

    def _count_result(self, queue_ns: int, run: RunTiming) -> None:
        self.statistics.count_result(queue_ns, run)
        self._series.queue_seconds.observe(queue_ns / 1e9)
        self._series.compute_seconds.observe(run.total_ns / 1e9)

    def _count_sequence(self, queue_ns: int, run: RunTiming) -> None:
        """As in Triton's vLLM backend, the statistics take each sequence for a run of one row."""
        self.statistics.count_run(run)
        self._count_result(queue_ns, run)

    def _count_run(self, run: RunTiming) -> None:
        self.statistics.count_run(run)
        self._series.batch_rows.observe(run.rows)

    async def until_idle(self) -> None:
        while not self.is_idle:
            self._idle.clear()
            await self._idle.wait()

    async def retire(self) -> None:
        """Drain its requests and unload it. The registry must no longer hand it out."""
        await self.until_idle()
        self.abort(UnavailableModelError("the model has been unloaded"))
        for engine in self.engines:
            await self._services.scheduler.remove(engine)
        if self.task:
            self.task.close()
        self._services.metrics.remove_model(self.name, self.version)
        if self.generator:
            self.generator.close()
        self._loaded.close()
        if self.pin:
            self.pin.release()
