"""The engine that batches by tokens: each step is some texts of any requests, with no padding."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array
from npu.tasks.text.encoder import RowOptions, Text, TextEncoder
from serving.engines.engine import Engine, max_running_steps
from serving.engines.failures import with_room
from serving.engines.queue import QueueLimits, timed_out
from serving.engines.token_batching.token_batch import TextJob, TokenBatch
from serving.telemetry.statistics import RunTiming

# A larger step is no faster, since its activations no longer fit in the CPU's cache.
STEP_TOKENS = 512
# What a token of a list takes: a pointer, and an integer object.
_TOKEN_BYTES = 40


@dataclass(frozen=True)
class TokenBatcherHooks:
    wake: Callable[[Engine], None]
    make_room: Callable[[], Awaitable[bool]]  # Evicts a model to free DDR, and says if it did.
    count_run: Callable[[RunTiming], None]  # Once for each step, whose rows are its texts.
    count_result: Callable[[int, RunTiming], None]  # Once for each request, with its queue's ns.
    count_tokens: Callable[[int], None]  # For `Metrics.encoded_tokens`.


class TokenBatcher(Engine):
    """Requests take turns, a text at a time, so a large one holds up no other. None is delayed.

    A request counts against the queue's limits until its last text is in a step. It times out only
    while it waits for its first.
    """

    def __init__(
        self,
        encoder: TextEncoder,
        limits: QueueLimits,
        hooks: TokenBatcherHooks,
        step_tokens: int = STEP_TOKENS,
    ) -> None:
        self._encoder, self._limits, self._hooks = encoder, limits, hooks
        self._step_tokens = step_tokens
        self._queue: dict[TextJob, None] = {}  # From the one whose turn is next.
        self._queued_bytes = 0
        self._running: list[TokenBatch] = []
        self._max_running = max_running_steps()

    @property
    def queued(self) -> int:
        return len(self._queue)

    async def encode(
        self,
        ids: Sequence[Sequence[int]],
        type_ids: Sequence[Sequence[int]] | None = None,
        options: RowOptions | None = None,
    ) -> Array:
        """One FP32 row for each text. Cancelling the task stops the work that no other shares."""
        options = options or RowOptions()
        width = self._encoder.check(options)
        texts = [Text(x, type_ids[n] if type_ids else None, options) for n, x in enumerate(ids)]
        if not texts:
            return np.empty((0, width), np.float32)
        return await with_room(self._hooks.make_room, partial(self._rows, texts, width))

    async def _rows(self, texts: Sequence[Text], width: int) -> Array:
        size_bytes = sum(len(text.ids) * _TOKEN_BYTES + width * 4 for text in texts)
        self._limits.check_room(len(self._queue), self._queued_bytes, size_bytes)
        loop, timeout_s = asyncio.get_running_loop(), self._limits.timeout_or_inf_s
        job = TextJob(texts, width, size_bytes, loop.create_future())
        self._queue[job] = None
        self._queued_bytes += size_bytes
        if timeout_s < math.inf:
            job.expiry = loop.call_later(timeout_s, partial(job.fail, timed_out(timeout_s)))
        self._hooks.wake(self)
        try:
            rows = await job.future
            self._hooks.count_result(job.queue_ns, job.timing)
            return rows
        finally:
            self._dequeue(job)
            for batch in self._running:
                batch.stop_if_abandoned()
            del job  # An error's traceback has this frame, and the cycle would keep the texts.

    def next_step(self, npc_cluster: HeldCluster) -> TokenBatch | None:
        if len(self._running) >= self._max_running or not (taken := self._take()):
            return None
        self._running.append(TokenBatch(taken, self._encoder, self._finish))
        return self._running[-1]

    def abort(self, error: Exception) -> None:
        for job in (*self._queue, *(job for batch in self._running for job, _ in batch.texts)):
            job.fail(error)

    def _take(self) -> list[tuple[TextJob, int]]:
        """The next step's texts. A request whose text does not fit keeps its place in the queue."""
        encoder, room, now_ns = self._encoder, self._step_tokens, time.monotonic_ns()
        taken: list[tuple[TextJob, int]] = []
        groups: set[int] = set()
        turns = deque(job for job in self._queue if not job.future.done())
        while turns and room > 0:
            job = turns.popleft()
            length = len(job.texts[job.waiting[-1]].ids)
            group = length if encoder.shares_groups else len(taken)
            if taken and (length > room or len(groups | {group}) > encoder.max_groups):
                continue
            taken.append((job, job.take(now_ns)))
            groups.add(group)
            room -= length
            if job.waiting:
                self._queue[job] = self._queue.pop(job)
                turns.append(job)
            else:
                self._dequeue(job)
        return taken

    def _dequeue(self, job: TextJob) -> None:
        if job in self._queue:
            del self._queue[job]
            self._queued_bytes -= job.size_bytes
            job.stop_expiry()

    def _finish(self, batch: TokenBatch) -> None:
        self._running.remove(batch)
        for timing, tokens in batch.runs:
            self._hooks.count_run(timing)
            self._hooks.count_tokens(tokens)
