"""One loaded version of a model: its queue and its counters."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from npu.errors import DeviceFullError, TiedAxesError
from serving.core.request import InferRequest
from serving.core.tensors import Tensors
from serving.engines.batch import Job, JobResult
from serving.engines.queue import ModelQueue, QueueLimits
from serving.engines.scheduler import Scheduler
from serving.errors import Outcome, outcome_of
from serving.models.loader import LoadedVersion
from serving.repository.spec import ModelSpec
from serving.telemetry.metrics import Metrics
from serving.telemetry.statistics import RunTiming, Statistics

_LOWEST_PRIORITY = 2**64


@dataclass(frozen=True)
class SharedServices:
    """What all models share. `make_room` evicts a model to free DDR, and says if it did."""

    scheduler: Scheduler
    metrics: Metrics
    limits: QueueLimits
    make_room: Callable[["ServedModel"], Awaitable[bool]]


class ServedModel:
    """Use it from one event loop."""

    def __init__(
        self, spec: ModelSpec, version: int, loaded: LoadedVersion, services: SharedServices
    ) -> None:
        self.name, self.version = spec.name, str(version)
        self.model, self.interface = loaded.model, loaded.interface
        self.compilations = loaded.compilations
        self.statistics = Statistics()
        self.last_used_ns = time.monotonic_ns()
        self._services = services
        self._policy = policy = spec.config.queue
        limits = replace(services.limits, requests=policy.max_requests or services.limits.requests)
        self.queue = ModelQueue(
            self.model, self.compilations, limits, self.interface.batching, services.scheduler.wake
        )
        self._series = services.metrics.add_model(self.name, self.version)
        self._in_flight = 0
        self._idle = asyncio.Event()
        services.scheduler.add(self.queue, self._count_run)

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
        """Check, queue and run a request. One that is cancelled while it waits never runs."""
        while True:
            try:
                result = await self._run(request)
                break
            except DeviceFullError:
                if not await self._services.make_room(self):
                    raise
        self.statistics.count_result(result.queue_ns, result.run)
        self._series.queue_seconds.observe(result.queue_ns / 1e9)
        self._series.compute_seconds.observe(result.run.total_ns / 1e9)
        return self.interface.for_caller(result.outputs, request.outputs)

    async def _run(self, request: InferRequest) -> JobResult:
        policy, signature = self._policy, self.model.signature
        names = self.interface.output_names(request.outputs)
        inputs = self.interface.for_model(request.inputs)
        batchable = True
        try:
            signature.check_tensors(inputs)
        except TiedAxesError:  # It is for the general graph, whose rows may depend on each other.
            batchable = False
        rows = len(next(iter(inputs.values()))) if self.interface.max_batch_size and inputs else 1
        priority = request.priority
        if not 0 < priority <= (policy.priority_levels or priority):
            priority = policy.default_priority or _LOWEST_PRIORITY
        # As in Triton, a caller can shorten the model's timeout but not lengthen it.
        timeouts_s = (policy.timeout_s, policy.callers_set_timeout and request.timeout_s)
        future = asyncio.get_running_loop().create_future()
        job = Job(inputs, names, rows, priority, future, batchable)
        with self.queue.enqueued(job, min(filter(None, timeouts_s), default=None)):
            return await job.future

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
        await self._services.scheduler.remove(self.queue)
        self._services.metrics.remove_model(self.name, self.version)
        self.model.close()
