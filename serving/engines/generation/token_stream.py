"""One sequence's Deltas, between the step that made them and the caller who reads them."""

import asyncio
import time
from collections import deque

from npu.errors import HostMemoryError, RunCancelledError
from npu.generation.requests import Delta
from npu.hardware.spec import MIB
from npu.memory_budget import MemoryBudget
from serving.telemetry.generation import GenerationStatistics

MAX_UNREAD_BYTES = 2 * MIB
# A reader who keeps up stays under one unit, and never touches the budget.
_UNIT_BYTES = 32 * 1024
_DELTA_BYTES, _LOGPROB_BYTES = 256, 128


class TokenStream:
    """Use it from one event loop. It also times and counts its sequence.

    Once it has an `overflow`, its reader is too far behind and the sequence must be ended.
    """

    def __init__(
        self, prompt_tokens: int, memory: MemoryBudget, statistics: GenerationStatistics
    ) -> None:
        self.overflow: Exception | None = None
        self._unread: deque[Delta | Exception] = deque()
        self._unread_bytes = 0
        self._held = memory.reserve(0, "unread text")
        self._reader: asyncio.Future[None] | None = None
        self._statistics = statistics
        self._prompt_tokens, self._generated_tokens = prompt_tokens, 0
        self._arrived_s = time.monotonic()
        self._last: Delta | None = None
        self._last_s = 0.0

    def put(self, news: Delta | Exception) -> None:
        """It does not wake the reader."""
        self._unread.append(news)
        if isinstance(news, Delta):
            self._count(news)
            self._unread_bytes += _size_bytes(news)
            if self._unread_bytes > self._held.size_bytes + _UNIT_BYTES:
                self._hold()

    def wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def take(self) -> Delta:
        """Raises what ended the sequence, after all the Deltas that came before."""
        while not self._unread:
            self._held.release()
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if isinstance(news := self._unread.popleft(), Exception):
            raise news
        self._unread_bytes -= _size_bytes(news)
        return news

    def close(self) -> None:
        self._unread.clear()
        self._held.release()

    def count_end(self) -> None:
        statistics, reason = self._statistics, self._last and self._last.finish_reason
        statistics.finished[reason or "abort"] += 1
        if reason:
            statistics.prompt_lengths.observe(self._prompt_tokens)
            statistics.generated_lengths.observe(self._generated_tokens)
            statistics.sequence_s.observe(self._last_s - self._arrived_s)

    def _count(self, delta: Delta) -> None:
        statistics, now_s = self._statistics, time.monotonic()
        if self._last:
            statistics.inter_token_s.observe(now_s - self._last_s)
        else:
            statistics.first_token_s.observe(now_s - self._arrived_s)
            statistics.prompt_tokens += self._prompt_tokens
            statistics.cached_tokens += delta.cached_tokens
        statistics.generated_tokens += len(delta.tokens)
        self._generated_tokens += len(delta.tokens)
        self._last, self._last_s = delta, now_s

    def _hold(self) -> None:
        try:
            self._held.resize(self._unread_bytes)
        except HostMemoryError as error:
            self.overflow = error.with_traceback(None)
        if self._unread_bytes > MAX_UNREAD_BYTES:
            self.overflow = RunCancelledError(
                f"generation was stopped with {len(self._unread)} tokens unread; read them sooner"
            )


def _size_bytes(delta: Delta) -> int:
    """Without a prompt's log probabilities, which come once, however quick the reader is."""
    return _DELTA_BYTES + sum(_LOGPROB_BYTES * (1 + len(each.top)) for each in delta.logprobs)
