"""The generation engine, with no threads or transport of its own."""

import itertools
import time
from bisect import insort
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from npu.compiler.compiled import CompiledModel
from npu.compiler.decoding.chunks import blocks_for
from npu.compiler.decoding.step import BLOCK_TOKENS, Decoder
from npu.errors import (
    CardFaultError,
    DeviceError,
    HostMemoryFullError,
    InputError,
    ModelError,
    PromptTooLongError,
    check_positive,
)
from npu.generation.requests import Delta, GenerationRequest
from npu.generation.scheduling.batch import Batch, by_arrival
from npu.generation.scheduling.caches import HostShare, KvCache, default_blocks
from npu.generation.scheduling.sequence import Emit, TokenSequence
from npu.generation.scheduling.step import Step
from npu.generation.settings import check_sampling, model_defaults, with_defaults
from npu.hardware.access.holder import HeldCluster
from npu.memory_budget import MemoryBudget
from npu.runtime.decoding import Chunk, run_step
from npu.runtime.device.clusters import first_working, leases
from npu.runtime.device.watchdog import fault_error
from npu.runtime.load import RunnableModel
from npu.tokenising.tokeniser import Tokeniser

MAX_SEQUENCES = 32
# A sequence fails after this many faults in a row for each NPC cluster, with no token between.
_FAULTS_PER_CLUSTER = 2


class Statistics(NamedTuple):
    """The last three are totals. `moved` counts the sequences that a fault has displaced."""

    waiting: int
    running: int
    used_blocks: int
    cached_tokens: int
    preemptions: int
    moved: int


def decoder_of(compiled: CompiledModel) -> Decoder:
    if compiled.decoder is None:
        raise ModelError(
            "this is not a language model, so it cannot generate text; give the folder or "
            "repository of one, with its config.json and tokenizer.json"
        )
    return compiled.decoder


