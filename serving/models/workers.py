"""Worker processes. One busy Python thread beside grpc.aio would cut its throughput severalfold."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from npu.errors import ModelError, NpuError
from npu.progress import working_on

_T = TypeVar("_T")

# One for the model being loaded, and one so that a new shape need not wait for it.
_MAX_WORKERS = 2
# These mostly wait, so they have a limit of their own and delay no compilation.
_MAX_DOWNLOADS = 8
_CANCEL_POLL_S = 0.2
# A worker holds over 100 MiB, and takes about a second to start again.
_IDLE_EXIT_S = 120
_NICENESS = 5


class _Worker:
    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            # In a session of its own, so that Ctrl-C leaves it to finish what is being drained.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def call(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], cancelled: threading.Event
    ) -> Any:
        """The result or the exception. Raises EOFError or OSError if the process is of no use."""
        self._pipe.send((function, arguments))
        while not self._pipe.poll(_CANCEL_POLL_S):
            if cancelled.is_set():
                raise EOFError
        return self._pipe.recv()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


class Workers:
    """Thread-safe. Processes start when they are needed, and end when idle or orphaned."""

    def __init__(self) -> None:
        self._compile_slots = threading.Semaphore(_MAX_WORKERS)
        self._download_slots = threading.Semaphore(_MAX_DOWNLOADS)
        self._idle: list[_Worker] = []
        self._alive: set[_Worker] = set()
        self._closed = False

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Block until `function(*arguments)` has run in a worker."""
        with self._compile_slots, working_on("Compiling"):
            return self._call(function, arguments, threading.Event())

    def download(
        self, cancelled: threading.Event, function: Callable[..., _T], *arguments: Any
    ) -> _T:
        """Like `call`, for a function that waits for the network until it is `cancelled`."""
        with self._download_slots:
            return self._call(function, arguments, cancelled)

    def close(self) -> None:
        self._closed = True
        for worker in list(self._alive):
            worker.stop()

    def _call(
        self, function: Callable[..., _T], arguments: tuple[Any, ...], cancelled: threading.Event
    ) -> _T:
        with suppress(IndexError, EOFError):  # None is idle, or that one has ended meanwhile.
            return self._call_on(self._idle.pop(), function, arguments, cancelled)
        if cancelled.is_set() or self._closed:
            raise ModelError("the load was cancelled")
        try:
            return self._call_on(_Worker(), function, arguments, cancelled)
        except EOFError:
            raise ModelError("the compiler's process died; it may be out of memory") from None

    def _call_on(
        self,
        worker: _Worker,
        function: Callable[..., _T],
        arguments: tuple[Any, ...],
        cancelled: threading.Event,
    ) -> _T:
        self._alive.add(worker)
        try:
            if self._closed:
                raise EOFError
            result: _T = worker.call(function, arguments, cancelled)
        except (EOFError, OSError) as error:
            worker.stop()
            self._alive.discard(worker)
            raise EOFError from error
        self._idle.append(worker)
        if isinstance(result, Exception):
            raise result
        return result


def _serve_calls(pipe: Connection) -> None:
    os.nice(_NICENESS)
    with suppress(EOFError, OSError):
        while pipe.poll(_IDLE_EXIT_S):
            pipe.send(_outcome(*pipe.recv()))


def _outcome(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return function(*arguments)
    except NpuError as error:
        return error
    except Exception as error:  # Some do not survive pickling, and none may end the daemon.
        return ModelError(f"the compiler failed: {error!r}")


if __name__ == "__main__":
    _serve_calls(Connection(int(sys.argv[1])))
