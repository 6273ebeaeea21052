"""The engine for short jobs with no state, such as preprocessing: each step is one call."""

from collections.abc import Callable
from typing import Any, TypeVar

from npu.errors import CardFaultError, DeviceFullError
from npu.hardware.access.holder import HeldCluster
from serving.engines.engine import Engine, Step
from serving.engines.failures import without_frames
from serving.engines.queue import QueueLimits
from serving.engines.unbatched.jobs import UnbatchedEngine, UnbatchedJob

_T = TypeVar("_T")


class CallEngine(UnbatchedEngine["_Call"]):
    def __init__(self, limits: QueueLimits, wake: Callable[[Engine], None]) -> None:
        super().__init__(limits, wake)
        self._running: set[_Call] = set()

    async def call(self, function: Callable[[HeldCluster | None], _T], size_bytes: int = 0) -> _T:
        """Run `function` on a thread, under the lease of the NPC cluster that it is given.

        If that one fails or is full, it is called once more with None, to run on any other. It is
        in a cancellation scope, which this task's cancellation cancels. `size_bytes` is what it
        holds while it waits.
        """
        result: _T = await self._result_of(_Call(function, size_bytes, self._running.discard))
        return result

    def next_step(self, npc_cluster: HeldCluster) -> Step | None:
        if call := next((each for each in self._waiting if not each.future.done()), None):
            self._waiting.remove(call)
            self._running.add(call)
            call.tried.append(npc_cluster)
        return call

    def abort(self, error: Exception) -> None:
        for call in (*self._waiting, *self._running):
            call.fail(error)

    def _release(self, job: "_Call") -> None:
        if not job.tried:
            self._waiting.remove(job)


class _Call(UnbatchedJob):
    def __init__(
        self,
        function: Callable[[HeldCluster | None], Any],
        size_bytes: int,
        on_finish: Callable[["_Call"], None],
    ) -> None:
        super().__init__(size_bytes)
        self._function, self._on_finish = function, on_finish
        self._result: Any = None

    def run(self, npc_cluster: HeldCluster) -> None:
        try:
            with self.cancellation.scope():
                try:
                    self._result = self._function(npc_cluster)
                except (CardFaultError, DeviceFullError):
                    self._result = self._function(None)
        except Exception as error:  # The caller must get a result, whatever went wrong.
            self.error = without_frames(error)

    def finish(self) -> None:
        self._on_finish(self)
        if self.error:
            self.fail(self.error)
        else:
            self.succeed(self._result)
