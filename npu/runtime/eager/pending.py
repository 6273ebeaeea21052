"""What streams still have to do with a tensor, and how their failures reach its users."""

import logging
import os
import threading
import time
import traceback
import weakref
from typing import Any, NoReturn

from npu.errors import DeviceError
from npu.runtime.device.clock import card_clock

logger = logging.getLogger(__name__)


class Failure:
    """What stopped a stream. It is logged in the end if it is never raised to anyone."""

    def __init__(self, error: BaseException, is_news: bool = True) -> None:
        self.error = error
        self.is_over = False  # Once the stream's `synchronize` has raised it.
        # Only its text: through its traceback the error would keep this alive.
        text = "".join(traceback.format_exception_only(error)).strip()
        self._warning = weakref.finalize(self, _warn, os.getpid(), text)
        if not is_news:
            self._warning.detach()

    def throw(self) -> NoReturn:
        self._warning.detach()
        raise self.error


def _warn(pid: int, error: str) -> None:
    if pid == os.getpid():
        logger.warning("a stream failed and was never synchronized: %s", error)


class Uses:
    """What streams have yet to do with a tensor, or with a launch's result."""

    def __init__(self) -> None:
        self.ends: set[Point] = set()
        self.doubt: Failure | None = None  # Of a launch that had it, and may have been to write it.
        self._until_card_ns = 0.0

    def finish(self, end: "Point") -> None:
        self._until_card_ns = max(self._until_card_ns, card_clock.now_ns)
        self.ends.discard(end)

    def wait(self) -> None:
        for end in self.ends.copy():
            end.wait()
        card_clock.witness(self._until_card_ns)

    def check(self) -> None:
        if (failure := self.doubt) and not failure.is_over:
            failure.throw()


class Point:
    """The end of one task of a stream."""

    def __init__(self) -> None:
        self.reached = threading.Event()
        self.host_ns, self.card_ns = 0, 0.0
        self.failure: Failure | None = None
        self.value: Any = None
        self.value_uses = Uses()
        self._pid = os.getpid()

    def reach(self, failure: Failure | None) -> None:
        self.host_ns, self.card_ns = time.perf_counter_ns(), card_clock.now_ns
        self.failure = failure
        self.reached.set()

    def poll(self) -> bool:
        if not self.reached.is_set():
            refuse_after_fork(self._pid)
            return False
        card_clock.witness(self.card_ns)
        return True

    def wait(self) -> None:
        while not self.poll():
            self.reached.wait()

    def join(self) -> None:
        self.wait()
        if self.failure is not None:
            self.failure.throw()


def refuse_after_fork(pid: int) -> None:
    if pid != os.getpid():
        raise DeviceError(
            "a stream's work stays with the process that made the stream; "
            "synchronize before a fork, and make new streams after it"
        )
