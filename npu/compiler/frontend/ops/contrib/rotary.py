"""Rotary position embeddings (RoPE)."""

from typing import NamedTuple

import numpy as np

from npu.compiler.frontend.common.indices import counting, rows_at
from npu.compiler.frontend.context import Context
from npu.compiler.frontend.ops.contrib.dot_product import join_heads, split_heads
from npu.compiler.frontend.ops.contrib.operands import (
    as_indices,
    broadcasting,
    contrib,
    number,
    shaped,
)
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType

# Of the frequencies, for an operator that has no tables of them.
_BASE = 10000.0


class Rotation(NamedTuple):
    """Each is (batch or 1, sequence, pairs). A head's first `2 * pairs` elements are rotated."""

    cos: Node
    sin: Node
    is_interleaved: bool = False

    @classmethod
    def looked_up(
        cls, b: Context, positions: Node, cos_cache: Node, sin_cache: Node, is_interleaved: bool
    ) -> "Rotation":
        cos_cache = shaped(b, cos_cache, "cos_cache", None, None)
        sin_cache = shaped(b, sin_cache, "sin_cache", *cos_cache.shape)
        cos, sin = (rows_at(b, x, positions, from_end=False) for x in (cos_cache, sin_cache))
        return cls(cos, sin, is_interleaved)

    @classmethod
    def computed(cls, b: Context, positions: Node, pairs: Dim) -> "Rotation":
        exponents = b.div(counting(b, pairs, DType.FP32), b.cast(b.sizes(pairs), DType.FP32))
        steps = b.reshape(b.cast(positions, DType.FP32), (*positions.shape, 1))
        angles = b.div(steps, b.apply("pow", _BASE, exponents))
        return cls(b.apply("cos", angles), b.apply("sin", angles))

    def of(self, b: Context, x: Node) -> Node:
        """`x` is (batch, heads, sequence, size). A pair (u, v) becomes (uc - vs, vc + us).

        Reversing a pair's axis is only a view, so this is one elementwise kernel.
        """
        *outer, size = x.shape
        batch, length, pairs = self.cos.shape
        if dims.less(size, 2 * pairs) == 1:
            raise ValueError(f"it cannot rotate {2 * pairs} elements in heads of {size}")
        axis, inner = (4, (pairs, 1)) if self.is_interleaved else (3, (1, pairs))
        cos, sin = (b.reshape(each, (batch, 1, length, *inner)) for each in (self.cos, self.sin))
        signs = b.constant(np.reshape([-1, 1], (2,) + (1,) * (4 - axis)), x.dtype)
        parts = (pairs, 2) if self.is_interleaved else (2, pairs)
        paired = b.reshape(b.slice(x, 3, 0, 2 * pairs), (*outer, *parts))
        y = b.add(b.mul(paired, cos), b.mul(b.reverse(paired, axis), b.mul(sin, signs)))
        rest = b.slice(x, 3, 2 * pairs, size - 2 * pairs)
        return b.concat([b.reshape(y, (*outer, 2 * pairs)), rest], 3)


def positions_from(b: Context, first: Node, count: Dim) -> Node:
    """A row of `count` consecutive positions for each element of `first`."""
    return b.add(b.reshape(first, (dims.product(first.shape), 1)), counting(b, count, DType.INT64))


@contrib("RotaryEmbedding")
def rotary_embedding(
    b: Context, x: Node, position_ids: Node, cos_cache: Node, sin_cache: Node
) -> Node:
    b.ignore("is_packed_batching")  # It only lifts ONNX Runtime's limit on the sequence's length.
    if number(b, "scale", 1.0) != 1:
        raise ValueError("a scale other than 1 is not supported")
    heads, rotated = number(b, "num_heads", 0), number(b, "rotary_embedding_dim", 0)
    if min(heads, rotated) < 0 or rotated % 2 or (rotated and not heads and x.rank == 3):
        raise ValueError("rotary_embedding_dim must be even, and needs num_heads")
    pairs = rotated // 2 or shaped(b, cos_cache, "cos_cache", None, None).shape[1]
    by_head = x
    if x.rank != 4:
        count = heads or x.shape[-1] // (2 * pairs)
        if not isinstance(count, int):
            raise ValueError("it needs num_heads, since its hidden size is not fixed")
        by_head = split_heads(b, x, "input", count)
    batch, _, length, size = by_head.shape
    if not rotated:
        by_head = shaped(b, by_head, "input", None, None, None, 2 * pairs)
    elif cos_cache.shape[1:] == (size // 2,):  # The tables may be as wide as for a whole head.
        cos_cache, sin_cache = (b.slice(each, 1, 0, pairs) for each in (cos_cache, sin_cache))
    cos_cache = shaped(b, cos_cache, "cos_cache", None, pairs)
    positions = as_indices(b, position_ids, "position_ids")
    if positions.rank < 2:
        positions = positions_from(
            b, shaped(b, b.with_rank(positions, 1), "position_ids", 1), length
        )
    positions = shaped(b, positions, "position_ids", None, length)
    positions = broadcasting(b, positions, "position_ids", batch, length)
    is_interleaved = bool(number(b, "interleaved", 0))
    y = Rotation.looked_up(b, positions, cos_cache, sin_cache, is_interleaved).of(b, by_head)
    return y if x.rank == 4 else join_heads(b, y)
