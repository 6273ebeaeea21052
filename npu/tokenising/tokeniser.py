"""A model's tokeniser and chat template, from its own files."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from npu.errors import InputError
from npu.memory_budget import MemoryBudget
from npu.tokenising.checks import check_characters
from npu.tokenising.detokeniser import Detokeniser
from npu.tokenising.model_files import Files
from npu.tokenising.sandbox import Sandbox

Messages = Sequence[Mapping[str, Any]]


class Tokeniser:
    """Thread-safe. Encoding waits for another process, so keep it off an event loop."""

    def __init__(self, files: Files, budget: MemoryBudget | None = None) -> None:
        self._sandbox = Sandbox(files, budget)
        found = self._sandbox.call("describe", is_loading=True)
        self._bytes: dict[int, str] = dict(zip(found["ids"], found["bytes"], strict=True))
        self._special = frozenset(found["special_ids"])
        self._special_by_name = {self.token_bytes(each): each for each in self._special}
        self._strips_first_space: bool = found["strips_first_space"]
        self.eos_ids = frozenset[int](found["eos_ids"])
        self.has_chat_template: bool = found["has_chat_template"]

    def encode(self, text: str, context_length: int | None = None) -> tuple[int, ...]:
        """A plain prompt, with a BOS token if the tokeniser adds one.

        A text that is plainly longer than `context_length` is refused before it is all tokenised.
        """
        check_characters(len(text), context_length)
        return tuple(self._sandbox.call("encode", str.__str__(text), context_length))

    def encode_chat(
        self,
        messages: Messages,
        context_length: int | None = None,
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> tuple[int, ...]:
        """As `encode`, for the text that the model's chat template makes of the messages.

        A special token that a message spells stays text.
        """
        if not messages or not all(isinstance(x, Mapping) and "role" in x for x in messages):
            raise InputError('messages must be a list such as [{"role": "user", "content": "Hi"}]')
        if not all(isinstance(each.get("content"), str | None) for each in messages):
            # Templates pass over other content, or write it as Python does.
            raise InputError("the content of a message must be a string")
        if "messages" in (own := chat_template_kwargs or {}):
            raise InputError('chat_template_kwargs cannot set "messages"')
        texts = (x for each in messages for x in each.values() if isinstance(x, str))
        check_characters(sum(map(len, texts)), context_length)
        # Templates expect a missing key where OpenAI's clients send null.
        given = [{key: x for key, x in each.items() if x is not None} for each in messages]
        variables = {"add_generation_prompt": add_generation_prompt, **own, "messages": given}
        try:
            data = json.dumps(variables, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"a chat template takes only what JSON can hold: {error}") from None
        return tuple(self._sandbox.call("encode_chat", data, context_length))

    def special_ids_of(self, texts: Iterable[str]) -> set[int]:
        """The special tokens that any of these is the name of."""
        names = self._special_by_name.keys() & map(str.encode, texts)
        return {self._special_by_name[each] for each in names}

    def token_bytes(self, token: int) -> bytes:
        """Part of a text, or a special token's name. Empty if the id only pads the vocabulary."""
        return self._bytes.get(token, "").encode("latin-1")

    def text_bytes(self, token: int) -> bytes:
        """What a token adds to a text: nothing, if it is special."""
        return b"" if token in self._special else self.token_bytes(token)

    def decode(self, tokens: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        data = b"".join(map(self.text_bytes if skip_special_tokens else self.token_bytes, tokens))
        return self.detokeniser().add(data, is_last=True)

    def detokeniser(self, prompt: Iterable[int] = (), stop: Sequence[str] = ()) -> Detokeniser:
        """For the `text_bytes` of the tokens that follow this prompt."""
        strips_space = self._strips_first_space and not any(map(self.text_bytes, prompt))
        return Detokeniser(stop, strips_space)

    def close(self) -> None:
        """End its process, as garbage collection also does. Encoding would start another."""
        self._sandbox.close()
