"""`/v1/chat/completions`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from aiohttp import web
from msgspec import Meta, Raw

from npu.generation.requests import Delta, GenerationRequest, Sampling
from npu.tokenising.tokeniser import Tokeniser
from serving.api.converter import steps
from serving.api.http.adapter import Json
from serving.api.http.call import HttpCall
from serving.api.openai.answer import Choice, Columns, Completion, finite
from serving.api.openai.options import Options, TopCount, read_body
from serving.api.text.fields import Fields, invalid, missing, read_fields, unsupported
from serving.api.text.prompts import generator_of, naming_fields, tokenising
from serving.models.served import ServedModel


class _Part(Fields):
    type: Literal["text"]
    text: str


class _Message(Fields):
    """Clients send back the assistant's message as they got it, with all its empty fields."""

    neutral: ClassVar[Mapping[str, Sequence[object]]] = {
        "annotations": [[]],
        "reasoning_content": [""],
        "refusal": [""],
        "tool_calls": [[]],
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None


class _Request(Options, kw_only=True):
    neutral: ClassVar[Mapping[str, Sequence[object]]] = {
        **Options.neutral,
        "add_special_tokens": [False],
        "continue_final_message": [False],
        "echo": [False],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "modalities": [["text"]],
        "parallel_tool_calls": [True, False],
        "prompt_cache_options": [{}, {"mode": "implicit"}],
        "prompt_cache_retention": ["in_memory"],
        "service_tier": ["auto", "default"],
        "store": [False],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
        "verbosity": ["medium"],
    }

    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] | None = None

    def sampling(self) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", 'it needs "logprobs": true')
        if len(limits := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise invalid("max_tokens", "it differs from max_completion_tokens; send only one")
        logprobs = self.top_logprobs if self.logprobs else None
        return replace(super().sampling(), max_tokens=next(iter(limits), None), logprobs=logprobs)


async def chat(model: ServedModel, call: HttpCall) -> web.StreamResponse:
    generator = generator_of(model)
    request = await read_body(call, _Request)
    streaming, sampling = request.streaming(), request.sampling()
    limit = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"

    def read() -> tuple[int, ...]:
        messages = [_message(x, f"messages[{n}].") for n, x in steps(enumerate(request.messages))]
        with naming_fields("messages", limit):
            tokens = generator.tokeniser.encode_chat(
                messages,
                generator.context_length,
                add_generation_prompt=request.add_generation_prompt,
                chat_template_kwargs=request.chat_template_kwargs,
            )
            generator.check(GenerationRequest(tokens, sampling))
        return tokens

    requests = request.requests(call, [await tokenising(generator, read)], sampling)
    choices = [_Choice(generator.tokeniser, request.logprobs)] * request.n
    completion = Completion(call, model.name, generator, requests, choices, request.n)
    return await completion.answer(streaming)


def _message(given: Json, path: str) -> Json:
    """As chat templates expect it: they know no developer, and no content but a string."""
    if given.get("role") in ("tool", "function"):
        raise unsupported(f"{path}role", "there is no tool calling")
    message = read_fields(_Message, given, path)
    if (content := message.content) is None and message.role != "assistant":
        raise missing(f"{path}content")
    if isinstance(content, list):
        content = "\n".join(_text(x, f"{path}content[{n}].") for n, x in steps(enumerate(content)))
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content or "", "name": message.name}


def _text(part: Json, path: str) -> str:
    if part.get("type") not in ("text", None):
        raise unsupported(f"{path}type", 'the model reads only parts of the type "text"')
    return read_fields(_Part, part, path).text


class _Choice(Choice):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    opening: ClassVar[Json] = {"delta": {"role": "assistant", "content": ""}}

    def __init__(self, tokeniser: Tokeniser, logprobs: bool) -> None:
        self._tokeniser, self._has_logprobs = tokeniser, logprobs

    def read(self, delta: Delta) -> tuple[str, Columns | None]:
        if not self._has_logprobs:
            return delta.text, None
        content = [
            {**self._entry(token, logprob), "top_logprobs": [self._entry(*each) for each in top]}
            for token, logprob, top in delta.logprobs
        ]
        return delta.text, {"content": content}

    def in_chunk(self, text: str) -> Json:
        return {"delta": {"content": text}}

    def in_whole(self, text: Raw) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._tokeniser.token_bytes(token)
        return {
            "token": data.decode(errors="replace"),
            "logprob": finite(logprob),
            "bytes": [*data],
        }
