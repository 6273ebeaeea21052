"""The batcher's bounded priority queue."""

import time
from collections.abc import Iterator

from serving.engines.alarm import Alarm
from serving.engines.batching.job import Job
from serving.engines.queue import QueueLimits, timed_out

# So that no priority starves: the oldest request is next once this many have gone before it.
_MAX_OVERTAKES = 4


class JobQueue:
    """Use it from one event loop. A job counts from `add`, but is taken only once it is ready."""

    def __init__(self, limits: QueueLimits) -> None:
        self._limits = limits
        self._jobs: dict[Job, None] = {}
        self._ready: dict[int, dict[Job, None]] = {}  # By priority; each in order of arrival.
        self._bytes = self._overtakes = 0
        self._expiry = Alarm(self._expire)  # One timer for each job would cost more than its run.

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: Job) -> None:
        self._limits.check_room(len(self._jobs), self._bytes, job.size_bytes)
        self._jobs[job] = None
        self._bytes += job.size_bytes
        self._expiry.set(job.expires_ns)

    def make_ready(self, job: Job) -> None:
        self._ready.setdefault(job.priority, {})[job] = None

    def in_order(self) -> Iterator[Job]:
        """The ready jobs that somebody waits for, from the one that is next."""
        levels = sorted(self._ready)
        if self._overtakes >= _MAX_OVERTAKES:
            levels.sort(key=self._oldest_ns)
        return (job for level in levels for job in self._ready[level] if not job.future.done())

    def take(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.discard(job)
        others = (level for level in self._ready if level > jobs[0].priority)
        overtakes = any(self._oldest_ns(level) < jobs[0].queued_ns for level in others)
        self._overtakes = self._overtakes + 1 if overtakes else 0

    def discard(self, job: Job) -> None:
        if job in self._jobs:
            del self._jobs[job]
            self._bytes -= job.size_bytes
            if job in (level := self._ready.get(job.priority, {})):
                del level[job]
                if not level:
                    del self._ready[job.priority]

    def abort(self, error: Exception) -> None:
        self._expiry.cancel()
        for job in self._jobs:
            job.resolve(error)

    def _oldest_ns(self, level: int) -> int:
        return next(iter(self._ready[level])).queued_ns

    def _expire(self) -> None:
        now_ns = time.monotonic_ns()
        for job in self._jobs:
            if job.expires_ns > now_ns:
                self._expiry.set(job.expires_ns)
            else:
                job.resolve(timed_out(job.timeout_s))
