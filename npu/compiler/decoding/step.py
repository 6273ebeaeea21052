"""The inputs and outputs of a decoder's step. Every sequence in a step adds as many tokens.

    tokens       INT32 [sequences, tokens]
    starts       INT32 [sequences]           how many tokens of each are in the cache already
    block_table  INT32 [sequences, blocks]   the blocks of each, padded with any valid block
    logit_rows   INT32 [rows]                the tokens that need logits, counted row by row
    kv_cache     FP32  [cache_blocks, block elements]

    logits       FP32  [rows, vocabulary]
    kv_cache                                 the input, updated

The step writes the new tokens' keys and values into the cache in place. Nothing past a token's own
position affects its logits, so a block need not be cleared between sequences.
"""

from dataclasses import dataclass

from npu.isa.instructions import BLOCK_TOKENS as BLOCK_TOKENS

TOKENS, STARTS, BLOCK_TABLE, LOGIT_ROWS = "tokens", "starts", "block_table", "logit_rows"
KV_CACHE, LOGITS = "kv_cache", "logits"


@dataclass(frozen=True)
class Decoder:
    """What a caller must know of a step. `context_length` is the most tokens in a sequence."""

    context_length: int
    vocabulary: int
    block_elements: int

    @property
    def block_bytes(self) -> int:
        return 4 * self.block_elements
