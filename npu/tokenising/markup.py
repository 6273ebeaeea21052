"""Keeps a message that spells a special token, such as `</s>`, from becoming that token.

A chat template gives one text, in which its own markup and the messages look alike. So such a
spelling is broken up by a mark before the template sees it. Afterwards the special tokens that are
still whole are the template's. They get aliases, and the library reads all the others as text.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tokenizers import AddedToken, Tokenizer

from npu.tokenising.checks import unicode_problem


class Markup:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        longest_first = sorted(added, key=lambda each: -len(each.content))
        self._special = {each.content: each for each in longest_first if each.special}
        self._in_json = {token: _as_json(token)[1:-1] for token in self._special}
        # Digits come through a template's filters unchanged, and no caller can guess these.
        self._mark, self._alias = (str(2**64 + secrets.randbits(64)) for _ in range(2))

    def quoted(self, value: Any) -> Any:
        """A JSON value, with a mark inside each special token that its strings spell."""
        written = _as_json(value)
        spelt = [token for token, text in self._in_json.items() if text in written]
        return self._marked(value, spelt) if spelt else value

    @contextmanager
    def reading(self, rendered: str) -> Iterator[tuple[str, dict[int, int]]]:
        """The text to tokenise meanwhile, and the special token that each alias's id stands for."""
        if self._mark not in rendered and not self._normalises_to_special(rendered):
            yield rendered, {}
            return
        aliases = {token: self._add_alias(token) for token in self._special if token in rendered}
        if aliases:
            # A token of one character is still whole, with the mark after it.
            whole = (f"{re.escape(x[0])}(?!{self._mark}){re.escape(x[1:])}" for x in aliases)
            rendered = re.sub("|".join(whole), lambda x: aliases[x[0]], rendered)
        id_of: Callable[[str], Any] = self._tokenizer.token_to_id
        originals = {id_of(alias): id_of(token) for token, alias in aliases.items()}
        self._tokenizer.encode_special_tokens = True
        try:
            yield rendered.replace(self._mark, ""), originals
        finally:
            self._tokenizer.encode_special_tokens = False

    def _normalises_to_special(self, text: str) -> bool:
        """The library finds some tokens after its normaliser, which may make `</s>` of `</S>`."""
        tokens = [token for token, each in self._special.items() if each.normalized]
        if not tokens or self._tokenizer.normalizer is None or unicode_problem(text):
            return False
        normalised = self._tokenizer.normalizer.normalize_str
        found = normalised(text)
        return any(found.count(normalised(token)) > text.count(token) for token in tokens)

    def _marked(self, value: Any, tokens: list[str]) -> Any:
        if isinstance(value, dict):
            return {self._marked(k, tokens): self._marked(x, tokens) for k, x in value.items()}
        if isinstance(value, list):
            return [self._marked(each, tokens) for each in value]
        if isinstance(value, str):
            for token in tokens:  # Spellings may overlap, as the two of `###` in `####` do.
                start = f"{re.escape(token[0])}(?={re.escape(token[1:])})"
                value = re.sub(start, lambda x: x[0] + self._mark, value)
        return value

    def _add_alias(self, token: str) -> str:
        alias, like = f"\0{self._alias}{token}", self._special[token]
        if self._tokenizer.token_to_id(alias) is None:
            added = AddedToken(alias, lstrip=like.lstrip, rstrip=like.rstrip, normalized=False)
            self._tokenizer.add_tokens([added])
        return alias


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
