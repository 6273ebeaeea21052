"""One model's bounded priority queue, with dynamic batching."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from npu.hardware.spec import MIB
from npu.isa.tile import Shape
from npu.runtime.load import RunnableModel
from serving.core.config import Batching
from serving.engines.batch import Job
from serving.errors import QueueFullError, QueueTimeoutError
from serving.telemetry.compilations import Compilations

# How far down the queue a batch looks for requests of its shape.
_SEARCH_DEPTH = 256
# Under concurrent load, the batcher waits this long to reach the previous batch size. A single
# client is not delayed.
_FILL_WAIT_NS = 3_000_000
# One batch in this many waits for an extra request, to find out whether the load has grown.
_GROWTH_PROBE_INTERVAL = 8
_TIMER_TICK_S = 0.001  # A shorter timer fires at once.


@dataclass(frozen=True)
class QueueLimits:
    """How much may wait for one model. An empty queue takes a request of any size."""

    requests: int = 1024
    input_bytes: int = 256 * MIB
    timeout_s: float = 60.0


class ModelQueue:
    """Use it from one event loop. `wake` is called whenever `take` may have something new.

    A request whose shapes have no compiled program yet waits apart, and blocks no other.
    """

    def __init__(
        self,
        model: RunnableModel,
        compilations: Compilations,
        limits: QueueLimits,
        batching: Batching | None,
        wake: Callable[["ModelQueue"], None],
    ) -> None:
        self.model, self.compilations = model, compilations
        self._limits = limits
        self._batch_sizes = batching.preferred_sizes if batching else ()
        self._max_delay_ns = round(batching.max_delay_s * 1e9) if batching else 0
        self._wake = wake
        self._ready: dict[int, dict[Job, None]] = {}  # By priority; each in order of arrival.
        self._uncompiled: dict[Job, None] = {}
        self._count = self._bytes = 0
        self._expected_requests = 1  # The size of the previous batch, in requests.
        self._batch_numbers = itertools.count()
        # The shapes of a batch that could not be formed, to be compiled in the background.
        self._missing_batch: dict[str, Shape] | None = None
        self._batches_fail = False
        self._compiling: asyncio.Task[None] | None = None
        self._delay_timer: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return self._count

    @contextmanager
    def enqueued(self, job: Job, timeout_s: float | None) -> Iterator[None]:
        """Queue a job. If the block ends before the job is taken, it never runs."""
        too_large = self._count and self._bytes + job.size_bytes > self._limits.input_bytes
        if self._count >= self._limits.requests or too_large:
            raise QueueFullError(
                f"the model's queue is full, with {self._count} requests and "
                f"{self._bytes / MIB:.0f} MiB waiting; try again later"
            )
        self._count, self._bytes = self._count + 1, self._bytes + job.size_bytes
        timer = None
        if timeout_s:
            error = QueueTimeoutError(f"the request waited for its timeout of {timeout_s:g} s")
            timer = asyncio.get_running_loop().call_later(timeout_s, self._fail, job, error)
        try:
            if self.model.is_prepared(job.shapes):
                self._make_ready(job)
            else:
                self._uncompiled[job] = None
                self._start_compiling()
            yield
        finally:
            if timer:
                timer.cancel()
            self._remove(job)

    def take(self) -> list[Job]:
        """The next batch, or nothing if none is due."""
        waiting = (job for level in sorted(self._ready) for job in self._ready[level])
        live = (job for job in waiting if not job.future.done())
        if (first := next(live, None)) is None:
            return []
        batch = self._batch(first, live) if self._batch_sizes and first.batchable else [first]
        for job in batch:
            self._remove(job)
        return batch

    def _batch(self, first: Job, others: Iterator[Job]) -> list[Job]:
        largest = self._batch_sizes[-1]
        jobs, rows = [first], first.rows
        for job in itertools.islice(others, _SEARCH_DEPTH):
            if rows >= largest:
                break
            if job.batchable and job.row_shapes == first.row_shapes and rows + job.rows <= largest:
                jobs.append(job)
                rows += job.rows
        fill_wait_ns = _FILL_WAIT_NS if len(jobs) < self._expected_requests else 0
        delay_ns = max(self._max_delay_ns, fill_wait_ns)
        if rows < largest and self._wait_until(first.queued_ns + delay_ns):
            return []
        probes_growth = len(jobs) > 1 and next(self._batch_numbers) % _GROWTH_PROBE_INTERVAL == 0
        self._expected_requests = len(jobs) + probes_growth
        totals = list(itertools.accumulate(job.rows for job in jobs))
        for count in range(len(jobs), 1, -1):
            if totals[count - 1] in self._batch_sizes:
                shapes = first.shapes_at(totals[count - 1])
                if self.model.is_prepared(shapes):
                    return jobs[:count]
                if not self._missing_batch and not self._batches_fail:
                    self._missing_batch = shapes
                    self._start_compiling()
        return [first]

    def _wait_until(self, due_ns: int) -> bool:
        """Set a timer to wake the scheduler at `due_ns`. False if that time has passed."""
        wait_ns = due_ns - time.monotonic_ns()
        if self._delay_timer:
            self._delay_timer.cancel()
        if wait_ns > 0:
            loop = asyncio.get_running_loop()
            self._delay_timer = loop.call_later(max(wait_ns / 1e9, _TIMER_TICK_S), self._wake, self)
        return wait_ns > 0

    def _make_ready(self, job: Job) -> None:
        self._end_wait_for_program(job)
        self._ready.setdefault(job.priority, {})[job] = None
        self._wake(self)

    def _end_wait_for_program(self, job: Job) -> None:
        if job in self._uncompiled:
            del self._uncompiled[job]
            self.compilations.count_wait(time.monotonic_ns() - job.queued_ns)

    def _remove(self, job: Job) -> bool:
        """Whether it was still waiting."""
        level = self._ready.get(job.priority, {})
        if job not in level and job not in self._uncompiled:
            return False
        level.pop(job, None)
        self._end_wait_for_program(job)
        if not level:
            self._ready.pop(job.priority, None)
        self._count, self._bytes = self._count - 1, self._bytes - job.size_bytes
        return True

    def _fail(self, job: Job, error: Exception) -> None:
        if self._remove(job) and not job.future.done():
            job.future.set_exception(error)

    def _start_compiling(self) -> None:
        if self._compiling is None or self._compiling.done():
            self._compiling = asyncio.create_task(self._compile())

    async def _compile(self) -> None:
        while self._uncompiled or self._missing_batch:
            shapes = next((job.shapes for job in self._uncompiled), self._missing_batch or {})
            error: Exception | None = None
            try:
                await asyncio.to_thread(self.model.prepare, shapes)
            except Exception as failure:  # Its callers must get a result, whatever went wrong.
                error = failure
            if shapes is self._missing_batch:
                self._missing_batch, self._batches_fail = None, error is not None
            for job in [each for each in self._uncompiled if each.shapes == shapes]:
                if error:
                    self._fail(job, error)
                else:
                    self._make_ready(job)
