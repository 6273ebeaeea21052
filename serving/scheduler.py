"""A model's bounded queue, and the threads that run its requests off the event loop."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from npu.hardware.spec import MIB
from npu.runtime.model import LoadedModel
from serving.errors import QueueFullError
from serving.metrics import ModelMetrics
from serving.tensors import Tensors


@dataclass(frozen=True)
class QueueLimits:
    """How much may wait for one model. An empty queue takes a request of any size."""

    requests: int = 1024
    input_bytes: int = 256 * MIB


class Scheduler:
    """Runs requests in order of arrival, one on each cluster. Use it from one event loop."""

    def __init__(self, model: LoadedModel, limits: QueueLimits, metrics: ModelMetrics) -> None:
        self._model = model
        self._limits = limits
        self._metrics = metrics
        self._queued_requests = 0
        self._queued_bytes = 0
        # Requests wait here, not in the executor, where a cancelled one would keep its tensors.
        self._free_clusters = asyncio.Semaphore(model.cluster_count)
        self._threads = ThreadPoolExecutor(model.cluster_count, thread_name_prefix="inference")

    async def run(self, inputs: Tensors, output_names: Sequence[str] | None) -> Tensors:
        """Check, queue and run a request. One that is cancelled while it waits never runs."""
        self._model.check(inputs, output_names)
        with self._place_in_queue(sum(tensor.nbytes for tensor in inputs.values())):
            await self._free_clusters.acquire()
        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(self._threads, self._compute, inputs, output_names)
        running.add_done_callback(lambda _: self._free_clusters.release())
        # The cluster stays busy until the run ends, whether or not the caller still listens.
        return await asyncio.shield(running)

    async def close(self) -> None:
        """Wait for any run that outlived its caller, and end the threads."""
        await asyncio.to_thread(self._threads.shutdown)

    @contextmanager
    def _place_in_queue(self, size_bytes: int) -> Iterator[None]:
        too_many = self._queued_requests >= self._limits.requests
        too_large = self._queued_bytes + size_bytes > self._limits.input_bytes
        if too_many or (too_large and self._queued_requests):
            raise QueueFullError(
                f"the model's queue is full, with {self._queued_requests} requests and "
                f"{self._queued_bytes / MIB:.0f} MiB waiting; try again later"
            )
        self._queued_requests += 1
        self._queued_bytes += size_bytes
        try:
            with (
                self._metrics.queued_requests.track_inprogress(),
                self._metrics.queue_seconds.time(),
            ):
                yield
        finally:
            self._queued_requests -= 1
            self._queued_bytes -= size_bytes

    def _compute(self, inputs: Tensors, output_names: Sequence[str] | None) -> Tensors:
        with self._metrics.compute_seconds.time():
            return self._model.run(inputs, output_names)