class GenerationCore:
    """Use it from one thread at a time, like this. Only `Step.run` is slow, and may overlap.

        sequence = core.add(request, emit)
        while npc_clusters := core.due():
            if step := core.plan(npc_clusters[0]):
                step.run()
                core.commit(step)

    Call `due` again after each `add`, `cancel` and `commit`. Both `due` and `commit` may call
    `emit`, which must be quick and must not call the core.

    Args:
        model: `compiled`, loaded on `npc_clusters`. Its owner closes it.
        cache_tokens: the size of each NPC cluster's KV cache. By default, it follows free memory.
        max_sequences: how many are batched on one NPC cluster before the next is used.
    """

    def __init__(
        self,
        compiled: CompiledModel,
        model: RunnableModel,
        npc_clusters: Sequence[HeldCluster],
        budget: MemoryBudget | None = None,
        *,
        cache_tokens: int | None = None,
        max_sequences: int = MAX_SEQUENCES,
    ) -> None:
        check_positive("max_sequences", max_sequences)
        self.decoder = decoder = decoder_of(compiled)
        self.tokeniser = Tokeniser(compiled.files, budget)
        self.defaults = model_defaults(compiled.files)
        self._model, self._npc_clusters, self._max_sequences = model, npc_clusters, max_sequences
        budget = budget or MemoryBudget()
        if cache_tokens is None:
            assured = blocks_for(decoder.context_length)
            self.cache_blocks = default_blocks(decoder, npc_clusters, budget, max_sequences)
        else:
            check_positive("cache_tokens", cache_tokens)
            assured = self.cache_blocks = blocks_for(cache_tokens)
        self.context_length = min(decoder.context_length, self.cache_blocks * BLOCK_TOKENS)
        host = HostShare(budget, decoder.block_bytes, min(assured, self.cache_blocks))
        self._batches: dict[HeldCluster, Batch] = {}
        self._waiting: list[TokenSequence] = []
        self._numbers = itertools.count()
        self._cached_tokens = self._preemptions = self._moved = 0
        try:
            for each in npc_clusters:
                cache = KvCache(each, decoder, self.cache_blocks, host)
                self._batches[each] = Batch(cache, decoder.vocabulary)
        except BaseException:
            self.close()
            raise

    def warm(self) -> None:
        """Compile all that steps need, by running one of each kind. Call it before any `add`."""
        self._model.warm()
        healthy = [x for x in self._batches.values() if not x.npc_cluster.health().problem]
        for batch in {x.npc_cluster.spec: x for x in reversed(healthy)}.values():
            with suppress(CardFaultError):
                for length, logit_count in ((1, 1), (2, 0)):
                    chunk = Chunk([0] * min(length, self.context_length), 0, [0], logit_count)
                    run_step(self._model, batch.cache.tensor, [chunk])
            batch.cache.tensor.clear()

    @property
    def has_work(self) -> bool:
        return bool(self._waiting) or any(each.sequences for each in self._batches.values())

    def statistics(self) -> Statistics:
        batches = self._batches.values()
        return Statistics(
            len(self._waiting),
            sum(len(each.sequences) for each in batches),
            sum(each.cache.pool.used for each in batches),
            self._cached_tokens,
            self._preemptions,
            self._moved,
        )

    def check(self, request: GenerationRequest) -> None:
        """Raise InputError if `add` would. Any thread may call it."""
        prompt, sampling, vocabulary = request.prompt, request.sampling, self.decoder.vocabulary
        check_sampling(sampling, vocabulary)
        if not prompt:
            raise InputError("the prompt is empty; give at least one token")
        asked = max(sampling.min_tokens, 1) if sampling.max_tokens is None else sampling.max_tokens
        if len(prompt) + asked > self.context_length:
            raise PromptTooLongError(
                f"the prompt has {len(prompt)} tokens and {asked} more must fit after it, but the "
                f"maximum context length is {self.context_length} tokens{self._why_shorter()}; "
                "shorten the prompt or lower max_tokens"
            )
        if outside := [each for each in (min(prompt), max(prompt)) if not 0 <= each < vocabulary]:
            raise InputError(
                f"the prompt has the token id {outside[0]}, but the model's are 0 to "
                f"{vocabulary - 1}; use the model's own tokeniser"
            )

    def add(self, request: GenerationRequest, emit: Emit) -> TokenSequence:
        """Queue a request, or raise its refusal. Requests are admitted in this order."""
        self.check(request)
        if not self._batches:
            raise DeviceError("the model has been unloaded")
        if error := self._all_dead():
            raise error
        sampling = with_defaults(request.sampling, self.defaults)
        room = self.context_length - len(request.prompt)
        sequence = TokenSequence(
            next(self._numbers),
            replace(request, sampling=sampling),
            room if sampling.max_tokens is None else min(sampling.max_tokens, room),
            self.tokeniser,
            self.decoder.vocabulary,
            emit,
        )
        self._waiting.append(sequence)
        return sequence

    def cancel(self, sequence: TokenSequence) -> None:
        """Free its blocks now, and stop a step that nobody else needs. Nothing more is emitted."""
        if sequence.is_finished:
            return
        sequence.is_finished = True
        if not sequence.blocks:
            self._waiting.remove(sequence)
            return
        batch = next(each for each in self._batches.values() if sequence in each.sequences)
        batch.remove(sequence)
        if batch.step and all(each.is_finished for each in batch.step.sequences):
            batch.step.cancellation.cancel()

    def abort(self, error: Exception) -> None:
        """Fail every sequence."""
        running = [sequence for each in self._batches.values() for sequence in each.sequences]
        for sequence in (*running, *self._waiting):
            self._end(sequence, error)

    def close(self) -> None:
        """Fail every sequence, and release the caches. A step that is running may still end."""
        self.abort(DeviceError("the model has been unloaded"))
        batches, self._batches = self._batches, {}
        for each in batches.values():
            each.cache.close()
        self.tokeniser.close()

    def due(self) -> list[HeldCluster]:
        """Admit what fits, and give the NPC clusters that have sequences and no step under way."""
        for batch in self._batches.values():
            if batch.cache.pool.touched and not batch.step:
                if batch.npc_cluster.health().problem:
                    self._evacuate(batch)
                self._extend(batch)
        while self._waiting and self._place(self._waiting[0]):
            pass
        return [x.npc_cluster for x in self._batches.values() if x.sequences and not x.step]

    def plan(self, npc_cluster: HeldCluster) -> Step | None:
        """The next step there, if it is due. It must be run and committed before another."""
        batch = self._batches.get(npc_cluster)
        if batch is None or batch.step:
            return None
        self._extend(batch)
        if batch.sequences:
            batch.step = Step(self._model, batch.cache, *batch.choose())
        return batch.step

    def commit(self, step: Step) -> None:
        if (batch := self._batches.get(step.npc_cluster)) is None:
            return
        batch.step, fault = None, None
        for sequence, outcome in zip(step.sequences, step.outcomes, strict=True):
            if isinstance(outcome, CardFaultError):
                fault = outcome
                sequence.faults += 1
                if sequence.faults <= _FAULTS_PER_CLUSTER * len(self._batches):
                    continue
            if sequence.is_finished:
                continue
            if isinstance(outcome, Exception):
                self._end(sequence, outcome)
            elif delta := batch.advance(sequence, step.length, outcome):
                self._cached_tokens += delta.cached_tokens * (sequence.generated <= 1)
                if delta.finish_reason:
                    self._end(sequence, delta)
                else:
                    sequence.emit(delta)
        if fault:
            self._evacuate(batch)

    def _end(self, sequence: TokenSequence, last: Delta | Exception) -> None:
        self.cancel(sequence)
        sequence.emit(last)

    def _extend(self, batch: Batch) -> None:
        """When blocks run out, the newest sequence is preempted."""
        while not batch.extend():
            if not self._clear_idle_caches(batch):
                self._preemptions += 1
                self._requeue(batch, batch.sequences[-1])

    def _requeue(self, batch: Batch, sequence: TokenSequence) -> None:
        """It keeps its tokens, its sampler and its place in the order, and is prefilled again."""
        batch.remove(sequence)
        insort(self._waiting, sequence, key=by_arrival)

    def _evacuate(self, batch: Batch) -> None:
        for sequence in tuple(batch.sequences):
            self._moved += 1
            self._requeue(batch, sequence)
        batch.cache.clear()

    def _place(self, sequence: TokenSequence) -> bool:
        """Admit the first in the queue, or fail it if waiting cannot help. False if it must wait.

        NPC clusters share the host's cores, so one large batch is faster than several small ones.
        """

        def preference(batch: Batch) -> tuple[int, int, bool]:
            cached = len(batch.cached_blocks(sequence))
            return -len(batch.sequences), -cached, not leases.is_free(batch.npc_cluster)

        batches = self._batches.values()
        for batch in sorted(batches, key=preference):
            if len(batch.sequences) >= self._max_sequences or batch.npc_cluster.health().problem:
                continue
            if batch.admit(sequence) or (self._clear_idle_caches(batch) and batch.admit(sequence)):
                del self._waiting[0]
                sequence.admitted_ns = sequence.admitted_ns or time.monotonic_ns()
                return True
        if not all(each.is_idle for each in batches):
            return False
        short = "too little host memory is free for this request's KV cache; try again later"
        self._end(sequence, self._all_dead() or HostMemoryFullError(short))
        return True

    def _clear_idle_caches(self, needy: Batch) -> bool:
        """If `needy` lacks host memory and not DDR, take it from the prefixes cached elsewhere."""
        if not needy.cache.pool.lacks_host_memory:
            return False
        others = (x for x in self._batches.values() if x is not needy and x.is_idle)
        idle = [each.cache for each in others if each.cache.pool.touched]
        for cache in idle:
            cache.clear()
        return bool(idle)

    def _all_dead(self) -> CardFaultError | None:
        if first_working(self._npc_clusters):
            return None
        return fault_error(self._npc_clusters[0], self._npc_clusters[0].health().problem)

    def _why_shorter(self) -> str:
        if self.context_length == self.decoder.context_length:
            return ""
        return f" (the KV cache holds no more, though the model's is {self.decoder.context_length})"
