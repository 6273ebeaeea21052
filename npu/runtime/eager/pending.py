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


class StreamFailure:
    """The error that stopped a stream. If it is never raised, it is logged when collected."""

    def __init__(self, error: BaseException, warn_if_unseen: bool = True) -> None:
        self.error = error
        self.is_reported = False  # Once the stream's `synchronize` has raised it.
        # Only its text: through its traceback the error would keep this alive.
        text = "".join(traceback.format_exception_only(error)).strip()
        self._warning = weakref.finalize(self, _warn, os.getpid(), text)
        if not warn_if_unseen:
            self._warning.detach()

    def reraise(self) -> NoReturn:
        self._warning.detach()
        raise self.error


def _warn(pid: int, error: str) -> None:
    if pid == os.getpid():
        logger.warning("a stream failed and was never synchronized: %s", error)


class PendingUses:
    """The queued tasks that use a tensor, or a launch's result."""

    def __init__(self) -> None:
        self.ends: set[Fence] = set()
        self.failure: StreamFailure | None = None  # Of a launch that may have had to write it.
        self._until_card_ns = 0.0

    def finish(self, end: "Fence") -> None:
        self._until_card_ns = max(self._until_card_ns, card_clock.now_ns)
        self.ends.discard(end)

    def wait(self) -> None:
        for end in self.ends.copy():
            end.wait()
        card_clock.observe(self._until_card_ns)

    def check(self) -> None:
        if (failure := self.failure) and not failure.is_reported:
            failure.reraise()


class Fence:
    """Signalled when one task of a stream ends, with its times and its result."""

    def __init__(self) -> None:
        self.reached = threading.Event()
        self.host_ns, self.card_ns = 0, 0.0
        self.failure: StreamFailure | None = None
        self.value: Any = None
        self.value_uses = PendingUses()
        self._pid = os.getpid()

    def reach(self, failure: StreamFailure | None) -> None:
        self.host_ns, self.card_ns = time.perf_counter_ns(), card_clock.now_ns
        self.failure = failure
        self.reached.set()

    def poll(self) -> bool:
        if not self.reached.is_set():
            refuse_after_fork(self._pid)
            return False
        card_clock.observe(self.card_ns)
        return True

    def wait(self) -> None:
        while not self.poll():
            self.reached.wait()

    def join(self) -> None:
        self.wait()
        if self.failure is not None:
            self.failure.reraise()


def refuse_after_fork(pid: int) -> None:
    if pid != os.getpid():
        raise DeviceError(
            "a stream's work stays with the process that made the stream; "
            "synchronize before a fork, and make new streams after it"
        )
