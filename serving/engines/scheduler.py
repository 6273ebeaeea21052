"""Fair scheduling: runs at most one batch for each NPC cluster, and picks whose is next."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from npu.errors import Fp16OverflowError
from npu.runtime.device.threads import usable_cores
from serving.engines.batch import Job, JobResult, batch_shapes, run_batch
from serving.engines.queue import ModelQueue
from serving.telemetry.statistics import RunTiming

_NICENESS = 5


@dataclass(eq=False)
class _Account:
    on_run: Callable[[RunTiming], None]
    running: int = 0
    used_ns: int = 0


class Scheduler:
    """Use it from one event loop, which it wakes once for each batch.

    A free NPC cluster goes to the waiting model that has the fewest runs, and then to the one
    that has used the least time. So a model with slow requests cannot starve a quick one.
    """

    def __init__(self, npc_clusters: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._npc_clusters, self._running = npc_clusters, 0
        # More runs of one model than cores would only evict each other from the CPU's caches.
        self._max_running_per_model = max(2, usable_cores())
        self._threads = ThreadPoolExecutor(npc_clusters, "inference", _yield_to_the_event_loop)
        self._dispatch_is_due = False
        self._accounts: dict[ModelQueue, _Account] = {}
        self._waiting: dict[ModelQueue, _Account] = {}
        self._floor_ns = 0
        self._batch_ended = asyncio.Event()

    def add(self, queue: ModelQueue, on_run: Callable[[RunTiming], None]) -> None:
        self._accounts[queue] = _Account(on_run)

    async def remove(self, queue: ModelQueue) -> None:
        """Wait for any run of this empty queue that has outlived its callers."""
        while self._accounts[queue].running:
            self._batch_ended.clear()
            await self._batch_ended.wait()
        del self._accounts[queue]
        self._waiting.pop(queue, None)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    def wake(self, queue: ModelQueue) -> None:
        if account := self._accounts.get(queue):
            # An idle model saves up no credit with which to starve the others later.
            account.used_ns = max(account.used_ns, self._floor_ns)
            self._waiting[queue] = account
            self._dispatch_soon()

    def _dispatch_soon(self) -> None:
        """Deferred, so that requests that arrive together are all queued and can be batched."""
        if not self._dispatch_is_due:
            self._dispatch_is_due = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        while self._running < self._npc_clusters and self._waiting:
            queue, account = min(self._waiting.items(), key=lambda x: (x[1].running, x[1].used_ns))
            if account.running >= self._max_running_per_model:
                return
            if not (jobs := queue.take()):
                del self._waiting[queue]
                continue
            self._running += 1
            account.running += 1
            self._floor_ns = max(self._floor_ns, account.used_ns)
            # Handing a small run to a thread, and the GIL to and fro, costs more than the run.
            if self._running == 1 and queue.model.is_quick(batch_shapes(jobs)):
                results, used_ns = _timed_run(queue, jobs, retry_in_fp32=False)
                # Repeating one in FP32 may need a program, which must not be made on the loop.
                if not any(isinstance(each, Fp16OverflowError) for each in results):
                    self._finish(queue, jobs, results, used_ns)
                    return
            self._threads.submit(self._run_on_thread, queue, jobs)

    def _run_on_thread(self, queue: ModelQueue, jobs: list[Job]) -> None:
        self._loop.call_soon_threadsafe(self._finish, queue, jobs, *_timed_run(queue, jobs))

    def _finish(
        self, queue: ModelQueue, jobs: list[Job], results: list[JobResult | Exception], used_ns: int
    ) -> None:
        account = self._accounts[queue]
        account.running -= 1
        account.used_ns += used_ns
        self._running -= 1
        self._batch_ended.set()
        self._dispatch_soon()
        runs = {id(r.run): r.run for r in results if isinstance(r, JobResult)}
        for run in runs.values():
            account.on_run(run)
        for job, result in zip(jobs, results, strict=True):
            if job.future.done():  # It was cancelled.
                continue
            if isinstance(result, Exception):
                job.future.set_exception(result)
            else:
                job.future.set_result(result)


def _timed_run(
    queue: ModelQueue, jobs: list[Job], retry_in_fp32: bool = True
) -> tuple[list[JobResult | Exception], int]:
    started_ns = time.monotonic_ns()
    with queue.compilations.running(len(jobs)):
        return run_batch(queue.model, jobs, retry_in_fp32), time.monotonic_ns() - started_ns


def _yield_to_the_event_loop() -> None:
    """So that probes and refusals stay quick when runs fill the cores. Linux nices one thread."""
    os.nice(_NICENESS)
