"""One launch of the decoder on one NPC cluster, and the sampling that follows it."""

from collections.abc import Sequence

from npu.cancellation import Cancellation
from npu.errors import CardFaultError, NpuError, RunCancelledError
from npu.generation.scheduling.caches import KvCache
from npu.generation.scheduling.sequence import Reading, TokenSequence
from npu.runtime.decoding import run_step
from npu.runtime.load import RunnableModel


class Step:
    """Each of its `sequences` adds `length` tokens. `run` keeps an outcome for each."""

    def __init__(
        self, model: RunnableModel, cache: KvCache, sequences: Sequence[TokenSequence], length: int
    ) -> None:
        self.npc_cluster, self.sequences, self.length = cache.npc_cluster, sequences, length
        self.chunks = [each.chunk(length) for each in sequences]
        self.outcomes: list[Reading | Exception] = []
        self.cancellation = Cancellation()
        self._model, self._cache = model, cache.tensor

    def run(self) -> None:
        """On any thread, while the core goes on being used. It raises nothing."""
        with self.cancellation.scope():
            self.outcomes = self._run(range(len(self.chunks)))

    def _run(self, members: range) -> list[Reading | Exception]:
        try:
            logits = run_step(self._model, self._cache, [self.chunks[n] for n in members])
        except Exception as error:
            is_shared = isinstance(error, CardFaultError | RunCancelledError)
            if is_shared or len(members) == 1 or not isinstance(error, NpuError):
                return [error] * len(members)
            # One sequence may be to blame, or the batch may need too much memory.
            half = len(members) // 2
            return self._run(members[:half]) + self._run(members[half:])
        outcomes: list[Reading | Exception] = []
        row = 0
        for n in members:
            own = logits[row : (row := row + self.chunks[n].logit_count)]
            try:
                outcomes.append(self.sequences[n].read(self.chunks[n], own))
            except Exception as error:
                outcomes.append(error)
        return outcomes
