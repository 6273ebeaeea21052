"""Builds the parts of a step that all architectures share: its inputs, and paged attention.

A block of the cache is (layers, heads, key or value, BLOCK_TOKENS, head size). So a new token adds
whole rows, and all that one head attends to in a block is contiguous.
"""

from collections.abc import Iterable

import numpy as np

from npu.compiler.decoding import step
from npu.compiler.decoding.step import BLOCK_TOKENS, Decoder
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Gather, Input, Iota, PagedAttention, Scatter
from npu.isa import dims
from npu.isa.dtypes import DType


class StepBuilder:
    """`tokens` and `positions` are INT32 (sequences, tokens). Call `attend` once for each layer.

    A graph with attention of its own calls `store` and `read` instead. `capacity` is how many
    tokens a row of the block table has room for.
    """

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
        self.tokens, self.starts, self._table, self._logit_rows, self._cache = self._inputs
        offsets = b.cast(b.emit(Iota(tokens)), DType.INT32)
        self.positions = b.add(b.reshape(self.starts, (sequences, 1)), offsets)
        self.capacity = blocks * BLOCK_TOKENS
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
        self.store(b, layer, key, value)
        all_heads = (self._cache.shape[0], self._layers * kv_heads, 2, BLOCK_TOKENS, size)
        own = b.slice(b.reshape(self._cache, all_heads), 1, layer * kv_heads, kv_heads)
        grouped = b.reshape(query, (sequences, tokens, kv_heads, heads // kv_heads, size))
        mixed = b.emit(PagedAttention(scale, window), grouped, own, self._table, self.positions)
        return b.reshape(mixed, query.shape)

    def store(self, b: Builder, layer: int, key: Node, value: Node) -> None:
        """Write the new tokens' keys and values, each (sequences, tokens, heads, head size)."""
        sequences, tokens, heads, size = key.shape
        parts = [b.reshape(x, (sequences, tokens, heads, 1, size)) for x in (key, value)]
        rows = b.reshape(b.slice(self._rows, 0, layer, 1), (sequences * tokens * heads * 2,))
        new = b.reshape(b.concat(parts, 3), (*rows.shape, size))
        updated = b.emit(Scatter(), self._cache_rows(b), rows, new)
        self._cache = b.reshape(updated, self._cache.shape)

    def read(self, b: Builder, layers: Iterable[int], positions: Node) -> list[list[Node]]:
        """Copy out each layer's keys and values at `positions`, which is (sequences, length).

        They are (sequences, heads, length, head size). A negative position gives zeros: a slot
        that its sequence has not written holds another's data, which may be NaN.
        """
        (sequences, length), heads = positions.shape, self._kv_heads
        firsts = self._first_rows(b, b.apply("max", positions, 0))
        firsts = b.reshape(firsts, (sequences, 1, length))
        is_written = b.reshape(b.apply("le", 0, positions), (sequences, 1, length, 1))

        def copied(layer: int, part: int) -> Node:
            within = (layer * heads + np.arange(heads).reshape(heads, 1)) * 2 + part
            rows = b.add(firsts, b.constant(within * BLOCK_TOKENS, DType.INT32))
            flat = b.reshape(rows, (sequences * heads * length,))
            found = b.emit(Gather(from_end=False), self._cache_rows(b), flat)
            found = b.reshape(found, (*rows.shape, self._head_size))
            return b.apply("select", is_written, found, 0)

        return [[copied(layer, part) for part in range(2)] for layer in layers]

    def _cache_rows(self, b: Builder) -> Node:
        count = self._cache.shape[0] * (self._block_elements // self._head_size)
        return b.reshape(self._cache, (count, self._head_size))

    def _first_rows(self, b: Builder, positions: Node) -> Node:
        """The row of the cache that has each position's key, for the first head of all."""
        (sequences, tokens), blocks = positions.shape, self._table.shape[1]
        firsts = b.cast(b.mul(b.emit(Iota(sequences)), b.sizes(blocks)), DType.INT32)
        entries = b.add(b.reshape(firsts, (sequences, 1)), b.div(positions, BLOCK_TOKENS))
        flat = (
            b.reshape(self._table, (sequences * blocks,)),
            b.reshape(entries, (sequences * tokens,)),
        )
        block = b.reshape(b.emit(Gather(from_end=False), *flat), (sequences, tokens))
        first_rows = b.mul(block, self._block_elements // self._head_size)
        return b.add(first_rows, b.apply("rem", positions, BLOCK_TOKENS))

    def _rows_to_write(self, b: Builder) -> Node:
        """For each layer, the row of the cache for each new token's key and value of each head."""
        (sequences, tokens), rows = self.tokens.shape, self._first_rows(b, self.positions)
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
