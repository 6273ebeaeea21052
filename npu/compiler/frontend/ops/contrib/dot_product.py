"""Scaled dot-product attention, in the form that lowering fuses into one kernel.

Queries, keys and values are (batch, heads, sequence, head size). Masks are additive, and broadcast
to (batch, heads, queries, keys).
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from npu.compiler.frontend.common.algebra import contract
from npu.compiler.frontend.context import Context
from npu.compiler.frontend.ops.contrib.operands import number, shaped
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType

# Finite, so that a row with no visible key has no NaNs.
_LOWEST = float(np.finfo(np.float32).min)


class Attended(NamedTuple):
    output: Node  # (batch, queries, heads * head size)
    logits: Node  # Both are (batch, heads, queries, keys).
    weights: Node


def split_heads(b: Context, x: Node, name: str, heads: int, size: Dim | None = None) -> Node:
    """(batch, sequence, heads * size) -> (batch, heads, sequence, size)"""
    x = shaped(b, x, name, None, None, None if size is None else heads * size)
    batch, length, hidden = x.shape
    if dims.differ(hidden // heads * heads, hidden) or hidden == 0:
        raise ValueError(f"its {name} of {hidden} columns does not divide into {heads} heads")
    return b.move_axis(b.reshape(x, (batch, length, heads, hidden // heads)), 2, 1)


def join_heads(b: Context, x: Node) -> Node:
    """(batch, heads..., sequence, size) -> (batch, sequence, heads * size)"""
    x = b.move_axis(x, -2, 1)
    return b.reshape(x, (*x.shape[:2], dims.product(x.shape[2:])))


def additive_mask(
    b: Context, is_visible: Node, hidden: float = _LOWEST, visible: Node | float = 0
) -> Node:
    return b.apply("select", is_visible, visible, b.constant(hidden, DType.FP32))


def attend(
    b: Context,
    query: Node,
    key: Node,
    value: Node,
    masks: Sequence[Node],
    softcap: float = 0,
    sink: Node | None = None,
) -> Attended:
    """Reads the attribute `scale`. A `sink` is one more logit of each row, which has no value.

    Query heads that share a head of keys become more rows of its GEMM, so no key is copied.
    """
    batch, heads, queries, size = query.shape
    _, key_heads, keys, _ = key.shape
    key = shaped(b, key, "key", batch, None, None, size)
    value = shaped(b, value, "value", batch, key_heads, keys, None)
    groups = (heads,) if heads == key_heads else (key_heads, heads // key_heads)

    def grouped(x: Node) -> Node:
        x = b.with_rank(x, 4)
        by_head = (1,) * len(groups) if x.shape[1] == 1 else groups
        return b.reshape(x, (x.shape[0], *by_head, *x.shape[2:]))

    scale = number(b, "scale", 0.0) or b.div(1, b.apply("sqrt", b.cast(b.sizes(size), DType.FP32)))
    logits = b.mul(contract(b, grouped(query), b.move_axis(key, 3, 2), 2), scale)
    if softcap > 0:
        logits = b.mul(b.apply("tanh", b.div(logits, softcap)), softcap)
    logits = reduce(b.add, map(grouped, masks), logits)
    weights = _with_sink(b, logits, grouped(sink)) if sink else b.call("Softmax", logits)
    output = join_heads(b, contract(b, weights, value, 2))
    return Attended(
        output, *(b.reshape(x, (batch, heads, queries, keys)) for x in (logits, weights))
    )


def _with_sink(b: Context, logits: Node, sink: Node) -> Node:
    row = [logits.rank - 1]
    peak = b.apply("max", b.reduce("max", logits, row), sink)
    powers, sunk = (b.apply("exp", b.sub(each, peak)) for each in (logits, sink))
    return b.div(powers, b.add(b.reduce("add", powers, row), sunk))
