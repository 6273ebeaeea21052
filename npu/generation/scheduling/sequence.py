"""One request, from its prompt to its last token."""

import hashlib
import time
from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

from npu.compiler.decoding.step import BLOCK_TOKENS
from npu.generation.requests import Delta, FinishReason, GenerationRequest, Logprobs
from npu.generation.sampler import Sampler, logprobs_of
from npu.isa.dtypes import Array
from npu.runtime.decoding import Chunk
from npu.tokenising.tokeniser import Tokeniser

# Called with each Delta, or at last with the error that ended the sequence.
Emit = Callable[[Delta | Exception], object]


class Reading(NamedTuple):
    """What a chunk's logits gave. `token` is None while some of the prompt is left."""

    prompt_logprobs: list[Logprobs]
    token: int | None = None
    logprobs: tuple[Logprobs, ...] = ()


class TokenSequence:
    """The first `computed` of its `tokens` are in its `blocks`. It can start again from none.

    `arrived_ns` and `admitted_ns`, which is None until it first has blocks, are monotonic times.
    """

    def __init__(
        self,
        number: int,
        request: GenerationRequest,
        max_tokens: int,
        tokeniser: Tokeniser,
        vocabulary: int,
        emit: Emit,
    ) -> None:
        self.number, self.emit, self._tokeniser = number, emit, tokeniser
        self.tokens, self.prompt_length = list(request.prompt), len(request.prompt)
        self.blocks: list[int] = []
        self.computed = self.cached_tokens = self.faults = 0
        self.is_finished = False
        self.arrived_ns = time.monotonic_ns()
        self.admitted_ns: int | None = None
        self._sampling = sampling = request.sampling
        self._max_tokens, self._has_run = max_tokens, False
        eos_ids = () if sampling.ignore_eos else tokeniser.eos_ids
        self._eos_ids = {each for each in eos_ids if 0 <= each < vocabulary}
        # These add no text, in which a stop string could be found.
        self._stop_ids = tokeniser.special_ids_of(sampling.stop)
        self._sampler = Sampler(sampling, request.prompt, self._eos_ids)
        self._detokeniser = tokeniser.detokeniser(request.prompt, sampling.stop)
        self._prompt_logprobs: list[Logprobs] = []
        self._keys = [hashlib.sha256(request.cache_scope).digest()]

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        """How many tokens steps must take before the next one can be chosen."""
        return len(self.tokens) - self.computed

    @property
    def first_with_logits(self) -> int:
        """The position from which every token needs logits, and so cannot come from the cache."""
        if self._sampling.prompt_logprobs is None or self.generated:
            return len(self.tokens) - 1
        return len(self._prompt_logprobs)

    def key(self, block: int) -> bytes:
        """Of a full block: a hash of the scope, and of every token up to the block's end."""
        while (done := len(self._keys) - 1) <= block:
            tokens = array("i", self.tokens[done * BLOCK_TOKENS : (done + 1) * BLOCK_TOKENS])
            self._keys.append(hashlib.sha256(self._keys[-1] + tokens.tobytes()).digest())
        return self._keys[block + 1]

    def reusable_keys(self) -> Iterator[bytes]:
        """Those of the blocks that it has yet to fill and could take from the cache."""
        first, end = self.computed // BLOCK_TOKENS, self.first_with_logits // BLOCK_TOKENS
        return map(self.key, range(first, end))

    def skip_to(self, computed: int) -> None:
        """The cache has supplied the tokens up to there. Only its first supply is reported."""
        self.computed = computed
        if not self._has_run:
            self.cached_tokens = computed

    def chunk(self, length: int) -> Chunk:
        start, end = self.computed, self.computed + length
        logit_count = max(end - max(self.first_with_logits, start), 0)
        return Chunk(self.tokens[start:end], start, self.blocks, logit_count)

    def read(self, chunk: Chunk, logits: Array) -> Reading:
        """The heavy part of taking a chunk's logits, for the step's thread. `advance` follows."""
        sampling, end = self._sampling, chunk.start + len(chunk.tokens)
        following = self.tokens[end - chunk.logit_count + 1 : end + 1]
        count = sampling.prompt_logprobs or 0
        of_prompt = [logprobs_of(logits[n], token, count) for n, token in enumerate(following)]
        if end < len(self.tokens) or not self._max_tokens:
            return Reading(of_prompt)
        token = self._sampler.choose(logits[-1])
        if sampling.logprobs is None:
            return Reading(of_prompt, token)
        return Reading(of_prompt, token, (logprobs_of(logits[-1], token, sampling.logprobs),))

    def advance(self, length: int, reading: Reading) -> Delta | None:
        self.computed += length
        self._has_run = True
        self._prompt_logprobs += reading.prompt_logprobs
        if self.pending:
            return None
        of_prompt, self._prompt_logprobs = tuple(self._prompt_logprobs), []
        if reading.token is None:
            return Delta("", (), (), of_prompt, "length", self.cached_tokens)
        self.tokens.append(reading.token)
        self.faults = 0
        text, reason = self._text_of(reading.token)
        tokens = (reading.token,)
        return Delta(text, tokens, reading.logprobs, of_prompt, reason, self.cached_tokens)

    def _text_of(self, token: int) -> tuple[str, FinishReason | None]:
        may_stop = self.generated > self._sampling.min_tokens
        is_end = token in self._eos_ids or (may_stop and token in self._stop_ids)
        is_full = self.generated == self._max_tokens
        data = b"" if is_end else self._tokeniser.text_bytes(token)
        text = self._detokeniser.add(data, may_stop=may_stop, is_last=is_end or is_full)
        if is_end or self._detokeniser.has_stopped:
            return text, "stop"
        return text, "length" if is_full else None
