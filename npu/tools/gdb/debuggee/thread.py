"""The thread on which the model or script under the debugger runs.

It uses the ordinary runtime. Only its executors differ: they hand each program over to the
debugger's thread, which has the terminal and the signals, and wait.
"""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from npu.emulator.reference import ReferenceExecutor
from npu.isa.memory import Memory
from npu.isa.program import Program
from npu.isa.status import LaunchResult, Status, StatusWord
from npu.runtime.device.watchdog import watchdog
from npu.runtime.programs.executables import EXECUTORS

_POLL_S = 0.05


@dataclass(frozen=True)
class Request:
    """A program that has a lease on a cluster, and waits for the debugger to run it."""

    program: Program
    memory: Memory
    word: StatusWord
    cluster: int
    outcome: Future[LaunchResult] = field(default_factory=Future)


class Debuggee:
    """`failure` is what its last run raised, if anything."""

    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._ended = threading.Event()
        self._ended.set()
        self._lock = threading.Lock()
        self._is_cancelled = False

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set() and self._requests.empty()

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Replace both executors, so that a script needs no change to be debugged."""
        submit = self._submit

        class Debugged(ReferenceExecutor):
            def _interpret(self, memory: Memory, word: StatusWord) -> LaunchResult:
                cluster = int(watchdog.cluster_of(word).id)
                return submit(Request(self._program, memory, word, cluster))

        usual = dict(EXECUTORS)
        EXECUTORS.update(dict.fromkeys(usual, Debugged))
        try:
            yield
        finally:
            EXECUTORS.update(usual)

    def start(self, work: Callable[[], None]) -> None:
        """Run `work` on a new thread. The previous run must have ended."""

        def run() -> None:
            older = set(threading.enumerate())
            try:
                work()
            except BaseException as error:  # A script may end with SystemExit.
                self.failure = error
            # As Python does before it exits: a stream may still have work.
            for thread in set(threading.enumerate()) - older:
                if not thread.daemon and thread.is_alive():
                    thread.join()
            self._ended.set()
            self._requests.put(None)

        self.failure, self._is_cancelled = None, False
        self._ended.clear()
        threading.Thread(target=run, name="npu-debuggee", daemon=True).start()

    def requests(self, wait: bool) -> list[Request]:
        """The new requests. A wait is short, so that the caller can notice Ctrl-C."""
        found = []
        with suppress(queue.Empty):
            found.append(self._requests.get(wait, _POLL_S))
            while True:
                found.append(self._requests.get_nowait())
        return [each for each in found if each]

    def cancel(self) -> None:
        """Cancel the programs that the debugger has not taken, and all that are still to come."""
        with self._lock:
            self._is_cancelled = True
        for request in self.requests(wait=False):
            request.outcome.set_result(LaunchResult(Status.CANCELLED))

    def wait(self, timeout_s: float) -> bool:
        """Whether it has ended."""
        return self._ended.wait(timeout_s)

    def _submit(self, request: Request) -> LaunchResult:
        with self._lock:
            if self._is_cancelled:
                return LaunchResult(Status.CANCELLED)
            self._requests.put(request)
        return request.outcome.result()
