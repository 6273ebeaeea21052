"""A worker process: runs the calls that come through a pipe, until the daemon ends."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from npu.errors import NpuError, WorkerError
from serving.workers.messages import Question, receive, send

_NICENESS = 5


def _serve_calls(pipe: Connection) -> None:
    os.nice(_NICENESS)
    with suppress(OSError):  # If memory runs out after all, the kernel is to spare the daemon.
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_exit_with_the_daemon, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            send(pipe, _outcome(pipe, *receive(pipe)))


def _exit_with_the_daemon() -> None:
    os.read(sys.stdin.fileno(), 1)  # The daemon holds the other end, and never writes.
    os._exit(0)


def _outcome(
    pipe: Connection, function: Callable[..., Any], arguments: tuple[Any, ...], asks: bool
) -> Any:
    def ask(*question: Any) -> None:
        send(pipe, Question(question))
        if refusal := receive(pipe):
            raise refusal

    try:
        return function(ask, *arguments) if asks else function(*arguments)
    except NpuError as error:
        return error.with_traceback(None)
    except Exception as error:  # Some do not survive pickling, and none may end the daemon.
        return WorkerError(f"a worker process failed: {error!r}")


if __name__ == "__main__":
    _serve_calls(Connection(int(sys.argv[1])))
