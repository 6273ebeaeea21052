"""The bounded pool of processes that decode callers' files, such as images and audio.

A decoder is a module's function `decoder(data: bytes, reserve, *arguments)`, which raises
InputError for a bad file. Once it has checked the header, and before it decodes, it calls
`reserve(result_bytes, working_bytes)`: the size of the arrays that it will return, and of what else
it allocates meanwhile. It may call that again, with new totals. The kernel lets it have no more.
Its module should import neither onnx nor LLVM, which every process of the pool would then hold.
"""

import asyncio
import pickle
import subprocess
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from npu.cgroups import usable_cores
from npu.errors import InputError, WorkerError
from npu.memory_budget import MemoryBudget, Reservation
from serving.errors import Outcome, QueueFullError, QueueTimeoutError, outcome_of
from serving.system.blocking import run_cancellable
from serving.system.processes import ProcessStatus
from serving.telemetry.decoding import DecodingMetrics
from serving.workers.confinement import FILE_COPIES, decode_confined
from serving.workers.pool import ProcessPool
from serving.workers.worker import Worker

_T = TypeVar("_T")

# At least two, so that one slow file delays no other.
_LEAST_PROCESSES, _MAX_PROCESSES = 2, 8
MAX_CPU_S = 10
# A cancelled file gets this long to end by itself, as a new process would cost others as much.
_GRACE_S = 0.25
# NumPy would start a thread for each core.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}


class Decoders:
    """Use it from one event loop. Processes start when they are needed, and end when idle.

    `memory` is for results, and `for_workers` for the processes. At most `max_queued` files wait,
    each for at most `timeout_s`.
    """

    def __init__(
        self,
        memory: MemoryBudget,
        for_workers: MemoryBudget,
        metrics: DecodingMetrics,
        max_queued: int,
        timeout_s: float | None,
    ) -> None:
        self.processes = min(max(usable_cores(), _LEAST_PROCESSES), _MAX_PROCESSES)
        self._memory, self._metrics = memory, metrics
        self._max_queued, self._timeout_s = max_queued, timeout_s
        self._pool = _DecodingPool(for_workers)
        self._slots = asyncio.Semaphore(self.processes)
        self._queued = 0
        memory.reclaimers.append(self._pool.end_idle)

    @asynccontextmanager
    async def decoded(
        self,
        kind: str,
        decoder: Callable[..., _T],
        data: bytes | memoryview,
        *arguments: Any,
        max_cpu_s: float = MAX_CPU_S,
    ) -> AsyncIterator[_T]:
        """Gives the decoder's result, whose memory is reserved during the block.

        `kind`, "image" or "audio", is for messages and metrics. Cancelling soon ends the work.
        """
        with self._memory.reserve(0, f"the decoded {kind}") as result:
            # Python crashes if it collects a cycle that has a memoryview and a PickleBuffer of it.
            file = pickle.PickleBuffer(np.frombuffer(data, np.uint8))  # type: ignore[arg-type]
            work = partial(self._pool.decode, kind, result, max_cpu_s, decoder, file, *arguments)
            yield await self._in_turn(kind, work)

    def close(self) -> None:
        self._pool.close()

    async def _in_turn(self, kind: str, work: Callable[[], _T]) -> _T:
        outcome = Outcome.OK
        try:
            await self._take_slot(kind)
            return await self._holding_slot(kind, work)
        except BaseException as error:
            outcome = outcome_of(error)
            if isinstance(error, InputError):
                error.__traceback__ = None  # Or a cycle would keep the file until it is collected.
            raise
        finally:
            self._metrics.files.labels(kind, outcome).inc()

    async def _holding_slot(self, kind: str, work: Callable[[], _T]) -> _T:
        started_s, task = time.monotonic(), asyncio.create_task(run_cancellable(work))

        def release(ended: asyncio.Task[_T]) -> None:
            self._slots.release()
            self._metrics.seconds.labels(kind).observe(time.monotonic() - started_s)
            if not ended.cancelled():
                ended.exception()  # Or asyncio would log one that nobody waits for.

        task.add_done_callback(release)
        try:
            await asyncio.wait([task])
            return task.result()
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(_GRACE_S, task.cancel)
            raise
        finally:
            del task  # An error's traceback has this frame, and the cycle would keep the file.

    async def _take_slot(self, kind: str) -> None:
        if self._queued >= self._max_queued:
            raise QueueFullError(f"{self._queued} files wait to be decoded; try again later")
        self._queued += 1
        try:
            with self._metrics.queued.labels(kind).track_inprogress():
                async with asyncio.timeout(self._timeout_s):
                    await self._slots.acquire()
        except TimeoutError:
            message = f"the {kind} waited {self._timeout_s:g} s to be decoded"
            raise QueueTimeoutError(message) from None
        finally:
            self._queued -= 1


class _DecodingWorker(Worker):
    """What a file needs is reserved in advance, so it is not measured."""

    purpose = "decoding"
    stderr = subprocess.DEVNULL  # Or a caller's file could fill the log with a library's remarks.
    kind = "file"
    max_cpu_s: float = MAX_CPU_S

    def _watch_limits(self, status: ProcessStatus, used_cpu_s: float) -> None:
        if used_cpu_s > self.max_cpu_s:
            raise InputError(f"the {self.kind} takes more than {self.max_cpu_s:g} s to decode")


class _DecodingPool(ProcessPool[_DecodingWorker]):
    def _new_worker(self, environ: Mapping[str, str]) -> _DecodingWorker:
        return _DecodingWorker(self.memory, {**environ, **_ONE_THREAD})

    def decode(
        self,
        kind: str,
        result: Reservation,
        max_cpu_s: float,
        decoder: Callable[..., _T],
        file: pickle.PickleBuffer,
        *arguments: Any,
    ) -> _T:
        file_bytes = (2 + FILE_COPIES) * file.raw().nbytes  # As it is received, and as bytes.
        with self.memory.reserve(file_bytes, f"decoding the {kind}") as working:

            def reserve(result_bytes: int, working_bytes: int) -> None:
                working.resize(file_bytes + result_bytes + working_bytes)
                result.resize(result_bytes)

            def call(worker: _DecodingWorker) -> Any:
                worker.kind, worker.max_cpu_s = kind, max_cpu_s
                return worker.call(decode_confined, (decoder, file, *arguments), True, reserve)

            try:
                decoded: _T = self._in_a_worker(call)
            except WorkerError as error:
                raise WorkerError(f"the {kind} could not be decoded: {error}") from None
        return decoded
