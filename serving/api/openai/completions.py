"""`/v1/completions`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar, NamedTuple, cast

from aiohttp import web
from msgspec import Raw

from npu.generation.requests import Delta, GenerationRequest, Logprobs
from npu.tokenising.tokeniser import Tokeniser
from serving.api.converter import steps
from serving.api.http.adapter import Json
from serving.api.http.call import HttpCall
from serving.api.openai.answer import Choice, Columns, Completion, finite
from serving.api.openai.options import MAX_CHOICES, Options, TopCount, read_body
from serving.api.text.fields import invalid
from serving.api.text.prompts import generator_of, naming_fields, tokenising
from serving.models.served import ServedModel


class _Request(Options, kw_only=True):
    neutral: ClassVar[Mapping[str, Sequence[object]]] = {
        **Options.neutral,
        "add_special_tokens": [True],
        "suffix": [""],
    }

    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: TopCount | None = None

    def prompts(self) -> Sequence[str | list[int]]:
        if isinstance(given := self.prompt, str):
            return [given]
        if (kinds := set(map(type, given))) <= {int}:
            return [cast(list[int], given)]
        if len(kinds) > 1:
            raise invalid("prompt", "expected strings, token ids or lists of ids, got a mixture")
        if len(given) * self.n > MAX_CHOICES:
            problem = f"expected at most {MAX_CHOICES} choices, got {len(given)} prompts times n"
            raise invalid("prompt", problem)
        return cast(list[str | list[int]], given)


class _Prompt(NamedTuple):
    text: str
    tokens: tuple[int, ...]


async def complete(model: ServedModel, call: HttpCall) -> web.StreamResponse:
    generator = generator_of(model)
    request = await read_body(call, _Request)
    streaming, given, tokeniser = request.streaming(), request.prompts(), generator.tokeniser
    of_prompt = request.logprobs if request.echo else None
    sampling = replace(request.sampling(), logprobs=request.logprobs, prompt_logprobs=of_prompt)

    def read(prompt: str | list[int]) -> _Prompt:
        if isinstance(prompt, str):
            tokens = tokeniser.encode(prompt, generator.context_length)
            generator.check(GenerationRequest(tokens, sampling))
            return _Prompt(prompt, tokens)
        generator.check(GenerationRequest(tokens := tuple(prompt), sampling))
        needs_text = request.echo or request.logprobs is not None
        text = tokeniser.decode(tokens, skip_special_tokens=False) if needs_text else ""
        return _Prompt(text, tokens)

    with naming_fields("prompt"):
        prompts = [await tokenising(generator, partial(read, each)) for each in given]
    requests = request.requests(call, [each.tokens for each in prompts], sampling)
    choices = [
        _Choice(tokeniser, each, request.echo, request.logprobs is not None)
        for each in prompts
        for _ in range(request.n)
    ]
    completion = Completion(call, model.name, generator, requests, choices, request.n)
    return await completion.answer(streaming)


class _Choice(Choice):
    """As OpenAI's, a token's offset counts the prompt's characters, whether or not it is echoed."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, tokeniser: Tokeniser, prompt: _Prompt, echo: bool, logprobs: bool) -> None:
        self._tokeniser, self._prompt = tokeniser, prompt
        self._must_echo, self._has_logprobs = echo, logprobs
        self._offset, self._characters = len(prompt.text), tokeniser.detokeniser(prompt.tokens)

    def read(self, delta: Delta) -> tuple[str, Columns | None]:
        echoes, self._must_echo = self._must_echo, False
        text = self._prompt.text + delta.text if echoes else delta.text
        if not self._has_logprobs:
            return text, None
        columns: Columns = {
            "tokens": [],
            "token_logprobs": [],
            "top_logprobs": [],
            "text_offset": [],
        }
        if echoes:
            self._add_prompt(columns, delta.prompt_logprobs)
        for each in delta.logprobs:
            self._add(columns, each.token, each, self._offset)
            self._offset += len(self._characters.add(self._tokeniser.text_bytes(each.token)))
        return text, columns

    def in_chunk(self, text: str) -> Json:
        return {"text": text}

    def in_whole(self, text: Raw) -> Json:
        return {"text": text}

    def _add_prompt(self, columns: Columns, logprobs: Sequence[Logprobs]) -> None:
        tokeniser, (text, tokens) = self._tokeniser, self._prompt
        offset, characters = 0, tokeniser.detokeniser()
        for token, each in steps(zip(tokens, (None, *logprobs), strict=True)):
            self._add(columns, token, each, offset)
            # A special token is in the text unless the tokeniser has added it.
            if tokeniser.text_bytes(token) or text.startswith(self._name(token), offset):
                offset += len(characters.add(tokeniser.token_bytes(token)))

    def _add(self, columns: Columns, token: int, logprobs: Logprobs | None, offset: int) -> None:
        top = logprobs and (*logprobs.top, (token, logprobs.logprob))
        columns["tokens"].append(self._name(token))
        columns["token_logprobs"].append(logprobs and finite(logprobs.logprob))
        columns["top_logprobs"].append(top and {self._name(k): finite(x) for k, x in top})
        columns["text_offset"].append(offset)

    def _name(self, token: int) -> str:
        """Part of a character is spelled as OpenAI does, so that two such tokens differ as keys."""
        data = self._tokeniser.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
