"""The sequences that have blocks on one NPC cluster, and which of them its next step takes."""

from bisect import insort
from operator import attrgetter

from npu.compiler.decoding.chunks import PREFILL_TOKENS, blocks_for, chunk_length
from npu.compiler.decoding.step import BLOCK_TOKENS
from npu.generation.requests import Delta
from npu.generation.scheduling.caches import KvCache
from npu.generation.scheduling.sequence import Reading, TokenSequence
from npu.generation.scheduling.step import Step

# Of the logits that one prefill step returns, when a prompt's log probabilities are asked for.
MAX_LOGIT_BYTES = 16 << 20

by_arrival = attrgetter("number")


class Batch:
    """`sequences` are in order of arrival. `step` is the one that is planned and not committed."""

    def __init__(self, cache: KvCache, vocabulary: int) -> None:
        self.cache, self.npc_cluster = cache, cache.npc_cluster
        self.sequences: list[TokenSequence] = []
        self.step: Step | None = None
        self._max_logit_rows = max(MAX_LOGIT_BYTES // (4 * vocabulary), 1)
        self._was_prefill = self._was_oldest = False

    @property
    def is_idle(self) -> bool:
        return not self.sequences and not self.step

    def cached_blocks(self, sequence: TokenSequence) -> list[int]:
        return self.cache.pool.cached(sequence.reusable_keys())

    def admit(self, sequence: TokenSequence) -> bool:
        """Give it blocks for the tokens that it has, if that leaves one for each other sequence."""
        pool, cached = self.cache.pool, self.cached_blocks(sequence)
        count = blocks_for(len(sequence.tokens)) - len(cached)
        if not pool.make_room(count + len(self.sequences), cached):
            return False
        pool.share(cached)
        sequence.blocks = cached + [pool.take() for _ in range(count)]
        sequence.skip_to(len(cached) * BLOCK_TOKENS)
        insort(self.sequences, sequence, key=by_arrival)
        return True

    def remove(self, sequence: TokenSequence) -> None:
        """Its blocks are free at once: no other step runs here before the current one ends."""
        self.sequences.remove(sequence)
        self.cache.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    def extend(self) -> bool:
        """Give a block to each sequence whose new token needs one, the oldest first."""
        for sequence in self.sequences:
            if len(sequence.tokens) > len(sequence.blocks) * BLOCK_TOKENS:
                if not self.cache.pool.make_room(1):
                    return False
                sequence.blocks.append(self.cache.pool.take())
        return True

    def choose(self) -> tuple[list[TokenSequence], int]:
        """The next step's sequences, and their chunks' length. Prefill and decode take turns."""
        for sequence in self.sequences:
            if sequence.pending > 1:
                self._reuse_prefix(sequence)
        decoding = [each for each in self.sequences if each.pending == 1]
        prefilling = [each for each in self.sequences if each.pending > 1]
        self._was_prefill = bool(prefilling) and not (decoding and self._was_prefill)
        return self._prefill(prefilling) if self._was_prefill else (decoding, 1)

    def advance(self, sequence: TokenSequence, length: int, reading: Reading) -> Delta | None:
        first = sequence.computed // BLOCK_TOKENS
        delta = sequence.advance(length, reading)
        for filled in range(first, sequence.computed // BLOCK_TOKENS):
            self.cache.pool.publish(sequence.blocks[filled], sequence.key(filled))
        return delta

    def _prefill(self, prefilling: list[TokenSequence]) -> tuple[list[TokenSequence], int]:
        """The oldest and the shortest take turns, so a long prompt neither starves nor stalls."""
        self._was_oldest = not self._was_oldest
        first = prefilling[0] if self._was_oldest else min(prefilling, key=attrgetter("pending"))
        length = self._chunk_length(first)
        chosen, rows = [first], first.chunk(length).logit_count
        for each in prefilling:
            if (len(chosen) + 1) * length > PREFILL_TOKENS:
                break
            if each is not first and self._chunk_length(each) == length:
                rows += each.chunk(length).logit_count
                if rows <= self._max_logit_rows:
                    chosen.append(each)
        return chosen, length

    def _chunk_length(self, sequence: TokenSequence) -> int:
        without_logits = sequence.first_with_logits - sequence.computed
        return min(chunk_length(sequence.pending), without_logits + self._max_logit_rows)

    def _reuse_prefix(self, sequence: TokenSequence) -> None:
        """Since its admission, a batch-mate may have computed the blocks that it needs next."""
        if cached := self.cached_blocks(sequence):
            first = sequence.computed // BLOCK_TOKENS
            replaced = slice(first, first + len(cached))
            self.cache.pool.share(cached)
            self.cache.pool.release(sequence.blocks[replaced])
            sequence.blocks[replaced] = cached
            sequence.skip_to(replaced.stop * BLOCK_TOKENS)
