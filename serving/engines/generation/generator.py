"""The engine for language models: it drives `npu.generation`'s core from the event loop."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npu.errors import DeviceFullError, InputError
from npu.generation.core import GenerationCore
from npu.generation.requests import Delta, GenerationRequest
from npu.generation.scheduling.sequence import TokenSequence
from npu.generation.scheduling.step import Step as CoreStep
from npu.hardware.access.holder import HeldCluster
from npu.memory_budget import MemoryBudget
from serving.core.request import InferRequest
from serving.engines.alarm import Alarm
from serving.engines.engine import Engine, InferResult, ModelEngine, Step
from serving.engines.generation.token_stream import TokenStream
from serving.engines.queue import QueueLimits, timed_out
from serving.telemetry.generation import GenerationStatistics, Occupancy
from serving.telemetry.statistics import RunTiming

# A prompt's token is a Python integer, in the request's tuple and in the sequence's list.
_TOKEN_BYTES = 48


@dataclass(frozen=True)
class GeneratorHooks:
    """`make_room` evicts a model to free DDR, and says if it did. `on_step` gets a batch size."""

    wake: Callable[[Engine], None]
    make_room: Callable[[], Awaitable[bool]]
    on_step: Callable[[int], None]
    on_finish: Callable[[int, RunTiming], None]  # With a sequence's time in the queue.


class _Queued(NamedTuple):
    prompt_bytes: int
    expires_ns: float


class Generator(ModelEngine):
    """A step's tokens are handed out once the next step is under way, so that the two overlap."""

    def __init__(
        self,
        core: GenerationCore,
        npc_clusters: Sequence[HeldCluster],
        limits: QueueLimits,
        memory: MemoryBudget,
        statistics: GenerationStatistics,
        hooks: GeneratorHooks,
    ) -> None:
        self.tokeniser, self.decoder, self.check = core.tokeniser, core.decoder, core.check
        self.context_length = core.context_length  # A small KV cache shortens the decoder's.
        self._core, self._limits, self._memory = core, limits, memory
        self._all_clusters, self._statistics, self._hooks = npc_clusters, statistics, hooks
        self._loop = asyncio.get_running_loop()
        self._sequences: dict[TokenStream, TokenSequence] = {}  # The unfinished, oldest first.
        self._unadmitted: dict[TokenStream, _Queued] = {}  # Oldest first.
        self._expiry = Alarm(self._expire)
        self._due: list[HeldCluster] = []
        self._repeats: dict[HeldCluster, CoreStep] = {}
        self._making_room: set[asyncio.Task[None]] = set()
        self._with_news: list[TokenStream] = []
        self._is_starting_step = False
        self._counted = core.statistics()
        self._aborted: Exception | None = None
        statistics.engines.append(self.occupancy)

    @property
    def queued(self) -> int:
        return self._core.statistics().waiting

    @property
    def has_work(self) -> bool:
        return bool(self._due)

    @property
    def npc_clusters(self) -> list[HeldCluster]:
        return self._due

    def occupancy(self) -> Occupancy:
        """Any thread may call it. A dead NPC cluster's cache does not count."""
        now = self._core.statistics()
        blocks = self._core.cache_blocks * sum(not x.health().problem for x in self._all_clusters)
        return Occupancy(now.running, now.waiting, min(now.used_blocks, blocks), blocks)

    async def infer(self, request: InferRequest) -> InferResult:
        raise InputError(
            "this is a language model, whose answer is a stream; call /v1/chat/completions, "
            "/v1/completions, the model's generate or generate_stream, or gRPC's ModelStreamInfer"
        )

    async def generate(
        self, request: GenerationRequest, *, is_first_choice: bool = True
    ) -> AsyncGenerator[Delta, None]:
        """A refusal is raised before the first Delta. Closing it frees the sequence's blocks.

        The queue's limits and timeout apply to a call's first choice. The others may have to wait
        for that one, however idle the daemon is.
        """
        stream = self._add(request, is_first_choice)
        try:
            while not (delta := await stream.take()).finish_reason:
                yield delta
            yield delta
        finally:
            stream.close()
            if stream in self._sequences:
                self._end(stream)
                self._refresh()

    def next_step(self, npc_cluster: HeldCluster) -> Step | None:
        self._due = [each for each in self._due if each is not npc_cluster]
        step = self._repeats.pop(npc_cluster, None) or self._core.plan(npc_cluster)
        if step is None:  # What it preempted may fit elsewhere.
            self._loop.call_soon(self._refresh)
            return None
        self._is_starting_step = True
        return _DecoderStep(step, self._on_step_start, self._finish)

    def abort(self, error: Exception) -> None:
        self._aborted = error
        self._expiry.cancel()
        for task in self._making_room:
            task.cancel()
        self._core.abort(error)
        self._hand_out()

    def close(self) -> None:
        """Take its KV cache out of the metrics, which a successor may share."""
        self._statistics.engines.remove(self.occupancy)

    def _add(self, request: GenerationRequest, is_limited: bool) -> TokenStream:
        if self._aborted:
            raise self._aborted
        self._core.check(request)
        size_bytes = len(request.prompt) * _TOKEN_BYTES
        if is_limited:
            queued_bytes = sum(each.prompt_bytes for each in self._unadmitted.values())
            self._limits.check_room(len(self._unadmitted), queued_bytes, size_bytes)
        stream = TokenStream(len(request.prompt), self._memory, self._statistics)
        self._sequences[stream] = self._core.add(request, lambda news: self._emit(stream, news))
        timeout_s = self._limits.timeout_or_inf_s if is_limited else math.inf
        self._unadmitted[stream] = _Queued(size_bytes, time.monotonic_ns() + timeout_s * 1e9)
        self._refresh()
        return stream

    def _emit(self, stream: TokenStream, news: Delta | Exception) -> None:
        """The core calls it, and must not be called from it."""
        stream.put(news)
        self._with_news.append(stream)
        if isinstance(news, Exception):
            self._forget(stream)
        elif news.finish_reason:
            sequence = self._forget(stream)
            started_ns = sequence.admitted_ns or sequence.arrived_ns
            run = RunTiming(1, 0, time.monotonic_ns() - started_ns, 0)
            self._hooks.on_finish(started_ns - sequence.arrived_ns, run)

    def _end(self, stream: TokenStream, error: Exception | None = None) -> None:
        self._core.cancel(self._forget(stream))
        if error:
            stream.put(error)
            self._with_news.append(stream)

    def _forget(self, stream: TokenStream) -> TokenSequence:
        self._unadmitted.pop(stream, None)
        stream.count_end()
        return self._sequences.pop(stream)

    def _refresh(self) -> None:
        """After any change: admit what fits, ask for steps, and see that news gets out."""
        self._due = [*self._repeats, *self._core.due()]
        while self._unadmitted:  # They are admitted in this order.
            sequence = self._sequences[stream := next(iter(self._unadmitted))]
            if sequence.admitted_ns is None:
                deadlines = (each.expires_ns for each in self._unadmitted.values())
                self._expiry.set(next(filter(math.isfinite, deadlines), math.inf))
                break
            del self._unadmitted[stream]
            self._statistics.queue_s.observe((sequence.admitted_ns - sequence.arrived_ns) / 1e9)
        before, self._counted = self._counted, self._core.statistics()
        self._statistics.preemptions += self._counted.preemptions - before.preemptions
        self._statistics.failovers += self._counted.moved - before.moved
        if self._due:
            self._hooks.wake(self)
        if self._with_news:
            self._is_starting_step = False
            self._loop.call_soon(self._hand_out_unless_starting)  # After the scheduler's turn.

    def _expire(self) -> None:
        now_ns = time.monotonic_ns()
        for stream in [each for each, x in self._unadmitted.items() if x.expires_ns <= now_ns]:
            self._end(stream, timed_out(self._limits.timeout_s))
        self._refresh()

    def _on_step_start(self) -> None:
        """On the step's thread. The loop gets the GIL when the launch lets go of it."""
        if self._with_news:
            self._loop.call_soon_threadsafe(self._hand_out)

    def _hand_out_unless_starting(self) -> None:
        if not self._is_starting_step:
            self._hand_out()

    def _hand_out(self) -> None:
        streams, self._with_news = self._with_news, []
        for stream in streams:
            stream.wake_reader()

    def _finish(self, step: CoreStep) -> None:
        if all(isinstance(each, DeviceFullError) for each in step.outcomes) and not self._aborted:
            self._making_room.add(task := self._loop.create_task(self._repeat_with_room(step)))
            task.add_done_callback(self._making_room.remove)
        else:
            self._commit(step)

    async def _repeat_with_room(self, step: CoreStep) -> None:
        if await self._hooks.make_room():
            self._repeats[step.npc_cluster] = step
            self._refresh()
        else:
            self._commit(step)

    def _commit(self, step: CoreStep) -> None:
        self._hooks.on_step(len(step.sequences))
        self._core.commit(step)
        for stream in tuple(self._with_news):
            if stream.overflow and stream in self._sequences:
                self._end(stream, stream.overflow)
        self._refresh()


class _DecoderStep(Step):
    def __init__(
        self, step: CoreStep, on_start: Callable[[], None], on_finish: Callable[[CoreStep], None]
    ) -> None:
        self._step, self._on_start, self._on_finish = step, on_start, on_finish

    def run(self, npc_cluster: HeldCluster) -> None:
        self._on_start()
        self._step.run()

    def finish(self) -> None:
        self._on_finish(self._step)
