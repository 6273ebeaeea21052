"""One worker process, and the thread that supervises it."""

import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Pipe
from typing import Any

from npu.errors import NpuError, WorkerError
from npu.hardware.spec import MIB
from npu.memory_budget import MemoryBudget
from serving.system.processes import ProcessStatus, process_status
from serving.workers.messages import Question, receive, send

# A worker holds over 100 MiB, and takes about a second to start again.
IDLE_EXIT_S = 120
# A computation is stuck if it has used no CPU for this long, or has used this much.
STALL_S, MAX_CPU_S = 30, 3600
_POLL_S = 0.01
# What a busy worker could allocate between two looks, which is reserved for it in advance.
_HEADROOM_BYTES = 48 * MIB


class WorkerLostError(Exception):
    """The process has ended. `reason` is the error for the caller, if it had to be ended."""

    def __init__(self, reason: NpuError) -> None:
        self.reason = reason


class Worker:
    """Its memory is reserved in the budget. It is killed if it outgrows that, hangs or idles."""

    purpose = "compiling"  # For errors, and for `ps`.
    stderr: int | None = None  # The daemon's.

    def __init__(self, memory: MemoryBudget, environ: Mapping[str, str]) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            # In a session of its own, so that Ctrl-C leaves it to finish what is being drained.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, str(theirs.fileno()), self.purpose],
                env=environ,
                stdin=subprocess.PIPE,
                stderr=self.stderr,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid
        self.kill_reason: NpuError | None = None
        self._memory = memory.reserve(0, self.purpose)
        self._call: object = None  # Differs for each call, and is None between them.
        self._computes = False
        self._wake = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise, name="supervisor", daemon=True)
        self._supervisor.start()

    def call(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        computes: bool,
        answer: Callable[..., None] | None = None,
    ) -> Any:
        """The result or the exception. One that `computes` is stuck if it only waits.

        With `answer`, its first argument is a function that calls `answer` here, in the daemon.
        """
        self._call, self._computes = object(), computes
        self._wake.set()
        try:
            send(self._pipe, (function, arguments, answer is not None))
            while isinstance(reply := receive(self._pipe), Question) and answer:
                send(self._pipe, _refusal(answer, reply))
            return reply
        except (EOFError, OSError):
            self._process.kill()
            self.join()
            raise WorkerLostError(self.kill_reason or WorkerError(self._ending())) from None
        finally:
            self._call = None

    def kill(self, reason: NpuError) -> None:
        """It never waits. A call in progress fails for this reason."""
        self.kill_reason = self.kill_reason or reason
        self._process.kill()
        self._memory.release()
        self._wake.set()

    def join(self) -> None:
        self._wake.set()
        self._supervisor.join()

    def _ending(self) -> str:
        status = self._process.returncode
        how = f"exited with status {status}" if status >= 0 else f"got {_signal_name(-status)}"
        return f"a worker process {how}"

    def _supervise(self) -> None:
        with self._process, self._memory:  # Leaving waits for the process.
            while not self.kill_reason and self._process.poll() is None:
                if not self._wake.wait(IDLE_EXIT_S):
                    self.kill(WorkerError("a worker process was idle"))
                self._wake.clear()
                try:
                    self._watch_call()
                except NpuError as error:
                    self.kill(error.with_traceback(None))

    def _watch_call(self) -> None:
        call, first = self._call, process_status(self.pid)
        cpu_s, progress_s = first.cpu_s, time.monotonic()
        while call and call is self._call and not self.kill_reason:
            if (status := process_status(self.pid)).has_ended:
                self._process.wait()
                return
            self._watch_limits(status, status.cpu_s - first.cpu_s)
            if status.cpu_s > cpu_s or not self._computes:
                cpu_s, progress_s = status.cpu_s, time.monotonic()
            if status.is_stopped:
                raise WorkerError("a worker process was stopped")
            if time.monotonic() - progress_s > STALL_S:
                raise WorkerError("a worker process was stuck")
            time.sleep(_POLL_S)
        if not self._call:
            self._memory.resize(process_status(self.pid).private_bytes)

    def _watch_limits(self, status: ProcessStatus, used_cpu_s: float) -> None:
        """Raises the reason to end the call, if there is one."""
        self._memory.resize(status.private_bytes + _HEADROOM_BYTES)
        if used_cpu_s > MAX_CPU_S:
            raise WorkerError("a worker process was stuck")


def _refusal(answer: Callable[..., None], question: Question) -> NpuError | None:
    try:
        answer(*question.arguments)
    except NpuError as error:
        return error.with_traceback(None)
    return None


def _signal_name(number: int) -> str:
    return f"signal {number} ({signal.strsignal(number)})"
