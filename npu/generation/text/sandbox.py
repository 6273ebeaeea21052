"""The process in which a model's tokeniser and chat template run.

One Jinja filter, or a few of a tokeniser's replacements, can loop for ever or fill all memory, and
only the kernel's limits stop every such case. Nor can the library hold this process's GIL.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

from npu.errors import InputError, ModelError, PromptTooLongError, WorkerError
from npu.forks import fork_safe
from npu.generation.text.model_files import Files

MAX_LOAD_CPU_S = 30
MAX_PROMPT_CPU_S = 3
MAX_MEMORY_BYTES = 256 << 20
# It may take this much more for each byte of tokenizer.json.
_BYTES_PER_FILE_BYTE = 24
_MAX_REPLY_BYTES = 64 << 20

_ERRORS = {each.__name__: each for each in (InputError, ModelError, PromptTooLongError)}


class _ExhaustedError(Exception):
    """The process reached one of its limits."""


class Sandbox:
    """Thread-safe. The process ends with this object, and is started again if it has ended."""

    def __init__(self, files: Files) -> None:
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
                ask = _loading if is_loading else _prompting
                reply = ask(process, method, *arguments)
            except BaseException:
                if process:
                    process.stop()
                raise
            self._process = process
        return _value_of(reply)

    def close(self) -> None:
        """End the process now, unless it is busy."""
        if self._lock.acquire(blocking=False):
            process, self._process = self._process, None
            self._lock.release()
            if process:
                process.stop()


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
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(memory_bytes)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,  # A forked child must not inherit half a request in a buffer.
                start_new_session=True,  # Ctrl-C is for its owner.
            )
        except OSError as error:
            raise WorkerError(f"cannot start the tokeniser's process: {error.strerror}") from None
        self._owner = os.getpid()
        self.stop = weakref.finalize(self, _stop, self._child, self._owner)

    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._child.poll() is None

    def ask(self, *request: object) -> list[Any]:
        child, unsent, line = self._child, memoryview(pickle.dumps(request)), bytearray()
        assert child.stdin
        assert child.stdout
        with suppress(BrokenPipeError):
            while unsent:
                unsent = unsent[child.stdin.write(unsent) :]
        while data := child.stdout.read(1 << 16):
            line += data
            if len(line) > _MAX_REPLY_BYTES:
                raise _ExhaustedError
            if data.endswith(b"\n"):
                return list(json.loads(line))
        if -child.wait() in (signal.SIGPROF, signal.SIGABRT):
            raise _ExhaustedError
        raise WorkerError(f"the tokeniser's process ended with status {child.returncode}")


def _stop(child: "subprocess.Popen[bytes]", owner: int) -> None:
    if owner == os.getpid():
        with child:
            child.kill()
