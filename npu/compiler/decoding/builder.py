"""Builds the parts of a step that all architectures share: its inputs, and paged attention.

A block of the cache is (layers, heads, key or value, BLOCK_TOKENS, head size). So a new token adds
whole rows, and all that one head attends to in a block is contiguous.
"""

import numpy as np

from npu.compiler.decoding import step
from npu.compiler.decoding.step import BLOCK_TOKENS, Decoder
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Gather, Input, Iota, PagedAttention, Scatter
from npu.isa import dims
from npu.isa.dtypes import DType


class StepBuilder:
    """`tokens` and `positions` are INT32 (sequences, tokens). Call `attend` once for each layer."""

    def __init__(self, layers: int, kv_heads: int, head_size: int) -> None:
        b = Builder("step")
        self._layers, self._kv_heads, self._head_size = layers, kv_heads, head_size
        self._block_elements = 2 * layers * kv_heads * head_size * BLOCK_TOKENS
        sequences, tokens, blocks, rows, cache_blocks = map(
            dims.symbol, ("sequences", "tokens", "blocks", "rows", "cache_blocks")
        )
        self._inputs = (
            b.emit(Input(step.TOKENS, DType.INT32, (sequences, tokens))),
            b.emit(Input(step.STARTS, DType.INT32, (sequences,))),
            b.emit(Input(step.BLOCK_TABLE, DType.INT32, (sequences, blocks))),
            b.emit(Input(step.LOGIT_ROWS, DType.INT32, (rows,))),
            b.emit(Input(step.KV_CACHE, DType.FP32, (cache_blocks, self._block_elements))),
        )
        self.tokens, starts, self._table, self._logit_rows, self._cache = self._inputs
        offsets = b.cast(b.emit(Iota(tokens)), DType.INT32)
        self.positions = b.add(b.reshape(starts, (sequences, 1)), offsets)
        self._rows = self._rows_to_write(b)

    def attend(
        self,
        b: Builder,
        layer: int,
        query: Node,
        key: Node,
        value: Node,
        scale: float,
        window: int | None = None,
    ) -> Node:
        """Store the keys and values, and attend causally to each sequence's tokens so far.

        The operands are (sequences, tokens, heads, head size), and the result is as `query`. With
        a `window`, a token sees only that many, itself included.
        """
        (sequences, tokens, heads, size), kv_heads = query.shape, self._kv_heads
        count, blocks = sequences * tokens * kv_heads * 2, self._cache.shape[0]
        parts = [b.reshape(x, (sequences, tokens, kv_heads, 1, size)) for x in (key, value)]
        self._cache = b.emit(
            Scatter(),
            b.reshape(self._cache, (blocks * (self._block_elements // size), size)),
            b.reshape(b.slice(self._rows, 0, layer, 1), (count,)),
            b.reshape(b.concat(parts, 3), (count, size)),
        )
        all_heads = (blocks, self._layers * kv_heads, 2, BLOCK_TOKENS, size)
        own = b.slice(b.reshape(self._cache, all_heads), 1, layer * kv_heads, kv_heads)
        self._cache = b.reshape(self._cache, (blocks, self._block_elements))
        grouped = b.reshape(query, (sequences, tokens, kv_heads, heads // kv_heads, size))
        mixed = b.emit(PagedAttention(scale, window), grouped, own, self._table, self.positions)
        return b.reshape(mixed, query.shape)

    def _rows_to_write(self, b: Builder) -> Node:
        """For each layer, the row of the cache for each new token's key and value of each head."""
        (sequences, tokens), blocks = self.tokens.shape, self._table.shape[1]
        firsts = b.cast(b.mul(b.emit(Iota(sequences)), b.sizes(blocks)), DType.INT32)
        entries = b.add(b.reshape(firsts, (sequences, 1)), b.div(self.positions, BLOCK_TOKENS))
        flat = (
            b.reshape(self._table, (sequences * blocks,)),
            b.reshape(entries, (sequences * tokens,)),
        )
        block = b.reshape(b.emit(Gather(from_end=False), *flat), (sequences, tokens))
        first_rows = b.mul(block, self._block_elements // self._head_size)
        rows = b.add(first_rows, b.apply("rem", self.positions, BLOCK_TOKENS))
        within = np.arange(self._layers * self._kv_heads * 2).reshape(self._layers, 1, -1)
        offsets = b.constant(within * BLOCK_TOKENS, DType.INT32)
        return b.add(b.reshape(rows, (1, sequences * tokens, 1)), offsets)

    def logit_rows(self, b: Builder, hidden: Node) -> Node:
        """(sequences, tokens, width) -> (rows, width): only the tokens that need logits."""
        sequences, tokens, width = hidden.shape
        rows = b.reshape(hidden, (sequences * tokens, width))
        return b.emit(Gather(from_end=False), rows, self._logit_rows)

    def finish(self, logits: Node, context_length: int) -> tuple[Graph, Decoder]:
        graph = Graph(self._inputs, {step.LOGITS: logits, step.KV_CACHE: self._cache})
        return graph, Decoder(
            context_length, dims.evaluate(logits.shape[1], {}), self._block_elements
        )
