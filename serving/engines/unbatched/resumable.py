"""The engine for long jobs that keep their own state on one NPC cluster, such as transcriptions."""

import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any, NamedTuple

from npu.errors import CardFaultError, DeviceFullError
from npu.hardware.access.holder import HeldCluster
from serving.engines.engine import Engine, Step
from serving.engines.failures import without_frames
from serving.engines.queue import QueueLimits
from serving.engines.unbatched.jobs import UnbatchedEngine, UnbatchedJob
from serving.telemetry.statistics import RunTiming

MAX_JOBS_PER_NPC_CLUSTER = 4
# Each step waits for the event loop, which under load takes far longer than one token does.
TIME_SLICE_NS = 50_000_000

# It can be paused at each yield. Closing it must free all that it has on the card.
Steps = Callable[[HeldCluster], Generator[None, None, Any]]


class Finished(NamedTuple):
    result: Any
    npc_cluster: HeldCluster
    queue_ns: int
    run: RunTiming  # All its steps together.


class ResumableEngine(UnbatchedEngine["_Job"]):
    """The jobs on an NPC cluster take turns. A step ends at the first yield past a time slice."""

    def __init__(
        self,
        npc_clusters: Sequence[HeldCluster],
        limits: QueueLimits,
        wake: Callable[[Engine], None],
    ) -> None:
        super().__init__(limits, wake)
        self._started: dict[HeldCluster, deque[_Job]] = {each: deque() for each in npc_clusters}
        self._is_full = False  # DDR has no room for another job until one ends.

    @property
    def has_work(self) -> bool:
        return bool(self._waiting) or any(self._started.values())

    @property
    def npc_clusters(self) -> Collection[HeldCluster]:
        busy = [each for each, jobs in self._started.items() if jobs]
        return [*busy, *self._open_to_next()]

    async def run(self, steps: Steps, size_bytes: int) -> Finished:
        """Cancelling stops the job. `size_bytes` is what it holds while it waits.

        If its NPC cluster dies or is full, `steps` is called again with another. If all are full,
        it waits for another job to end.
        """
        finished: Finished = await self._result_of(_Job(steps, size_bytes, self._after_step))
        return finished

    def next_step(self, npc_cluster: HeldCluster) -> Step | None:
        jobs = self._started[npc_cluster]
        if npc_cluster in self._open_to_next():
            jobs.appendleft(self._waiting.popleft())
            jobs[0].start(npc_cluster)
        if not jobs:
            return None
        jobs.rotate(-1)
        jobs[-1].is_running = True
        return jobs[-1]

    def abort(self, error: Exception) -> None:
        for jobs in (self._waiting, *self._started.values()):
            for job in jobs:
                job.fail(error)

    def _open_to_next(self) -> list[HeldCluster]:
        """The least busy of those that could take the first waiting job. Dead ones fail it."""
        if not self._waiting or (self._is_full and any(self._started.values())):
            return []
        untried = [each for each in self._started if each not in self._waiting[0].tried]
        usable = [each for each in untried if not each.health().problem] or untried
        fewest = min(MAX_JOBS_PER_NPC_CLUSTER - 1, *(len(self._started[each]) for each in usable))
        return [each for each in usable if len(self._started[each]) <= fewest]

    def _after_step(self, job: "_Job") -> None:
        if job.future.done():
            self._take_off(job)
        elif error := job.error:
            self._take_off(job)
            has_others = len(job.tried) < len(self._started)
            if has_others and isinstance(error, CardFaultError | DeviceFullError):
                self._waiting.appendleft(job)
            elif isinstance(error, DeviceFullError) and any(self._started.values()):
                self._is_full, job.tried = True, []
                self._waiting.appendleft(job)
            else:
                job.fail(error)

    def _take_off(self, job: "_Job") -> None:
        for jobs in (self._waiting, *self._started.values()):
            if job in jobs:
                jobs.remove(job)
                self._is_full &= not job.future.done()
        job.stop()
        self._wake(self)

    def _release(self, job: "_Job") -> None:
        if not job.is_running:
            self._take_off(job)


class _Job(UnbatchedJob):
    def __init__(self, steps: Steps, size_bytes: int, after_step: Callable[["_Job"], None]) -> None:
        super().__init__(size_bytes)
        self.is_running = False
        self._steps, self._after_step = steps, after_step
        self._rest: Generator[None, None, Any] | None = None
        self._finished: Finished | None = None
        self._arrived_ns, self._run_ns = time.monotonic_ns(), 0

    def start(self, npc_cluster: HeldCluster) -> None:
        self.tried.append(npc_cluster)
        self._rest, self.error = self._steps(npc_cluster), None

    def stop(self) -> None:
        if self._rest:
            self._rest.close()

    def run(self, npc_cluster: HeldCluster) -> None:
        assert self._rest
        started_ns = time.monotonic_ns()
        try:
            with self.cancellation.scope():
                next(self._rest)
                while time.monotonic_ns() - started_ns < TIME_SLICE_NS:
                    self.cancellation.check()
                    next(self._rest)
        except StopIteration as end:
            run = RunTiming(1, 0, self._run_ns + time.monotonic_ns() - started_ns, 0)
            queue_ns = started_ns - self._arrived_ns - self._run_ns
            self._finished = Finished(end.value, npc_cluster, queue_ns, run)
        except Exception as error:  # The caller must get a result, whatever went wrong.
            self.error = without_frames(error)
        self._run_ns += time.monotonic_ns() - started_ns

    def finish(self) -> None:
        self.is_running = False
        if self._finished:
            self.succeed(self._finished)
        self._after_step(self)
