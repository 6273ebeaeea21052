"""The process in which a model's tokeniser and chat template run.

One Jinja filter, or a few of a tokeniser's replacements, can loop for ever or fill all memory, and
only the kernel's limits stop every such case. Nor can the library hold this process's GIL.
"""

import json
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from npu.errors import HostMemoryError, InputError, ModelError, PromptTooLongError, WorkerError
from npu.forks import fork_safe
from npu.memory_budget import MemoryBudget
from npu.tokenising.model_files import Files

MAX_LOAD_CPU_S = 30
MAX_PROMPT_CPU_S = 3
# A process that is stopped uses no CPU, so it also has this many seconds for each of those.
MAX_WAIT_PER_CPU_S = 10
MAX_MEMORY_BYTES = 256 << 20
# It may take this much more for each byte of tokenizer.json.
_BYTES_PER_FILE_BYTE = 24
_MAX_REPLY_BYTES = 64 << 20

# What Python and a template's dates need. The others may be credentials.
_INHERITED_VARIABLES = ("PYTHON", "LD_", "TZ")

_ERRORS = {each.__name__: each for each in (InputError, ModelError, PromptTooLongError)}


class _ExhaustedError(Exception):
    """The process reached one of its limits."""


class Sandbox:
    """Thread-safe. The process ends with this object, and is started again if it has ended.

    `budget` is charged the memory that the process keeps between calls.
    """

    def __init__(self, files: Files, budget: MemoryBudget | None = None) -> None:
        self._memory = budget and budget.reserve(0, "the model's tokeniser", lasting=True)
        self._files = dict(files)
        self._lock = fork_safe(threading.Lock())
        self._process: _Process | None = None

    def call(self, method: str, *arguments: object, is_loading: bool = False) -> Any:
        """Call a method of `worker.Methods`."""
        with self._lock:
            # It is put back only after a whole exchange, which Ctrl-C or a fork may cut short.
            process, self._process = self._process, None
            try:
                if process is None or not process.is_usable():
                    process = _Process(len(self._files.get("tokenizer.json", b"")))
                    _value_of(_loading(process, "load", self._files))
                    self._charge(process)
                ask = _loading if is_loading else _prompting
                reply = ask(process, method, *arguments)
            except BaseException:
                if process:
                    process.stop()
                raise
            try:
                self._charge(process)
                self._process = process
            except HostMemoryError:
                process.stop()  # A new one is smaller.
        return _value_of(reply)

    def _charge(self, process: "_Process") -> None:
        if self._memory:
            self._memory.resize(process.resident_bytes())

    def close(self) -> None:
        """End the process now, unless it is busy."""
        if self._lock.acquire(blocking=False):
            process, self._process = self._process, None
            self._lock.release()
            if process:
                process.stop()
        if self._memory:
            self._memory.release()


def _loading(process: "_Process", *request: object) -> list[Any]:
    try:
        return process.ask(MAX_LOAD_CPU_S, *request)
    except _ExhaustedError:
        raise ModelError("the model's tokenizer.json takes too much time or memory") from None


def _prompting(process: "_Process", *request: object) -> list[Any]:
    try:
        return process.ask(MAX_PROMPT_CPU_S, *request)
    except _ExhaustedError:
        raise InputError(
            f"the model's chat template or tokeniser needs more than {MAX_PROMPT_CPU_S} s or "
            f"{MAX_MEMORY_BYTES >> 20} MiB for this prompt"
        ) from None


def _value_of(reply: list[Any]) -> Any:
    error, value = reply
    if error:
        raise _ERRORS[error](value)
    return value


class _Process:
    """Requests are pickled. Replies are lines of JSON, so that they can only be data."""

    def __init__(self, tokeniser_bytes: int) -> None:
        memory_bytes = MAX_MEMORY_BYTES + _BYTES_PER_FILE_BYTE * tokeniser_bytes
        environ = {k: v for k, v in os.environ.items() if k.startswith(_INHERITED_VARIABLES)}
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(memory_bytes)],
                env=environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,  # A forked child must not inherit half a request in a buffer.
                start_new_session=True,  # Ctrl-C is for its owner.
            )
        except OSError as error:
            raise WorkerError(f"cannot start the tokeniser's process: {error.strerror}") from None
        assert self._child.stdin
        os.set_blocking(self._child.stdin.fileno(), False)
        self._owner = os.getpid()
        self.stop = weakref.finalize(self, _stop, self._child, self._owner)

    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._child.poll() is None

    def resident_bytes(self) -> int:
        """Without the pages of libraries, which other processes share."""
        _, resident, shared, *_ = Path(f"/proc/{self._child.pid}/statm").read_bytes().split()
        return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")

    def ask(self, cpu_s: float, *request: object) -> list[Any]:
        child, unsent, line = self._child, memoryview(pickle.dumps((cpu_s, *request))), bytearray()
        assert child.stdin
        assert child.stdout
        deadline_s = time.monotonic() + cpu_s * MAX_WAIT_PER_CPU_S
        with suppress(BrokenPipeError):
            while unsent := unsent[child.stdin.write(unsent) or 0 :]:
                _when_ready(child.stdin, select.POLLOUT, deadline_s)
        while data := _when_ready(child.stdout, select.POLLIN, deadline_s).read(1 << 16):
            line += data
            if len(line) > _MAX_REPLY_BYTES:
                raise _ExhaustedError
            if data.endswith(b"\n"):
                return list(json.loads(line))
        if -child.wait() in (signal.SIGPROF, signal.SIGABRT):
            raise _ExhaustedError
        raise WorkerError(f"the tokeniser's process ended with status {child.returncode}")


def _when_ready(pipe: IO[bytes], event: int, deadline_s: float) -> IO[bytes]:
    (poller := select.poll()).register(pipe, event)
    if not poller.poll(max(deadline_s - time.monotonic(), 0) * 1000):
        raise WorkerError("the tokeniser's process did not answer in time; try again")
    return pipe


def _stop(child: "subprocess.Popen[bytes]", owner: int) -> None:
    if owner == os.getpid():
        with child:
            child.kill()
