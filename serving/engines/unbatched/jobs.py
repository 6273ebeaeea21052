"""A job that is its own step, and the queue in which it waits."""

import asyncio
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from npu.cancellation import Cancellation
from npu.hardware.access.holder import HeldCluster
from serving.engines.engine import Engine, Step
from serving.engines.queue import QueueLimits, timed_out


class UnbatchedJob(Step):
    """`size_bytes` is what it holds while it waits. Once its future is done, nobody wants it."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes, self.cancellation = size_bytes, Cancellation()
        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.tried: list[HeldCluster] = []
        self.error: Exception | None = None  # Of its last step.

    def succeed(self, result: Any) -> None:
        if not self.future.done():
            self.future.set_result(result)

    def fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)


_Job = TypeVar("_Job", bound=UnbatchedJob)


class UnbatchedEngine(Engine, Generic[_Job]):
    """Jobs wait in order of arrival, within the queue's limits. A started one has no timeout."""

    def __init__(self, limits: QueueLimits, wake: Callable[[Engine], None]) -> None:
        self._limits, self._wake = limits, wake
        self._waiting: deque[_Job] = deque()

    @property
    def queued(self) -> int:
        return len(self._waiting)

    async def _result_of(self, job: _Job) -> Any:
        """Cancelling the task cancels the job."""
        waiting, timeout_s = self._waiting, self._limits.timeout_s
        self._limits.check_room(len(waiting), sum(x.size_bytes for x in waiting), job.size_bytes)
        waiting.append(job)
        self._wake(self)
        loop = asyncio.get_running_loop()
        expiry = loop.call_later(timeout_s, self._expire, job) if timeout_s else None
        try:
            return await job.future
        finally:
            if expiry:
                expiry.cancel()
            job.cancellation.cancel()
            self._release(job)
            del job  # An error's traceback has this frame, and the cycle would keep the inputs.

    @abstractmethod
    def _release(self, job: _Job) -> None:
        """Its caller has gone, with a result or without. It may still be in a step."""

    def _expire(self, job: _Job) -> None:
        if not job.tried:
            job.fail(timed_out(self._limits.timeout_s))
