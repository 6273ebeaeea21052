"""A timer that is cheap to set again and again."""

import asyncio
import math
import time
from collections.abc import Callable

_TIMER_TICK_S = 0.001  # A shorter timer fires at once.


class Alarm:
    """Calls a function at the earliest time that it was set to. Times are `monotonic_ns`."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function, self._due_ns = function, math.inf
        self._timer: asyncio.TimerHandle | None = None

    def set(self, due_ns: float) -> None:
        if due_ns < self._due_ns:
            self.cancel()
            wait_s = max((due_ns - time.monotonic_ns()) / 1e9, _TIMER_TICK_S)
            self._due_ns = due_ns
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._ring)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._due_ns = None, math.inf

    def _ring(self) -> None:
        self.cancel()
        self._function()
