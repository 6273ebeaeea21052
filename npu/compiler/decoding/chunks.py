"""How a prompt is cut into the chunks of its prefill steps, and the sizes of such steps."""

from collections.abc import Iterator
from typing import NamedTuple

from npu.compiler.decoding.step import BLOCK_TOKENS

PREFILL_TOKENS = 256


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def chunk_length(pending: int) -> int:
    """A short remainder joins the last chunk, since each step reads all the weights."""
    return pending if pending <= PREFILL_TOKENS + BLOCK_TOKENS else PREFILL_TOKENS


class UniformStep(NamedTuple):
    """Each of `sequences` adds `tokens` to its `start`, and may need the last one's logits."""

    sequences: int
    tokens: int
    start: int
    has_logits: bool = True

    @property
    def blocks(self) -> int:
        return blocks_for(self.start + self.tokens)

    @property
    def sizes(self) -> dict[str, int]:
        """Of the step's symbols, with a cache that holds just these sequences."""
        return {
            "sequences": self.sequences,
            "tokens": self.tokens,
            "blocks": self.blocks,
            "rows": self.sequences * self.has_logits,
            "cache_blocks": self.sequences * self.blocks,
        }


def prefill_steps(prompt_tokens: int, sequences: int = 1) -> Iterator[UniformStep]:
    start = 0
    while start < prompt_tokens:
        length = chunk_length(prompt_tokens - start)
        yield UniformStep(sequences, length, start, start + length == prompt_tokens)
        start += length
