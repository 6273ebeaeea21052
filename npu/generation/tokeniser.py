"""A model's tokeniser and chat template, from its own files."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from npu.errors import InputError, ModelError, plain
from npu.generation.text.chat_template import ChatTemplate, Messages
from npu.generation.text.detokeniser import Detokeniser
from npu.generation.text.model_files import Files, configured_eos_ids, file_text, special_tokens
from npu.generation.text.token_bytes import TokenBytes

# A text with more characters than this for each token of the context is refused unread.
MAX_CHARACTERS_PER_TOKEN = 64
# A longer text is first counted in slices of this length. A cut adds a few tokens at most.
_SLICE_CHARACTERS, _TOKENS_PER_CUT = 32_768, 64
# Up to this length, tokenising takes about a millisecond.
_SHORT_CHARACTERS = 4096


class PromptTooLongError(InputError):
    """The prompt, with the tokens that are asked for, does not fit the context."""


class Tokeniser:
    """Thread-safe. Encoding may block for a while, but leaves the GIL to other threads."""

    def __init__(self, files: Files) -> None:
        if "tokenizer.json" not in files:
            raise ModelError("the model has no tokenizer.json; save its tokeniser beside it")
        source = file_text(files, "tokenizer.json")
        try:
            self._tokenizer = Tokenizer.from_str(source)
        except BaseException as error:
            raise _library_error("is not valid", error) from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._bytes, self._template = TokenBytes(self._tokenizer), ChatTemplate(files)
        self.has_chat_template = self._template.exists
        added = self._tokenizer.get_added_tokens_decoder()
        named = {x: self._tokenizer.token_to_id(text) for x, text in special_tokens(files).items()}
        ids = {name: token for name, token in named.items() if token is not None}
        self._special = {token for token, each in added.items() if each.special} | {*ids.values()}
        own_eos = {ids["eos_token"]} if "eos_token" in ids else set()
        self.eos_ids = frozenset(configured_eos_ids(files) | own_eos)

    def encode(self, text: str, context_length: int | None = None) -> tuple[int, ...]:
        """A plain prompt, with a BOS token if the tokeniser adds one.

        A text that is plainly longer than `context_length` is refused before it is all tokenised.
        """
        return self._encode(text, context_length, add_special_tokens=True)

    def encode_chat(
        self,
        messages: Messages,
        context_length: int | None = None,
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> tuple[int, ...]:
        """The template writes every special token itself, so none is added."""
        text = self._template.render(
            messages,
            add_generation_prompt,
            chat_template_kwargs or {},
            _max_characters(context_length),
        )
        return self._encode(text, context_length, add_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, which may be part of a character, or a special token's name."""
        return self._bytes.of(token)

    def text_bytes(self, token: int) -> bytes:
        """What a token adds to a text: nothing, if it is special."""
        return b"" if token in self._special else self._bytes.of(token)

    def decode(self, tokens: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        data = b"".join(map(self.text_bytes if skip_special_tokens else self.token_bytes, tokens))
        return self.detokeniser().add(data, is_last=True)

    def detokeniser(self, prompt: Iterable[int] = (), stop: Sequence[str] = ()) -> Detokeniser:
        """For the `text_bytes` of the tokens that follow this prompt."""
        strips_space = self._bytes.strips_first_space and not any(map(self.text_bytes, prompt))
        return Detokeniser(stop, strips_space)

    def _encode(
        self, text: str, context_length: int | None, add_special_tokens: bool
    ) -> tuple[int, ...]:
        if context_length is not None and self._is_plainly_longer(text, context_length):
            raise PromptTooLongError(
                f"the prompt is longer than the context of {context_length} tokens; shorten it"
            )
        return tuple(self._ids(text, add_special_tokens))

    def _is_plainly_longer(self, text: str, limit: int) -> bool:
        if len(text) > _max_characters(limit):
            return True
        count = 0
        for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            count += len(self._ids(text[end - _SLICE_CHARACTERS : end], False)) - _TOKENS_PER_CUT
            if count > limit:
                return True
        return False

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        if reason := unicode_problem(text):
            raise InputError(f"the prompt {reason}")
        try:
            if len(text) <= _SHORT_CHARACTERS:
                found = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
            else:  # Only the call for a batch releases the GIL.
                (found,) = self._tokenizer.encode_batch_fast(
                    [text], add_special_tokens=add_special_tokens
                )
        except BaseException as error:
            raise _library_error("fails on this text", error) from None
        return list(found.ids)


def unicode_problem(text: str) -> str | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return f"is not valid Unicode: it has the lone surrogate U+{ord(text[error.start]):X}"
    return None


def _max_characters(context_length: int | None) -> int:
    return sys.maxsize if context_length is None else context_length * MAX_CHARACTERS_PER_TOKEN


def _library_error(what: str, error: BaseException) -> BaseException:
    """The library raises plain Exceptions, and its panics are not even those."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return error
    return ModelError(f"the model's tokenizer.json {what}: {plain(str(error)[:200])}")
