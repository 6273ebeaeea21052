"""Attention, QAttention and MultiHeadAttention, which the optimiser makes of a transformer."""

from collections.abc import Sequence
from typing import NamedTuple

from npu.compiler.frontend.common.indices import counting
from npu.compiler.frontend.context import Context
from npu.compiler.frontend.ops.contrib.dot_product import additive_mask, attend, split_heads
from npu.compiler.frontend.ops.contrib.operands import (
    as_indices,
    biased,
    broadcasting,
    contrib,
    number,
    positive,
    reject,
    shaped,
)
from npu.compiler.frontend.ops.contrib.rotary import Rotation, positions_from
from npu.compiler.frontend.ops.quantisation import dequantised, per_axis
from npu.compiler.frontend.ops.slicing import parts_of
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType


class _Cache(NamedTuple):
    """Keys or values, after a step's own are appended. `present` has any unused room too."""

    used: Node
    present: Node


@contrib("Attention")
def attention(
    b: Context,
    x: Node,
    weights: Node,
    bias: Node | None,
    mask_index: Node | None,
    past: Node | None,
    attention_bias: Node | None,
    past_sequence_length: Node | None,
) -> list[Node]:
    heads = positive(b, "num_heads")
    query, key, value = _projections(b, x, weights, bias, heads)
    if not number(b, "past_present_share_buffer", 0):
        past_sequence_length = None
    elif not (past and past_sequence_length):
        raise ValueError("past_present_share_buffer needs the inputs past and past_sequence_length")
    pasts: Sequence[Node | None] = None, None
    if past:
        past = shaped(b, past, "past", 2, None, None, None, None)
        pasts = [b.squeeze(each, [0]) for each in parts_of(b, past, 0, [1, 1])]
    start = _past_length(b, pasts[0], past_sequence_length)
    rotated = number(b, "rotary_embedding_dim", 0) or query.shape[3]
    if number(b, "do_rotary", 0):
        positions = positions_from(b, b.sizes(start), query.shape[2])
        rotation = Rotation.computed(b, positions, rotated // 2)
        query, key = rotation.of(b, query), rotation.of(b, key)
    keys, values = _appended(b, pasts[0], key, start), _appended(b, pasts[1], value, start)
    masks = _masks(b, query, keys.used, start, mask_index, attention_bias)
    output = attend(b, query, keys.used, values.used, masks).output
    if key.shape != value.shape:
        return [output]
    return [output, b.concat([b.with_rank(each.present, 5) for each in (keys, values)], 0)]


@contrib("QAttention")
def quantised_attention(
    b: Context,
    x: Node,
    weight: Node,
    bias: Node,
    input_scale: Node,
    weight_scale: Node,
    mask_index: Node | None,
    input_zero_point: Node | None,
    weight_zero_point: Node | None,
    past: Node | None,
) -> list[Node]:
    """Only the projections are in integers."""
    x_zero = input_zero_point and b.reshape(input_zero_point, ())
    x = dequantised(b, x, b.reshape(input_scale, ()), x_zero)
    scale, zero = (per_axis(b, each, weight, 1) for each in (weight_scale, weight_zero_point))
    return attention(b, x, dequantised(b, weight, scale, zero), bias, mask_index, past, None, None)


def _projections(b: Context, x: Node, weights: Node, bias: Node | None, heads: int) -> list[Node]:
    """A GEMM for each of Q, K and V, as before they were fused. Slices of weights are folded."""
    x, weights = shaped(b, x, "input", None, None, None), shaped(b, weights, "weights", None, None)
    columns = weights.shape[1]
    sizes = b.attribute("qkv_hidden_sizes") or [columns // 3] * 3
    if len(sizes) != 3 or not all(isinstance(n, Dim) for n in sizes) or sizes[0] != sizes[1]:
        raise ValueError("qkv_hidden_sizes must be three INTS, of which the first two are equal")
    matrices = parts_of(b, shaped(b, weights, "weights", x.shape[2], sum(sizes)), 1, sizes)
    parts = _with_biases(b, [b.call("MatMul", x, each) for each in matrices], sizes, bias)
    return [split_heads(b, each, "projection", heads) for each in parts]


def _with_biases(
    b: Context, parts: Sequence[Node], sizes: Sequence[Dim], bias: Node | None
) -> list[Node]:
    """`bias` has those of Q, K and V, of these `sizes`. Keys and values in heads have theirs."""
    if not bias:
        return list(parts)
    biases = parts_of(b, shaped(b, bias, "bias", sum(sizes)), 0, sizes)
    return [biased(b, x, own) if x.rank == 3 else x for x, own in zip(parts, biases, strict=True)]


@contrib("MultiHeadAttention")
def multi_head_attention(
    b: Context,
    query: Node,
    key: Node | None,
    value: Node | None,
    bias: Node | None,
    key_padding_mask: Node | None,
    attention_bias: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    past_sequence_length: Node | None,
    cache_indirection: Node | None,
) -> list[Node]:
    reject("export the model without beam search", cache_indirection=cache_indirection)
    if (past_key is None) != (past_value is None):
        raise ValueError("it needs both past_key and past_value, or neither")
    heads = positive(b, "num_heads")
    if key is None and value is None:
        parts = _unpacked(b, query, "query", heads, 3)
    elif key and value:
        parts = [query, key, value]
    elif key:
        parts = [query, *_unpacked(b, key, "key", heads, 2)]
    else:
        raise ValueError("its input key is missing")
    sizes = [x.shape[-1] * (heads if x.rank == 4 else 1) for x in parts]
    query, key, value = _with_biases(b, parts, sizes, bias)
    query = split_heads(b, query, "query", heads)
    key, value = (
        shaped(b, x, name, None, heads, None, None)
        if x.rank == 4
        else split_heads(b, x, name, heads)
        for name, x in (("key", key), ("value", value))
    )
    start = _past_length(b, past_key, past_sequence_length)
    keys, values = _appended(b, past_key, key, start), _appended(b, past_value, value, start)
    masks = _masks(b, query, keys.used, start, key_padding_mask, attention_bias)
    output, logits, _ = attend(b, query, keys.used, values.used, masks)
    return [output, keys.present, values.present, logits]


def _unpacked(b: Context, x: Node, name: str, heads: int, count: int) -> list[Node]:
    """(batch, sequence, heads, count, size) -> `count` times (batch, sequence, heads * size)"""
    x = shaped(b, x, name, None, None, heads, count, None)
    shape = (*x.shape[:2], heads * x.shape[4])
    return [b.reshape(each, shape) for each in parts_of(b, x, 3, [1] * count)]


def _past_length(b: Context, past: Node | None, given: Node | None) -> Dim:
    """A length is `given` if the past is a buffer with room to spare."""
    if past and given:
        return b.lengths(b.reshape(given, ()), "past_sequence_length")[0]
    return shaped(b, past, "past", None, None, None, None).shape[2] if past else 0


def _appended(b: Context, past: Node | None, new: Node, start: Dim) -> _Cache:
    if past is None:
        return _Cache(new, new)
    batch, heads, count, size = new.shape
    past = shaped(b, past, "past", batch, heads, None, size)
    used = b.concat([b.slice(past, 2, 0, start), new], 2)
    if start == past.shape[2]:
        return _Cache(used, used)
    room = b.slice(past, 2, start + count, past.shape[2] - start - count)
    return _Cache(used, b.concat([used, room], 2))


def _masks(
    b: Context, query: Node, key: Node, start: Dim, padding: Node | None, bias: Node | None
) -> list[Node]:
    """`start` is the position of the first query among the keys."""
    batch, heads, queries, _ = query.shape
    shape = batch, heads, queries, key.shape[2]
    hidden = number(b, "mask_filter_value", -10000.0)
    masks = []
    if padding:
        is_visible = _unpadded(b, as_indices(b, padding, "mask"), start, batch, *shape[2:])
        masks.append(additive_mask(b, is_visible, hidden))
    if number(b, "unidirectional", 0):
        reach = b.add(counting(b, queries, DType.INT64, 1), b.sizes(start))
        if shape[3] != start + queries:  # In ONNX Runtime, the last query sees any further keys.
            is_last = b.apply("eq", reach, b.sizes(start + queries - 1))
            reach = b.apply("select", is_last, b.sizes(shape[3]), reach)
        # It overrides the padding mask: the sum of two lowest floats would be minus infinity.
        is_reached = b.apply("le", counting(b, shape[3], DType.INT64), reach)
        masks = [additive_mask(b, is_reached, visible=masks[0] if masks else 0)]
    return [broadcasting(b, bias, "attention_bias", *shape), *masks] if bias else masks


def _unpadded(b: Context, mask: Node, start: Dim, batch: Dim, queries: Dim, keys: Dim) -> Node:
    """Which keys each query sees, from a mask in any of its forms."""
    if mask.rank == 1:
        return _between_ends(b, mask, batch, keys)
    if mask.rank == 2:
        mask = broadcasting(b, mask, "mask", batch, keys)
    elif mask.rank == 3:
        mask = broadcasting(b, mask, "mask", batch, queries, keys)
    else:  # Megatron's, which is made once for the longest sequence.
        mask = b.slice(shaped(b, mask, "mask", None, 1, None, None), 2, start, queries)
        mask = broadcasting(b, b.slice(mask, 3, 0, keys), "mask", batch, 1, queries, keys)
    mask = b.reshape(mask, (mask.shape[0], *(1,) * (4 - mask.rank), *mask.shape[1:]))
    return b.apply("lt", 0, mask)


def _between_ends(b: Context, mask: Node, batch: Dim, keys: Dim) -> Node:
    """Each sequence's end; then perhaps each one's start, or else offsets that only a GPU needs."""
    (count,) = mask.shape
    has_starts, has_offsets = (
        0 if count == batch else dims.equal(count, n) for n in (2 * batch, 3 * batch + 2)
    )
    mask = shaped(b, mask, "mask", batch + has_starts * batch + has_offsets * (2 * batch + 2))
    ends, starts = (
        b.reshape(b.slice(mask, 0, first, batch), (batch, 1, 1, 1))
        for first in (0, has_starts * batch)
    )
    positions = counting(b, keys, DType.INT64)
    is_visible = b.apply("lt", positions, ends)
    if has_starts == 0:
        return is_visible
    return b.apply("and", is_visible, b.apply("le", b.mul(starts, b.sizes(has_starts)), positions))
