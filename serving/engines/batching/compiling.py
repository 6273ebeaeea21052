"""Compiles the programs that one model's queued requests and batches lack."""

import asyncio
import logging
import time
from collections.abc import Callable

from npu.errors import quoted
from npu.isa.tile import Shape
from npu.runtime.load import RunnableModel
from serving.engines.batching.job import Job
from serving.system.blocking import run_cancellable
from serving.telemetry.compilations import Compilations

_log = logging.getLogger(__name__)

_Shapes = dict[str, Shape]

# Batches that failed to compile are not asked for again at once. Their requests run apart.
_RETRY_BATCH_S = 300
_MAX_FAILED_BATCHES = 64


class CompileQueue:
    """Use it from one event loop. It compiles one program at a time, for the smallest job first.

    A compilation is cancelled when the last job that waits for it leaves. Batches come last.
    """

    def __init__(
        self,
        name: str,
        model: RunnableModel,
        compilations: Compilations,
        on_ready: Callable[[Job], None],
    ) -> None:
        self._name, self._model, self._compilations = name, model, compilations
        self._on_ready = on_ready
        self._jobs: dict[Job, None] = {}
        self._batch: _Shapes | None = None
        self._failed_batches: list[tuple[_Shapes, float]] = []  # Each with the time of its retry.
        self._task: asyncio.Task[None] | None = None
        self._shapes: _Shapes = {}  # Those of the task.

    def add(self, job: Job) -> None:
        self._jobs[job] = None
        self._start()

    def add_batch(self, shapes: _Shapes) -> None:
        """Compile in the background, unless another batch is waiting for that already."""
        now_s = time.monotonic()
        failed = any(now_s < retry_s and own == shapes for own, retry_s in self._failed_batches)
        if not (self._batch or failed):
            self._batch = shapes
            self._start()

    def discard(self, job: Job) -> None:
        if job in self._jobs:
            self._end_wait(job)
            if self._task and self._shapes != self._batch and not self._jobs_of(self._shapes):
                self._task.cancel()

    def abort(self) -> None:
        self._batch = None
        if self._task:
            self._task.cancel()

    def _start(self) -> None:
        waiting = [job for job in self._jobs if not job.future.done()]
        if not self._task and (waiting or self._batch):
            first = min(waiting, key=lambda job: job.size_bytes, default=None)
            self._shapes = first.shapes if first else self._batch or {}
            self._task = asyncio.create_task(run_cancellable(self._model.prepare, self._shapes))
            self._task.add_done_callback(self._finish)

    def _finish(self, task: asyncio.Task[None]) -> None:
        self._task = None
        if not task.cancelled():
            error = task.exception()
            if self._shapes == self._batch:
                self._end_batch(error)
            for job in self._jobs_of(self._shapes):
                self._end_wait(job)
                if isinstance(error, Exception):
                    job.resolve(error)
                else:
                    self._on_ready(job)
        self._start()

    def _end_batch(self, error: BaseException | None) -> None:
        self._batch = None
        if error:
            _log.warning("model %s: a batch could not be compiled: %s", quoted(self._name), error)
            self._failed_batches.append((self._shapes, time.monotonic() + _RETRY_BATCH_S))
            del self._failed_batches[:-_MAX_FAILED_BATCHES]

    def _jobs_of(self, shapes: _Shapes) -> list[Job]:
        return [job for job in self._jobs if job.shapes == shapes]

    def _end_wait(self, job: Job) -> None:
        del self._jobs[job]
        self._compilations.count_wait(time.monotonic_ns() - job.queued_ns)
