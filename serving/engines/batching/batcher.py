"""The engine for dynamic batching: each step is a batch of whole requests."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator

from npu.errors import TiedAxesError
from npu.hardware.access.holder import HeldCluster
from npu.memory_budget import MemoryBudget
from npu.runtime.load import RunnableModel
from serving.core.config import QueuePolicy
from serving.core.interface import ModelInterface
from serving.core.request import InferRequest
from serving.engines.alarm import Alarm
from serving.engines.batching.batch import Batch
from serving.engines.batching.compiling import CompileQueue
from serving.engines.batching.job import Job
from serving.engines.batching.job_queue import JobQueue
from serving.engines.engine import Engine, InferResult, ModelEngine, max_running_steps
from serving.engines.queue import QueueLimits
from serving.telemetry.compilations import Compilations
from serving.telemetry.statistics import RunTiming

_LOWEST_PRIORITY = 2**64
# How far down the queue a batch looks for requests of its shape.
_SEARCH_DEPTH = 256
# Under concurrent load, the batcher waits this long to reach the previous batch size. A single
# client is not delayed.
_FILL_WAIT_NS = 3_000_000
# One batch in this many waits for an extra request, to find out whether the load has grown.
_GROWTH_PROBE_INTERVAL = 8
# A request is short beside one with this many times its bytes.
_SHORT_RATIO = 16


class Batcher(ModelEngine):
    """A request whose shapes have no compiled program yet waits apart, and blocks no other.

    If the model's `policy` allows it, a caller can shorten the timeout of `limits`. With a `home`,
    its requests' state is on that NPC cluster, so it runs on no other.
    """

    def __init__(
        self,
        name: str,
        model: RunnableModel,
        interface: ModelInterface,
        compilations: Compilations,
        policy: QueuePolicy,
        limits: QueueLimits,
        memory: MemoryBudget,
        wake: Callable[[Engine], None],
        on_run: Callable[[RunTiming], None],
        home: HeldCluster | None = None,
    ) -> None:
        self._home = (home,) if home else None
        self._model, self._interface, self._compilations = model, interface, compilations
        self._policy, self._memory, self._wake, self._on_run = policy, memory, wake, on_run
        self._queue, self._timeout_s = JobQueue(limits), limits.timeout_or_inf_s
        self._compiling = CompileQueue(name, model, compilations, self._make_ready)
        self._running: list[Batch] = []
        self._max_running = max_running_steps()
        batching = interface.batching
        self._batch_sizes = batching.preferred_sizes if batching else ()
        self._max_delay_ns = round(batching.max_delay_s * 1e9) if batching else 0
        self._delay = Alarm(lambda: wake(self))
        self._expected_requests = 1  # The size of the previous batch, in requests.
        self._batch_numbers = itertools.count()

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def npc_clusters(self) -> tuple[HeldCluster] | None:
        return self._home

    async def infer(self, request: InferRequest) -> InferResult:
        job = self._checked(request)
        self._queue.add(job)
        try:
            if self._model.is_prepared(job.shapes):
                self._make_ready(job)
            else:
                self._compiling.add(job)
            return await job.future
        except BaseException:
            self._queue.discard(job)
            self._compiling.discard(job)
            for batch in self._running:
                batch.stop_if_abandoned()
            raise
        finally:
            del job  # An error's traceback has this frame, and the cycle would keep the inputs.

    def next_step(self, npc_cluster: HeldCluster) -> Batch | None:
        waiting = self._queue.in_order()
        if len(self._running) >= self._max_running:
            waiting = self._short_ones(waiting)
        if (first := next(waiting, None)) is None:
            return None
        jobs = self._batch(first, waiting) if self._batch_sizes and first.batchable else [first]
        if not jobs:
            return None
        self._queue.take(jobs)
        batch = Batch(
            jobs, self._model, self._compilations, self._memory, self._finish, not self._home
        )
        self._running.append(batch)
        return batch

    def abort(self, error: Exception) -> None:
        self._queue.abort(error)
        self._compiling.abort()
        self._delay.cancel()
        for batch in self._running:
            for job in batch.jobs:
                job.resolve(error)

    def _checked(self, request: InferRequest) -> Job:
        policy, interface = self._policy, self._interface
        names = interface.output_names(request.outputs)
        inputs = interface.for_model(request.inputs)
        batchable = True
        try:
            self._model.signature.check_tensors(inputs)
        except TiedAxesError:  # It is for the general graph, whose rows may depend on each other.
            batchable = False
        rows = len(next(iter(inputs.values()))) if interface.max_batch_size and inputs else 1
        priority, timeout_s = request.priority, self._timeout_s
        if not 0 < priority <= (policy.priority_levels or priority):
            priority = policy.default_priority or _LOWEST_PRIORITY
        if request.timeout_s and policy.callers_set_timeout:
            timeout_s = min(timeout_s, request.timeout_s)
        future = asyncio.get_running_loop().create_future()
        return Job(inputs, names, rows, priority, future, batchable, timeout_s)

    def _make_ready(self, job: Job) -> None:
        self._queue.make_ready(job)
        self._wake(self)

    def _short_ones(self, waiting: Iterator[Job]) -> Iterator[Job]:
        """Those that may run beside all the running batches, so that long ones stall no others."""
        most_bytes = min(batch.jobs[0].size_bytes for batch in self._running) // _SHORT_RATIO
        return (job for job in waiting if job.size_bytes < most_bytes)

    def _batch(self, first: Job, others: Iterator[Job]) -> list[Job]:
        """No jobs if it is worth waiting for more."""
        largest = self._batch_sizes[-1]
        jobs, rows = [first], first.rows
        for job in itertools.islice(others, _SEARCH_DEPTH):
            if rows >= largest:
                break
            if job.batchable and job.row_shapes == first.row_shapes and rows + job.rows <= largest:
                jobs.append(job)
                rows += job.rows
        fill_wait_ns = _FILL_WAIT_NS if len(jobs) < self._expected_requests else 0
        due_ns = first.queued_ns + max(self._max_delay_ns, fill_wait_ns)
        if rows < largest and time.monotonic_ns() < due_ns:
            self._delay.set(due_ns)
            return []
        probes_growth = len(jobs) > 1 and next(self._batch_numbers) % _GROWTH_PROBE_INTERVAL == 0
        self._expected_requests = len(jobs) + probes_growth
        totals = list(itertools.accumulate(job.rows for job in jobs))
        for count in range(len(jobs), 1, -1):
            if totals[count - 1] in self._batch_sizes:
                shapes = first.shapes_at(totals[count - 1])
                if self._model.is_prepared(shapes):
                    return jobs[:count]
                self._compiling.add_batch(shapes)
        return [first]

    def _finish(self, batch: Batch) -> None:
        self._running.remove(batch)
        runs = {id(each.run): each.run for each in batch.results if isinstance(each, InferResult)}
        for run in runs.values():
            self._on_run(run)
