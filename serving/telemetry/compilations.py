"""Counts the programs that are compiled for one model, and the time that requests wait for them."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Program = TypeVar("_Program")


class _ThisThread(threading.local):
    requests = 0


class Compilations:
    """Thread-safe. A compilation that yields no program adds only to the time."""

    def __init__(self) -> None:
        self.programs = self.host_ns = self.waited_ns = 0
        self._lock = threading.Lock()
        self._running = _ThisThread()

    def counting(self, make: Callable[_Arguments, _Program]) -> Callable[_Arguments, _Program]:
        def counted(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Program:
            started_ns = time.monotonic_ns()
            try:
                program = make(*arguments, **named)
            finally:
                spent_ns = time.monotonic_ns() - started_ns
                with self._lock:
                    self.host_ns += spent_ns
                    self.waited_ns += spent_ns * self._running.requests
            with self._lock:
                self.programs += program is not None
            return program

        return counted

    def count_wait(self, waited_ns: int) -> None:
        """Add the time that a request was held in the queue until its program was compiled."""
        with self._lock:
            self.waited_ns += waited_ns

    @contextmanager
    def running(self, requests: int) -> Iterator[None]:
        """The span of a run. Its requests wait for whatever this thread compiles meanwhile."""
        self._running.requests = requests
        try:
            yield
        finally:
            self._running.requests = 0
