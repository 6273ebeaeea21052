"""Shares the clusters between the models' queues."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from serving.batch import Answer, Execution, Job, run_batch
from serving.queue import ModelQueue


@dataclass(eq=False)
class _Account:
    on_execution: Callable[[Execution], None]
    running: int = 0
    used_ns: int = 0


class Scheduler:
    """Use it from one event loop, which it wakes once for each batch.

    A free cluster goes to the waiting model that has the fewest, and then to the one that has had
    the least time. So a model with slow requests cannot starve one with quick ones.
    """

    def __init__(self, clusters: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._free = clusters
        self._threads = ThreadPoolExecutor(clusters, thread_name_prefix="inference")
        self._accounts: dict[ModelQueue, _Account] = {}
        self._waiting: dict[ModelQueue, _Account] = {}
        self._floor_ns = 0
        self._batch_ended = asyncio.Event()

    def add(self, queue: ModelQueue, on_execution: Callable[[Execution], None]) -> None:
        self._accounts[queue] = _Account(on_execution)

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
            # Time spent idle is no credit to be spent all at once.
            account.used_ns = max(account.used_ns, self._floor_ns)
            self._waiting[queue] = account
            self._dispatch()

    def _dispatch(self) -> None:
        while self._free and self._waiting:
            queue, account = min(self._waiting.items(), key=lambda x: (x[1].running, x[1].used_ns))
            if jobs := queue.take():
                self._free -= 1
                account.running += 1
                self._floor_ns = max(self._floor_ns, account.used_ns)
                self._threads.submit(self._run, queue, jobs)
            else:
                del self._waiting[queue]

    def _run(self, queue: ModelQueue, jobs: list[Job]) -> None:
        started_ns = time.monotonic_ns()
        results = run_batch(queue.model, jobs)
        used_ns = time.monotonic_ns() - started_ns
        self._loop.call_soon_threadsafe(self._finish, queue, jobs, results, used_ns)

    def _finish(
        self, queue: ModelQueue, jobs: list[Job], results: list[Answer | Exception], used_ns: int
    ) -> None:
        account = self._accounts[queue]
        account.running -= 1
        account.used_ns += used_ns
        self._free += 1
        self._batch_ended.set()
        self._dispatch()
        executions = {id(r.execution): r.execution for r in results if isinstance(r, Answer)}
        for execution in executions.values():
            account.on_execution(execution)
        for job, result in zip(jobs, results, strict=True):
            if job.future.done():  # Its caller has left.
                continue
            if isinstance(result, Exception):
                job.future.set_exception(result)
            else:
                job.future.set_result(result)
