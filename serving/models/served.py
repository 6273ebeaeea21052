"""One loaded version of a model, with the requests that are using it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from npu.errors import quoted
from npu.memory_budget import MemoryBudget
from npu.runtime.device.clusters import first_working
from serving.backends.backend import Backend
from serving.core.request import InferRequest
from serving.core.tensors import Tensors
from serving.engines.engine import InferResult
from serving.engines.ensembles.engine import Ensemble
from serving.engines.failures import with_room
from serving.engines.generation.generator import Generator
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
from serving.models.engine_builder import EngineBuilder
from serving.models.loader import LoadedVersion
from serving.repository.spec import ModelSpec
from serving.tasks.kinds import NoTask
from serving.tasks.task import Task, TaskHost
from serving.telemetry.counters import ModelCounters
from serving.telemetry.metrics import Metrics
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
    """Use it from one event loop. `engine` gets its inference requests."""

    def __init__(
        self, spec: ModelSpec, version: int, loaded: LoadedVersion, services: SharedServices
    ) -> None:
        self.name, self.version, self.config = spec.name, str(version), spec.config
        self.model, self.interface = loaded.model, loaded.interface
        self.compilations, self.pin = loaded.compilations, loaded.pin
        self.last_used_ns = time.monotonic_ns()
        self._services, self._loaded = services, loaded
        self._counters = ModelCounters(services.metrics, self.name, self.version)
        self.statistics = self._counters.statistics
        limits = services.limits.tightened(spec.config.queue)
        self.engine = EngineBuilder(
            spec,
            self.version,
            loaded,
            services.scheduler,
            limits,
            services.memory,
            services.metrics,
            self._counters,
            self._make_room,
            services.find,
        ).build()
        self._in_flight = self.holders = 0
        self._idle = asyncio.Event()
        self.task = loaded.task if isinstance(loaded.task, Task) else None
        of_task = self.task.start(self._host(self.task, limits)) if self.task else ()
        self._engines = [self.engine, *self.engine.inner, *of_task]
        for engine in self._engines:
            services.scheduler.add(engine)

    @property
    def generator(self) -> Generator | None:
        """Its engine, if it is a language model."""
        return self.engine if isinstance(self.engine, Generator) else None

    @property
    def ensemble(self) -> Ensemble | None:
        return self.engine if isinstance(self.engine, Ensemble) else None

    @property
    def sequence_batcher(self) -> SequenceBatcher | None:
        """Its engine, if it is a stateful model."""
        return self.engine if isinstance(self.engine, SequenceBatcher) else None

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
            self._make_room,
            self._counters.count_run if counts else lambda _run: None,
            self._counters.count_result if counts else lambda _queue_ns, _run: None,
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
        return sum(engine.queued for engine in self._engines)

    def abort(self, error: Exception) -> None:
        for engine in self._engines:
            engine.abort(error)

    def _make_room(self) -> Awaitable[bool]:
        return self._services.make_room(self)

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
            self._counters.count_request(outcome, time.monotonic_ns() - started_ns)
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
        result = await with_room(self._make_room, partial(self.engine.infer, request))
        self._counters.count_result(result.queue_ns, result.run)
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
        if not (self.sequence_batcher or any(each.config.sequences for each in members)):
            raise UnsupportedError(
                f"model {quoted(self.name)} keeps no state, as it has no sequence_batching, so "
                '"sequence_id", "sequence_start" and "sequence_end" are not supported'
            )

    async def until_idle(self) -> None:
        while not self.is_idle:
            self._idle.clear()
            await self._idle.wait()

    async def retire(self) -> None:
        """Drain its requests and unload it. The registry must no longer hand it out."""
        await self.until_idle()
        self.abort(UnavailableModelError("the model has been unloaded"))
        for engine in self._engines:
            await self._services.scheduler.remove(engine)
        if self.task:
            self.task.close()
        self._services.metrics.remove_model(self.name, self.version)
        self.engine.close()
        self._loaded.close()
        if self.pin:
            self.pin.release()
