"""Checks a run's RunOptions, and cancels the run when their `terminate` flag is set.

Setting the flag notifies nobody, so one thread polls the options of all the runs in progress.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from npu.cancellation import POLL_S, Cancellation, on_cancel
from npu.errors import InputError, RunCancelledError
from npu.runtime.device.background import Workers
from npu.runtime.ort.native import check_no_active_adapter


class _Poller:
    def __init__(self) -> None:
        self._runs: dict[Cancellation, Any] = {}
        self._lock, self._is_polling = threading.Lock(), False
        self._worker = Workers("npu-terminate")

    @contextmanager
    def terminable(self, run_options: Any) -> Iterator[None]:
        """The work in this block raises RunCancelledError once the flag is set."""
        if not hasattr(run_options, "terminate"):
            raise InputError(f"expected onnxruntime.RunOptions, not {type(run_options).__name__}")
        if run_options.terminate:
            raise RunCancelledError("the run was not started, because run_options.terminate is set")
        check_no_active_adapter(run_options)
        token = Cancellation()
        try:
            self._watch(token, run_options)
            with on_cancel(token.cancel), token.scope():
                yield
        finally:
            self._runs.pop(token, None)

    def _watch(self, token: Cancellation, run_options: Any) -> None:
        with self._lock:
            self._runs[token] = run_options
            if not self._is_polling:
                self._worker.start(1)
                self._worker.tasks.put(self._poll)
                self._is_polling = True

    def _poll(self) -> None:
        while True:
            time.sleep(POLL_S)
            with self._lock:
                if not (runs := self._runs.copy()):
                    self._is_polling = False
                    return
            for token, run_options in runs.items():
                if run_options.terminate:
                    token.cancel()


_poller = _Poller()
terminable = _poller.terminable
os.register_at_fork(after_in_child=_poller.__init__)  # type: ignore[misc]
