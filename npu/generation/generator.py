"""The public way to generate text in process."""

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from queue import Empty, SimpleQueue
from typing import Any, Self

from npu.cgroups import usable_memory_bytes
from npu.compiler.options import CompileOptions
from npu.errors import InputError, check_positive
from npu.forks import fork_safe
from npu.generation.core import MAX_SEQUENCES, GenerationCore, decoder_of
from npu.generation.driver import Driver
from npu.generation.requests import Delta, FinishReason, GenerationRequest, Logprobs, Sampling
from npu.hardware.access.holder import held_clusters
from npu.memory_budget import MemoryBudget
from npu.runtime.device.background import SIGNAL_POLL_S
from npu.runtime.load import loader
from npu.runtime.loading.models import ModelSource, naming, open_model
from npu.runtime.programs.executables import gc_paused
from npu.tokenising.tokeniser import Messages


class TextGenerator:
    """A language model loaded on the card. It is thread-safe, and batches all its open streams.

    Args:
        model: a checkpoint's folder or hf:// address, a .stcm file, or the result of `npu.compile`.
        weights: "int8" or "int4" to quantise them, which is lossy. By default they stay as stored.
        threads: host threads for one step. By default, as many as the process may use.
        cache_tokens: the size of each NPC cluster's KV cache. By default, it follows free memory.
        max_sequences: how many streams are batched on one NPC cluster before the next is used.
    """

    def __init__(
        self,
        model: ModelSource,
        weights: str | None = None,
        threads: int | None = None,
        *,
        cache_tokens: int | None = None,
        max_sequences: int = MAX_SEQUENCES,
    ) -> None:
        check_positive("max_sequences", max_sequences)
        if cache_tokens is not None:
            check_positive("cache_tokens", cache_tokens)
        load = loader(1, threads, "jit", False)
        with gc_paused():
            self._compiled = open_model(model, CompileOptions(weights=weights))
        self._cache_tokens, self._max_sequences = cache_tokens, max_sequences
        self._lock, self._is_closed = fork_safe(threading.Lock()), False
        with naming(model):
            decoder_of(self._compiled)
            self._model = load(self._compiled)
            try:
                self._driver = self._new_driver()
            except BaseException:
                self._model.close()
                raise

    @property
    def context_length(self) -> int:
        """The most tokens in a prompt and its continuation: the model's, or the KV cache's."""
        return self._driver.core.context_length

    @property
    def has_chat_template(self) -> bool:
        """Whether it takes messages. A base model takes only a plain prompt."""
        return self._driver.core.tokeniser.has_chat_template

    def encode(
        self, prompt: str | Messages, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> tuple[int, ...]:
        """The token ids that `generate` makes of a text or of messages."""
        tokeniser, limit = self._driver.core.tokeniser, self.context_length
        if not isinstance(prompt, str):
            return tokeniser.encode_chat(prompt, limit, chat_template_kwargs=chat_template_kwargs)
        if chat_template_kwargs:
            raise InputError("chat_template_kwargs are for messages, not for a plain prompt")
        return tokeniser.encode(prompt, limit)

    def generate(
        self,
        prompt: str | Messages | Sequence[int],
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> "TextStream":
        """Start to continue a text or token ids, or to answer messages. The result yields text.

        `sampling` may have max_tokens, min_tokens, temperature, top_p, top_k, min_p, seed, stop,
        repetition_penalty, presence_penalty, frequency_penalty, logit_bias, ignore_eos, logprobs
        and prompt_logprobs. One that is left out, or None, has the model's default.
        """
        given = {name: value for name, value in sampling.items() if value is not None}
        if unknown := sampling.keys() - Sampling.__dataclass_fields__.keys():
            raise TypeError(f"generate() got an unexpected keyword argument {min(unknown)!r}")
        if isinstance(given.get("stop"), str):
            given["stop"] = (given["stop"],)
        request = GenerationRequest(self._tokens(prompt, chat_template_kwargs), Sampling(**given))
        with self._lock:
            if self._is_closed:
                raise InputError("the generator is closed")
            if self._driver.is_inherited:
                self._driver = self._new_driver()
            return TextStream(self._driver, request)

    def close(self) -> None:
        """Release the model and its caches, as garbage collection also does. Open streams fail."""
        with self._lock:
            self._is_closed = True
        self._driver.close()
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tokens(self, prompt: Any, template_kwargs: Mapping[str, Any] | None) -> tuple[int, ...]:
        if isinstance(prompt, str):
            return self.encode(prompt, template_kwargs)
        if not isinstance(prompt, bytes | Mapping):
            with suppress(TypeError):
                prompt = list(prompt)
        if isinstance(prompt, list) and all(isinstance(each, Integral) for each in prompt):
            return tuple(map(int, prompt))
        if isinstance(prompt, list) and all(isinstance(each, Mapping) for each in prompt):
            return self.encode(prompt, template_kwargs)
        raise InputError(
            'a prompt is a text, a list of token ids, or a list of messages such as {"role": '
            '"user", "content": "Hello"}; for several prompts, call generate once for each'
        )

    def _new_driver(self) -> Driver:
        usable_bytes = usable_memory_bytes()
        # Weights that are mapped from a file may be larger than the host's memory.
        budget = MemoryBudget(max(usable_bytes - len(self._compiled.weights), usable_bytes // 8))
        core = GenerationCore(
            self._compiled,
            self._model,
            held_clusters(os.environ),
            budget,
            cache_tokens=self._cache_tokens,
            max_sequences=self._max_sequences,
        )
        core.warm()
        return Driver(core)


class TextStream:
    """An iterator of pieces of text, which are generated whether or not it is being read.

    Closing or dropping it stops that. `tokens`, `logprobs`, `prompt_logprobs`, `cached_tokens` and
    `finish_reason` ("stop" or "length") describe what has been read so far.
    """

    def __init__(self, driver: Driver, request: GenerationRequest) -> None:
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self._driver, self._deltas = driver, SimpleQueue[Delta | Exception]()
        sequence = driver.add(request, self._deltas.put)
        self._abandon = weakref.finalize(self, driver.abandon, sequence)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            while self._abandon.alive:
                if text := self._read():
                    return text
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def close(self) -> None:
        """Stop generating, and free its blocks of the KV cache. Any thread may call it."""
        self._abandon()

    def _read(self) -> str:
        try:
            delta = self._deltas.get(timeout=SIGNAL_POLL_S)
        except Empty:
            if self._driver.is_inherited:
                raise InputError("a forked child cannot go on with its parent's stream") from None
            return ""
        if isinstance(delta, Exception):
            raise delta
        self.tokens += delta.tokens
        self.logprobs += delta.logprobs
        self.prompt_logprobs += delta.prompt_logprobs
        self.cached_tokens, self.finish_reason = delta.cached_tokens, delta.finish_reason
        if delta.finish_reason:
            self.close()
        return delta.text
