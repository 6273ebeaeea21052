"""Cooperative cancellation of blocking work: runs, waits for an NPC cluster, and compilations."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeAlias

from npu.errors import RunCancelledError

# How often a thread that waits for something else looks at its token.
POLL_S = 0.01
_NOTHING = nullcontext()
_Lock: TypeAlias = "threading.Lock | threading.Semaphore"


class Cancellation:
    """A cancellation token. Any thread may cancel the work that is done in its `scope`."""

    __slots__ = ("_callbacks", "_lock", "is_cancelled")

    def __init__(self) -> None:
        self.is_cancelled = False
        self._callbacks: list[Callable[[], object]] = []
        self._lock = threading.RLock()

    def cancel(self) -> None:
        with self._lock:
            if not self.is_cancelled:
                self.is_cancelled = True
                for callback in self._callbacks:
                    callback()

    def check(self) -> None:
        if self.is_cancelled:
            raise RunCancelledError("the work was cancelled")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Make this the current token. Work that is handed to a thread must take it along."""
        previous = _current.set(self)
        try:
            yield
        finally:
            _current.reset(previous)

    @contextmanager
    def calling(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call a quick function if this is or gets cancelled during the block, but never after."""
        with self._lock:
            self._callbacks.append(callback)
            if self.is_cancelled:
                callback()
        try:
            yield
        finally:
            with self._lock:
                self._callbacks.remove(callback)


_current: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def current_cancellation() -> Cancellation | None:
    """The token of the innermost scope, if the work can be cancelled at all."""
    return _current.get()


def check_cancelled() -> None:
    """Raise RunCancelledError if the current token is cancelled."""
    if token := _current.get():
        token.check()


def on_cancel(callback: Callable[[], object]) -> AbstractContextManager[None]:
    """`Cancellation.calling` for the current token, if there is one."""
    return token.calling(callback) if (token := _current.get()) else _NOTHING


def holding(lock: _Lock) -> AbstractContextManager[object]:
    """For `with lock`, where the wait may be long. The current token can cancel it."""
    return _acquired(lock, token) if (token := _current.get()) else lock


@contextmanager
def _acquired(lock: _Lock, token: Cancellation) -> Iterator[None]:
    while not lock.acquire(timeout=POLL_S):
        token.check()
    try:
        token.check()
        yield
    finally:
        lock.release()
