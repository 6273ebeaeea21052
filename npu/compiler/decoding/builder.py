"""Builds the parts of a step that all architectures share: its inputs, and paged attention."""

import math

from npu.compiler.decoding import step
from npu.compiler.decoding.step import BLOCK_TOKENS, Decoder
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Contract, Gather, Input, Iota, Scatter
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
        blocks, cache_blocks = self._table.shape[1], self._cache.shape[0]
        per_block, keys = 2 * self._layers * BLOCK_TOKENS, blocks * BLOCK_TOKENS
        cache = b.reshape(self._cache, (cache_blocks * per_block, kv_heads * size))

        def iota(length: dims.Dim) -> Node:
            return b.cast(b.emit(Iota(length)), DType.INT32)

        firsts = b.reshape(b.mul(self._table, per_block), (sequences, blocks, 1))
        slots = b.reshape(b.add(firsts, iota(BLOCK_TOKENS)), (sequences * keys,))
        length = b.cast(b.sizes(keys), DType.INT32)
        rows = b.add(b.reshape(b.mul(iota(sequences), length), (sequences, 1)), self.positions)
        new_slots = b.emit(Gather(), slots, b.reshape(rows, (sequences * tokens,)))
        last = b.reshape(b.reduce("max", self.positions, [1]), (sequences, 1, 1, 1))
        is_written = b.apply("le", b.reshape(iota(keys), (keys, 1, 1)), last)
        stored = []
        for part, new in enumerate((key, value)):
            offset = (2 * layer + part) * BLOCK_TOKENS
            new = b.reshape(new, (sequences * tokens, kv_heads * size))
            cache = b.emit(Scatter(), cache, b.add(new_slots, offset), new)
            whole = b.emit(Gather(), cache, b.add(slots, offset))
            whole = b.reshape(whole, (sequences, keys, kv_heads, size))
            stored.append(b.apply("select", is_written, whole, 0))
        self._cache = b.reshape(cache, self._cache.shape)
        grouped = b.reshape(query, (sequences, tokens, kv_heads, heads // kv_heads, size))
        scores = b.emit(
            Contract(2), b.move_axis(grouped, 2, 1), b.transpose(stored[0], (0, 2, 3, 1))
        )
        back = b.sub(b.reshape(self.positions, (sequences, 1, tokens, 1, 1)), iota(keys))
        is_visible = b.apply("le", 0, back)
        if window:
            is_visible = b.apply("and", is_visible, b.apply("lt", back, window))
        scores = b.apply("select", is_visible, b.mul(scores, scale), -math.inf)
        powers = b.apply("exp", b.sub(scores, b.reduce("max", scores, [4])))
        weights = b.div(powers, b.reduce("add", powers, [4]))
        mixed = b.emit(Contract(2), weights, b.move_axis(stored[1], 2, 1))
        return b.reshape(b.move_axis(mixed, 1, 2), query.shape)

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
