"""Pools of worker processes."""

import logging
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from npu.cancellation import check_cancelled, holding, on_cancel
from npu.errors import HostMemoryError, NpuError, RunCancelledError, WorkerError
from npu.memory_budget import MemoryBudget
from npu.progress import working_on
from serving.errors import ShuttingDownError
from serving.workers.worker import Worker, WorkerLostError

_T = TypeVar("_T")
_W = TypeVar("_W", bound=Worker)

_log = logging.getLogger(__name__)

# One for the model being loaded, and one so that a new shape need not wait for it.
_MAX_WORKERS = 2
# These mostly wait, so they have a limit of their own and delay no compilation.
_MAX_DOWNLOADS = 8
# What only a download needs. The others read untrusted files, and have no use for credentials.
_DOWNLOAD_VARIABLE = re.compile(r"(HF|HUGGING_?FACE|AWS|STC_SOURCE)_.*|.*_PROXY", re.IGNORECASE)


class ProcessPool(ABC, Generic[_W]):
    """Thread-safe. Processes start when they are needed, and end after some idle time.

    Cancelling a call ends its process. If a process dies or is stuck, the call is repeated in a
    new one, and raises WorkerError only if that fails too.
    """

    def __init__(self, memory: MemoryBudget) -> None:
        self.memory = memory
        self._idle: list[_W] = []
        self._all: WeakSet[_W] = WeakSet()
        self._lock = threading.Lock()
        self._closed: NpuError | None = None

    @abstractmethod
    def _new_worker(self, environ: Mapping[str, str]) -> _W: ...

    def end_idle(self) -> None:
        """Give back the memory of the processes that have no call. It never waits."""
        while worker := self._take_idle():
            worker.kill(WorkerError("a worker process was idle"))

    def close(self) -> None:
        """Calls in progress, and later ones, raise ShuttingDownError."""
        with self._lock:
            self._closed = ShuttingDownError()
            workers = list(self._all)
        for worker in workers:
            worker.kill(self._closed)
        for worker in workers:
            worker.join()

    def _in_a_worker(
        self, call: Callable[[_W], _T], download_environ: Mapping[str, str] | None = None
    ) -> _T:
        may_repeat, computes = True, download_environ is None
        while True:
            check_cancelled()
            worker = self._take_idle() if may_repeat and computes else None
            worker = worker or self._start(download_environ or _environ_without_credentials())
            cancel = partial(worker.kill, RunCancelledError("the work was cancelled"))
            try:
                with on_cancel(cancel):
                    result = call(worker)
            except WorkerLostError as lost:
                reason = lost.reason
            else:
                if computes:
                    self._idle.append(worker)
                else:
                    worker.kill(WorkerError("a worker process has done its download"))
                if isinstance(result, Exception):
                    raise result
                return result
            if isinstance(reason, WorkerError | HostMemoryError):
                _log.warning("process %d has ended: %s", worker.pid, reason)
            if not (isinstance(reason, WorkerError) and may_repeat):
                raise reason
            may_repeat = False

    def _take_idle(self) -> _W | None:
        with suppress(IndexError):
            while (worker := self._idle.pop()).kill_reason:
                pass
            return worker
        return None

    def _start(self, environ: Mapping[str, str]) -> _W:
        with self._lock:
            if self._closed:
                raise self._closed.with_traceback(None)
            try:
                worker = self._new_worker(environ)
            except OSError as error:
                raise WorkerError(f"a worker process cannot start: {error.strerror}") from error
            self._all.add(worker)
            return worker


class Workers(ProcessPool[Worker]):
    """The processes that compile and download."""

    def __init__(self, memory: MemoryBudget) -> None:
        super().__init__(memory)
        self._compile_slots = threading.Semaphore(_MAX_WORKERS)
        self._download_slots = threading.Semaphore(_MAX_DOWNLOADS)

    def _new_worker(self, environ: Mapping[str, str]) -> Worker:
        return Worker(self.memory, environ)

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Block until `function(*arguments)` has run in a worker."""
        with holding(self._compile_slots), working_on("Compiling"):
            result: _T = self._in_a_worker(lambda x: x.call(function, arguments, computes=True))
        return result

    def download(
        self, function: Callable[..., _T], *arguments: Any, variables: Mapping[str, str] = {}
    ) -> _T:
        """Like `call`, for a function that waits for the network and has its own timeouts.

        It gets a process of its own, which has the credentials in the environment and `variables`.
        """
        with holding(self._download_slots):
            result: _T = self._in_a_worker(
                lambda x: x.call(function, arguments, computes=False), {**os.environ, **variables}
            )
        return result


def _environ_without_credentials() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if not _DOWNLOAD_VARIABLE.fullmatch(k)}
