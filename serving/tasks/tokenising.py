"""Tokenises the texts of a model's requests, in turns, within its limits."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from npu.errors import InputError, PromptTooLongError
from npu.tokenising.batches import BatchTokeniser, Side, Text, Tokens

MAX_TEXTS = 2048
MAX_REQUEST_TOKENS = 300_000
# A request gives way to the others after each turn of about this much work.
_TURN_CHARACTERS, _CHARACTERS_PER_TEXT = 32_768, 128


class LengthLimit(NamedTuple):
    """A text with more tokens loses its `cut` side. With none, it is refused with `advice`."""

    tokens: int
    cut: Side | None = None
    advice: str = "shorten it"

    def check_room(self, special_tokens: int, texts: int = 1) -> None:
        if self.tokens < special_tokens + texts:
            raise InputError(
                f"a limit of {self.tokens} tokens leaves no room for text beside the model's "
                f"{special_tokens} special tokens"
            )

    def refusal(self, number: int) -> PromptTooLongError:
        return PromptTooLongError(
            f"input {number} is longer than the limit of {self.tokens} tokens; {self.advice}"
        )


class Tokenising:
    """Use it from one event loop. Its thread waits for the tokeniser's process."""

    def __init__(self, tokeniser: BatchTokeniser) -> None:
        self.tokeniser = tokeniser
        self._thread = ThreadPoolExecutor(1, "tokeniser")

    async def tokenise(
        self, texts: Sequence[Text], limit: LengthLimit, prompt: str = ""
    ) -> list[Tokens]:
        """The prompt goes before each text, or before the first of each pair."""
        check_count(len(texts))
        loop, encode = asyncio.get_running_loop(), self.tokeniser.encode
        tokens: list[Tokens] = []
        total = 0
        for turn in _turns(texts, prompt):
            self._check_room(turn, limit)
            for each in await loop.run_in_executor(self._thread, encode, turn, *limit[:2]):
                if each is None:
                    raise limit.refusal(len(tokens))
                tokens.append(each)
                check_total(total := total + len(each.ids))
        return tokens

    def _check_room(self, texts: Sequence[Text], limit: LengthLimit) -> None:
        has_pair = any(not isinstance(each, str) for each in texts)
        added = self.tokeniser.added_to_pair if has_pair else self.tokeniser.added_to_text
        limit.check_room(added, 1 + has_pair)

    def close(self) -> None:
        self._thread.shutdown(wait=False)
        self.tokeniser.close()


def check_count(count: int) -> None:
    if not 1 <= count <= MAX_TEXTS:
        raise InputError(f"expected 1 to {MAX_TEXTS} inputs, got {count}")


def check_total(tokens: int) -> None:
    if tokens > MAX_REQUEST_TOKENS:
        raise InputError(
            f"expected at most {MAX_REQUEST_TOKENS} tokens in all, got more; send fewer inputs"
        )


def _turns(texts: Sequence[Text], prompt: str) -> Iterator[list[Text]]:
    turn: list[Text] = []
    size = 0
    for each in texts:
        text = prompt + each if isinstance(each, str) else (prompt + each[0], each[1])
        turn.append(text)
        size += _CHARACTERS_PER_TEXT + (len(text) if isinstance(text, str) else sum(map(len, text)))
        if size >= _TURN_CHARACTERS:
            yield turn
            turn, size = [], 0
    if turn:
        yield turn
