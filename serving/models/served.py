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
from npu.memory_budget import MemoryBudget
from npu.runtime.device.clusters import first_working
from serving.backends.backend import Backend
from serving.backends.engine import BackendEngine
from serving.core.request import InferRequest
from serving.core.tensors import Tensors
from serving.engines.batcher import Batcher
from serving.engines.engine import Engine
from serving.engines.generator import Generator, GeneratorHooks
from serving.engines.queue import QueueLimits
from serving.engines.scheduler import Scheduler
from serving.errors import Outcome, ParameterError, UnavailableModelError, outcome_of
from serving.models.loader import LoadedVersion
from serving.repository.spec import ModelSpec
from serving.tasks.kinds import NoTask
from serving.tasks.task import Task, TaskHost
from serving.telemetry.metrics import Metrics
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


class ServedModel:
    """Use it from one event loop. Only a language model has a `generator`, which is its engine.

    `engine` runs the raw tensors. `engines` has that, and those of its `task`.
    """

    def __init__(
        self, spec: ModelSpec, version: int, loaded: LoadedVersion, services: SharedServices
    ) -> None:
        self.name, self.version = spec.name, str(version)
        self.model, self.interface = loaded.model, loaded.interface
        self.compilations, self.pin = loaded.compilations, loaded.pin
        self.statistics = Statistics()
        self.last_used_ns = time.monotonic_ns()
        self._services, self._loaded = services, loaded
        self._series = services.metrics.add_model(self.name, self.version)
        limits = services.limits.tightened(spec.config.queue)
        self.generator = self._generator(loaded.core, limits) if loaded.core else None
        self.engine = self.generator or self._tensor_engine(spec, limits)
        self._in_flight = 0
        self._idle = asyncio.Event()
        self.task = loaded.task if isinstance(loaded.task, Task) else None
        self.engines = [
            self.engine,
            *(self.task.start(self._host(self.task, limits)) if self.task else ()),
        ]
        for engine in self.engines:
            services.scheduler.add(engine)

    def _tensor_engine(self, spec: ModelSpec, limits: QueueLimits) -> Engine:
        services = self._services
        if isinstance(self._loaded.task, Backend):
            return BackendEngine(self._loaded.task, self.interface, self._count_run)
        assert self.model is not None
        return Batcher(
            self.name,
            self.model,
            self.interface,
            self.compilations,
            spec.config.queue,
            limits,
            services.memory,
            services.scheduler.wake,
            self._count_run,
        )

    def can_run(self) -> bool:
        """Whether it has healthy NPC clusters: for every part, if it is split."""
        if self.model:
            return self.model.can_run()
        return first_working(self._services.scheduler.npc_clusters) is not None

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
            if not self._in_flight:
                self._idle.set()

    async def infer(self, request: InferRequest) -> Tensors:
        """Check, queue and run a request. Cancelling it stops its work."""
        while True:
            try:
                result = await self.engine.infer(request)
                break
            except DeviceFullError:
                if not await self._services.make_room(self):
                    raise
        self._count_result(result.queue_ns, result.run)
        answer = partial(self.interface.for_caller, result.outputs, request.outputs)
        if request.outputs or self.interface.gives_strings:
            slow = (
                x for k, x in result.outputs.items() if request.outputs.get(k) or x.dtype.hasobject
            )
            if sum(each.size for each in slow) > _QUICK_ELEMENTS:
                return await asyncio.to_thread(answer)
        return answer()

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
        while self._in_flight:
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
