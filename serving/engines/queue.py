"""One model's bounded priority queue."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from npu.hardware.spec import MIB
from serving.core.config import QueuePolicy
from serving.engines.alarm import Alarm
from serving.engines.job import Job
from serving.errors import QueueFullError, QueueTimeoutError

# So that no priority starves: the oldest request is next once this many have gone before it.
_MAX_OVERTAKES = 4


@dataclass(frozen=True)
class QueueLimits:
    """How much may wait for one model, and how long. An empty queue takes a request of any size."""

    requests: int = 1024
    input_bytes: int = 256 * MIB
    timeout_s: float = 60.0  # 0 is no limit.

    @property
    def timeout_or_inf_s(self) -> float:
        return self.timeout_s or math.inf

    def tightened(self, policy: QueuePolicy) -> "QueueLimits":
        """A model's own policy can lower the operator's limits, and never raise them."""
        requests = min(self.requests, policy.max_requests or self.requests)
        timeout_s = min(self.timeout_or_inf_s, policy.timeout_s or math.inf)
        return QueueLimits(requests, self.input_bytes, timeout_s)

    def check_room(self, queued: int, queued_bytes: int, size_bytes: int) -> None:
        if queued >= self.requests or (queued and queued_bytes + size_bytes > self.input_bytes):
            raise QueueFullError(
                f"the model's queue is full, with {queued} requests and "
                f"{queued_bytes / MIB:.0f} MiB waiting; try again later"
            )


def timed_out(timeout_s: float) -> QueueTimeoutError:
    return QueueTimeoutError(f"the request waited for its timeout of {timeout_s:g} s")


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
