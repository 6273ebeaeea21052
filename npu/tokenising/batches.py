"""Tokenises many texts, or pairs of texts, for an encoder."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import msgspec

from npu.memory_budget import MemoryBudget
from npu.tokenising.model_files import Files, parsed
from npu.tokenising.sandbox import Sandbox

Text = str | tuple[str, str]
Side = Literal["left", "right"]

# Megabytes of spaces have few tokens, but would hold up other callers for a second.
MAX_READ_CHARACTERS_PER_TOKEN = 256


class Tokens(NamedTuple):
    ids: list[int]
    type_ids: list[int]


class _Model(msgspec.Struct):
    pad_token_id: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | None = None


class _Settings(msgspec.Struct):
    truncation_side: Side | None = None


class BatchTokeniser:
    """Thread-safe. Encoding waits for another process, so keep it off an event loop."""

    def __init__(self, files: Files, lower_case: bool, budget: MemoryBudget | None = None) -> None:
        side = parsed(files, "tokenizer_config.json", _Settings).truncation_side
        padding_id = max(parsed(files, "config.json", _Model).pad_token_id or 0, 0)
        self._sandbox, self._lower_case = Sandbox(files, budget), lower_case
        found = self._sandbox.call("describe_batches", lower_case, is_loading=True)
        self.vocabulary: int = found["vocabulary"]
        self.special_ids = frozenset[int](found["special_ids"])
        self.padding_id: int = padding_id if found["padding_id"] is None else found["padding_id"]
        self.truncation_side: Side = side or found["truncation_side"]
        # The special tokens that it adds to a text, and how many it adds.
        self.around_text: list[int] = found["around_text"]
        self.added_to_text = len(self.around_text)
        self.added_to_pair: int = found["added_to_pair"]

    def encode(
        self, texts: Sequence[Text], max_tokens: int, cut: Side | None = None
    ) -> list[Tokens | None]:
        """With special tokens. One that is too long loses its `cut` side, or else gives None.

        Of a pair, the longer text is cut first.
        """
        most = max_tokens * MAX_READ_CHARACTERS_PER_TOKEN
        given = [[each] if isinstance(each, str) else each for each in texts]
        read = [[x[-most:] if cut == "left" else x[:most] for x in each] for each in given]
        found = self._sandbox.call("encode_batch", read, max_tokens, cut, self._lower_case)
        return [
            Tokens(*tokens) if tokens and (cut or max(map(len, parts)) <= most) else None
            for tokens, parts in zip(found, given, strict=True)
        ]

    def close(self) -> None:
        self._sandbox.close()
