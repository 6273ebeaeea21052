"""Turns the deltas of a request's choices into events, or into one body."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from aiohttp import hdrs, web
from msgspec import Raw
from msgspec.json import encode

from npu.generation.requests import Delta, FinishReason, GenerationRequest
from serving.api.converter import INLINE_COPY_BYTES
from serving.api.http.adapter import Json
from serving.api.http.call import HttpCall
from serving.api.http.response import event, respond
from serving.api.openai.options import StreamOptions
from serving.api.text.choices import generate_all
from serving.engines.generation.generator import Generator

# A choice's `logprobs`: lists with an item for each token.
Columns = dict[str, list[Any]]

_INLINE_PROMPT_LOGPROBS = 16
_ENCODING_COPIES = 3  # The choices, the same between brackets, and the body.
_LEAST_LOGPROB = -9999.0  # OpenAI's, as JSON has no infinity.


class Choice(ABC):
    """One sequence, in the form of one kind of completion."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    # What its first chunk has instead of text, if there is such a chunk.
    opening: ClassVar[Json | None] = None

    @abstractmethod
    def read(self, delta: Delta) -> tuple[str, Columns | None]:
        """The text and the logprobs that its next delta adds."""

    @abstractmethod
    def in_chunk(self, text: str) -> Json:
        """The fields that carry a part of its text."""

    @abstractmethod
    def in_whole(self, text: Raw) -> Json:
        """The fields that carry all of its text."""


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


@dataclass
class Completion:
    """There are `n` requests for each prompt, and a choice for each request."""

    call: HttpCall
    model: str
    generator: Generator
    requests: Sequence[GenerationRequest]
    choices: Sequence[Choice]
    n: int

    def __post_init__(self) -> None:
        self._prompt_tokens = sum(len(each.prompt) for each in self.requests[:: self.n])
        self._completion_tokens = self._cached_tokens = 0
        self._unstarted = set(range(len(self.requests)))

    async def answer(self, streaming: StreamOptions | None) -> web.StreamResponse:
        return await (self._stream(streaming) if streaming else self._collect())

    async def _stream(self, options: StreamOptions) -> web.StreamResponse:
        start = encode(self._header(self.choices[0].chunk_object))[:-1]

        def chunk(index: int, fields: Json, logprobs: Columns | None, end: str | None) -> bytes:
            choice = encode({"index": index, **fields, "logprobs": logprobs, "finish_reason": end})
            if not options.include_usage:
                return event(b'%b,"choices":[%b]}' % (start, choice))
            usage = encode(self._usage() if options.continuous_usage_stats else None)
            return event(b'%b,"choices":[%b],"usage":%b}' % (start, choice, usage))

        def events(index: int, delta: Delta, is_first: bool) -> bytes:
            choice = self.choices[index]
            made = chunk(index, choice.opening, None, None) if is_first and choice.opening else b""
            text, logprobs = choice.read(delta)
            if text or delta.logprobs or delta.finish_reason:
                made += chunk(index, choice.in_chunk(text), logprobs, delta.finish_reason)
            return made

        async def send(index: int, delta: Delta) -> None:
            is_first = self._count(index, delta)
            if made := await self.call.convert(_is_long(delta), events, index, delta, is_first):
                await self.call.send(made)

        await generate_all(self.generator, self.requests, send)
        stream = self.call.events
        if options.include_usage:
            stream.ending = event(b'%b,"choices":[],"usage":%b}' % (start, encode(self._usage())))
        stream.ending += event(b"[DONE]")
        return stream

    async def _collect(self) -> web.StreamResponse:
        transcripts, size_bytes = list(map(_Transcript, self.choices)), 0

        async def keep(index: int, delta: Delta) -> None:
            nonlocal size_bytes
            self._count(index, delta)
            added_bytes = await self.call.convert(_is_long(delta), transcripts[index].add, delta)
            self.call.hold_answer(size_bytes := size_bytes + added_bytes)

        def body() -> bytes:
            choices = [{"index": index, **x.fields()} for index, x in enumerate(transcripts)]
            header = self._header(self.choices[0].whole_object)
            return encode({**header, "choices": choices, "usage": self._usage()})

        await generate_all(self.generator, self.requests, keep)
        self.call.hold(_ENCODING_COPIES * size_bytes, what="the answer")
        encoded = await self.call.convert(size_bytes > INLINE_COPY_BYTES, body)
        self.call.hold(len(encoded), what="the answer")
        return respond(self.call, [encoded], {hdrs.CONTENT_TYPE: "application/json"})

    def _count(self, index: int, delta: Delta) -> bool:
        """Returns whether it is the choice's first delta. A prompt counts once, whatever `n` is."""
        self._completion_tokens += len(delta.tokens)
        if is_first := index in self._unstarted:
            self._unstarted.remove(index)
            self._cached_tokens += 0 if index % self.n else delta.cached_tokens
        return is_first

    def _header(self, kind: str) -> Json:
        identity = f"{self.choices[0].id_prefix}-{secrets.token_hex(16)}"
        return {"id": identity, "object": kind, "created": int(time.time()), "model": self.model}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


class _Transcript:
    """A choice so far. It is kept as JSON, which takes a tenth of the memory of objects."""

    def __init__(self, choice: Choice) -> None:
        self._choice, self._text = choice, bytearray()
        self._columns: dict[str, bytearray] = {}
        self._finish_reason: FinishReason | None = None

    def add(self, delta: Delta) -> int:
        """Returns by how many bytes it has grown."""
        text, columns = self._choice.read(delta)
        self._finish_reason = delta.finish_reason
        self._text += (escaped := encode(text)[1:-1])
        added_bytes = len(escaped)
        for name, values in (columns or {}).items():
            items = encode(values)[1:-1] + b"," if values else b""
            self._columns.setdefault(name, bytearray()).extend(items)
            added_bytes += len(items)
        return added_bytes

    def fields(self) -> Json:
        logprobs = {k: Raw(b"[%b]" % bytes(x[:-1])) for k, x in self._columns.items()}
        content = self._choice.in_whole(Raw(b'"%b"' % bytes(self._text)))
        return {**content, "logprobs": logprobs or None, "finish_reason": self._finish_reason}


def _is_long(delta: Delta) -> bool:
    return len(delta.prompt_logprobs) > _INLINE_PROMPT_LOGPROBS
