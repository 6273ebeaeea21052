"""The token batcher's step, and a request inside that engine."""

import asyncio
import time
from collections.abc import Callable, Sequence

import numpy as np

from npu.cancellation import Cancellation
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array
from npu.tasks.text.encoder import Text, TextEncoder
from serving.engines.engine import Step
from serving.engines.failures import ERRORS_OF_INPUTS, with_failover, without_frames
from serving.telemetry.statistics import RunTiming


class TextJob:
    """Use it from one event loop. Once its future is done, nobody waits for it."""

    def __init__(
        self, texts: Sequence[Text], width: int, size_bytes: int, future: "asyncio.Future[Array]"
    ) -> None:
        self.texts, self.size_bytes, self.future = texts, size_bytes, future
        # Taken from the end. In order of length, many texts fall into few groups.
        self.waiting = sorted(range(len(texts)), key=lambda number: len(texts[number].ids))
        self.expiry: asyncio.TimerHandle | None = None
        self.queue_ns = 0
        self._arrived_ns = time.monotonic_ns()
        self._rows, self._missing = np.empty((len(texts), width), np.float32), len(texts)

    @property
    def timing(self) -> RunTiming:
        """From the start of its first step until now."""
        spent_ns = time.monotonic_ns() - self._arrived_ns - self.queue_ns
        return RunTiming(len(self.texts), 0, spent_ns, 0)

    def take(self, now_ns: int) -> int:
        """The number of its next text."""
        if len(self.waiting) == len(self.texts):
            self.queue_ns = now_ns - self._arrived_ns
            self.stop_expiry()
        return self.waiting.pop()

    def stop_expiry(self) -> None:
        if self.expiry:
            self.expiry.cancel()

    def give(self, number: int, row: Array) -> None:
        self._rows[number] = row
        self._missing -= 1
        if not (self._missing or self.future.done()):
            self.future.set_result(self._rows)

    def fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)


class TokenBatch(Step):
    """If it fails on its inputs, or overflows FP16, its texts are run alone: only one suffers."""

    def __init__(
        self,
        texts: Sequence[tuple[TextJob, int]],
        encoder: TextEncoder,
        on_finish: Callable[["TokenBatch"], None],
    ) -> None:
        self.texts = texts  # Each as its request, and its number there.
        self.runs: list[tuple[RunTiming, int]] = []  # Those that succeeded, with their tokens.
        self._encoder, self._on_finish = encoder, on_finish
        self._results: Sequence[Array | Exception] = []
        self._cancellation = Cancellation()

    def stop_if_abandoned(self) -> None:
        if all(job.future.done() for job, _ in self.texts):
            self._cancellation.cancel()

    def run(self, npc_cluster: HeldCluster) -> None:
        with self._cancellation.scope():
            self._results = self._rows([job.texts[n] for job, n in self.texts], npc_cluster)

    def finish(self) -> None:
        self._on_finish(self)
        for (job, number), result in zip(self.texts, self._results, strict=True):
            if isinstance(result, Exception):
                job.fail(result)
            else:
                job.give(number, result)

    def _rows(self, texts: Sequence[Text], leased: HeldCluster) -> Sequence[Array | Exception]:
        encoder, is_alone, started_ns = self._encoder, len(texts) == 1, time.monotonic_ns()
        try:
            rows = with_failover(
                encoder.model, leased, lambda x: encoder.encode(texts, x, is_alone)
            )
        except Exception as error:  # Every caller must get a result, whatever went wrong.
            if is_alone or not isinstance(error, ERRORS_OF_INPUTS):
                return [without_frames(error)] * len(texts)
        else:
            timing = RunTiming(len(texts), 0, time.monotonic_ns() - started_ns, 0)
            self.runs.append((timing, sum(len(text.ids) for text in texts)))
            return rows
        return [self._rows([text], leased)[0] for text in texts]
