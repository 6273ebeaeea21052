"""Drives a core on threads, for callers in the same process."""

import atexit
import os
import threading
from collections import deque
from weakref import WeakSet

from npu.generation.core import GenerationCore
from npu.generation.requests import GenerationRequest
from npu.generation.scheduling.sequence import Emit, TokenSequence
from npu.generation.scheduling.step import Step

_drivers: WeakSet["Driver"] = WeakSet()


class Driver:
    """Thread-safe. It has a thread for each NPC cluster that has work, and none when it is idle.

    Callers never run a step themselves, so Ctrl-C in one of them cannot harm the others.
    """

    def __init__(self, core: GenerationCore) -> None:
        self.core, self._owner = core, os.getpid()
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._abandoned: deque[TokenSequence] = deque()
        _drivers.add(self)

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which has no threads and may be in any state."""
        return self._owner != os.getpid()

    def add(self, request: GenerationRequest, emit: Emit) -> TokenSequence:
        with self._lock:
            sequence = self.core.add(request, emit)
            try:
                if not self._threads:
                    self._start_thread()
            except BaseException:
                self.core.cancel(sequence)
                raise
            return sequence

    def abandon(self, sequence: TokenSequence) -> None:
        """Safe in a finalizer: if the lock is taken, the next step's planning does the rest."""
        self._abandoned.append(sequence)
        if not self.is_inherited and self._lock.acquire(blocking=False):
            try:
                self._cancel_abandoned()
            finally:
                self._lock.release()

    def close(self) -> None:
        """Fail every sequence, and wait for the steps that this stops."""
        if self.is_inherited:
            return
        with self._lock:
            self.core.close()
            threads = tuple(self._threads)
        for thread in threads:
            thread.join()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._work, name="npu-generation", daemon=True)
        thread.start()
        self._threads.add(thread)

    def _work(self) -> None:
        step = None
        while step := self._next_step(step):
            step.run()

    def _next_step(self, done: Step | None) -> Step | None:
        with self._lock:
            step = None
            try:
                self._cancel_abandoned()
                if done:
                    self.core.commit(done)
                if due := self.core.due():
                    if len(due) > 1:
                        self._start_thread()
                    step = self.core.plan(due[0])
            except Exception as error:  # Or the callers would wait for ever.
                self.core.abort(error)
            if not step:
                self._threads.discard(threading.current_thread())
            return step

    def _cancel_abandoned(self) -> None:
        while self._abandoned:
            self.core.cancel(self._abandoned.popleft())


@atexit.register
def _close_all() -> None:
    """A step must not be in native code while the interpreter frees that."""
    for driver in tuple(_drivers):
        driver.close()
