"""The engine for work that needs no batching, such as preprocessing: each step is one call."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from npu.cancellation import Cancellation
from npu.errors import CardFaultError, DeviceFullError, NpuError
from npu.hardware.access.holder import HeldCluster
from serving.core.request import InferRequest
from serving.engines.engine import Engine, InferResult, Step
from serving.engines.queue import QueueLimits, timed_out
from serving.errors import UnsupportedError

_T = TypeVar("_T")


class CallEngine(Engine):
    """Calls wait in order of arrival, within the queue's limits."""

    def __init__(self, limits: QueueLimits, wake: Callable[[Engine], None]) -> None:
        self._limits, self._wake = limits, wake
        self._waiting: dict[_Call, None] = {}
        self._running: set[_Call] = set()

    @property
    def queued(self) -> int:
        return len(self._waiting)

    async def call(self, function: Callable[[HeldCluster | None], _T], size_bytes: int = 0) -> _T:
        """Run `function` on a thread, under the lease of the NPC cluster that it is given.

        If that one fails or is full, it is called once more with None, to run on any other. It is
        in a cancellation scope, which this task's cancellation cancels. `size_bytes` is what it
        holds while it waits.
        """
        waiting = self._waiting
        self._limits.check_room(len(waiting), sum(x.size_bytes for x in waiting), size_bytes)
        call = _Call(function, size_bytes, self._running.discard)
        waiting[call] = None
        self._wake(self)
        timeout_s = self._limits.timeout_s
        loop = asyncio.get_running_loop()
        expiry = loop.call_later(timeout_s, self._expire, call) if timeout_s else None
        try:
            result: _T = await call.future
            return result
        finally:
            if expiry:
                expiry.cancel()
            waiting.pop(call, None)
            call.cancellation.cancel()
            del call  # An error's traceback has this frame, and the cycle would keep the inputs.

    async def infer(self, request: InferRequest) -> InferResult:
        raise UnsupportedError("this engine takes no tensors")

    def next_step(self, npc_cluster: HeldCluster) -> Step | None:
        if call := next((each for each in self._waiting if not each.future.done()), None):
            del self._waiting[call]
            self._running.add(call)
        return call

    def abort(self, error: Exception) -> None:
        for call in (*self._waiting, *self._running):
            call.fail(error)

    def _expire(self, call: "_Call") -> None:
        if call in self._waiting:
            call.fail(timed_out(self._limits.timeout_s))


class _Call(Step):
    def __init__(
        self,
        function: Callable[[HeldCluster | None], Any],
        size_bytes: int,
        on_finish: Callable[["_Call"], None],
    ) -> None:
        self.size_bytes, self.cancellation = size_bytes, Cancellation()
        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._function, self._on_finish = function, on_finish
        self._result: Any = None
        self._error: Exception | None = None

    def run(self, npc_cluster: HeldCluster) -> None:
        try:
            with self.cancellation.scope():
                try:
                    self._result = self._function(npc_cluster)
                except (CardFaultError, DeviceFullError):
                    self._result = self._function(None)
        except Exception as error:  # The caller must get a result, whatever went wrong.
            if isinstance(error, NpuError):
                error.__traceback__ = error.__context__ = error.__cause__ = None
            self._error = error

    def finish(self) -> None:
        self._on_finish(self)
        if self._error:
            self.fail(self._error)
        elif not self.future.done():
            self.future.set_result(self._result)

    def fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)
