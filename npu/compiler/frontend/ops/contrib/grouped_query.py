"""GroupQueryAttention, which onnxruntime-genai's model builder writes for a decoder.

Each row of a batch has a length of its own, and its new keys and values go at that place in the
cache. The cache is either as long as the past, or a buffer with room for the whole generation.
"""

from npu.compiler.frontend.common.indices import (
    checked_indices,
    counting,
    flattened,
    positions_on,
    row_numbers,
    with_rows,
)
from npu.compiler.frontend.context import Context
from npu.compiler.frontend.ops.contrib.dot_product import additive_mask, attend, split_heads
from npu.compiler.frontend.ops.contrib.operands import (
    as_indices,
    broadcasting,
    contrib,
    number,
    positive,
    reject,
    shaped,
)
from npu.compiler.frontend.ops.contrib.rotary import Rotation, positions_from
from npu.compiler.frontend.ops.slicing import parts_of
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType

_FLOAT_CACHE = "build the model with a KV cache of floats"


@contrib("GroupQueryAttention")
def grouped_query_attention(
    b: Context,
    query: Node,
    key: Node | None,
    value: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    seqlens_k: Node,
    total_sequence_length: Node,
    cos_cache: Node | None,
    sin_cache: Node | None,
    position_ids: Node | None,
    attention_bias: Node | None,
    head_sink: Node | None,
    k_scale: Node | None,
    v_scale: Node | None,
    q_norm_weight: Node | None,
    k_norm_weight: Node | None,
    query_seqlens: Node | None,
) -> list[Node]:
    check_supported(b, k_scale, v_scale, query_seqlens)
    if (past_key is None) != (past_value is None):
        raise ValueError("it needs both past_key and past_value, or neither")
    query, key, value = normalised_heads(b, query, key, value, q_norm_weight, k_norm_weight)
    batch, _, queries, _ = query.shape
    (total,) = b.lengths(b.reshape(total_sequence_length, ()), "total_sequence_length")
    last = b.reshape(as_indices(b, seqlens_k, "seqlens_k"), (batch,))
    ends = b.add(checked_indices(b, last, total, from_end=False), 1)
    # A row of a first prompt may be shorter than the queries, which are then padded on the right.
    starts = b.apply("max", b.sub(ends, b.sizes(queries)), 0)
    positions = positions_from(b, starts, queries)

    is_interleaved = bool(number(b, "rotary_interleaved", 0))
    if number(b, "do_rotary", 0):
        if not (cos_cache and sin_cache):
            raise ValueError("do_rotary needs the inputs cos_cache and sin_cache")
        steps = position_ids and _given_positions(b, position_ids, batch, queries, total)
        rotation = Rotation.looked_up(b, steps or positions, cos_cache, sin_cache, is_interleaved)
        query, key = rotation.of(b, query), rotation.of(b, key)

    presents = [_stored(b, *x, starts, total) for x in ((past_key, key), (past_value, value))]
    keys, values = (b.slice(each, 2, 0, total) for each in presents)
    output, *scores = attended(b, query, keys, values, positions, ends, attention_bias, head_sink)
    return [output, *presents, *scores]


def attended(
    b: Context,
    query: Node,
    keys: Node,
    values: Node,
    positions: Node,
    ends: Node,
    attention_bias: Node | None,
    head_sink: Node | None,
) -> list[Node]:
    """The output, and any scores that the node asks for. A row's keys stop at its one of `ends`."""
    (batch, heads, queries, _), total = query.shape, keys.shape[2]
    is_visible = _visible(b, positions, ends, total)
    masks = [additive_mask(b, is_visible)]
    if attention_bias:
        bias = b.slice(shaped(b, attention_bias, "attention_bias", *[None] * 4), 3, 0, total)
        masks.insert(0, broadcasting(b, bias, "attention_bias", batch, heads, queries, total))
    sink = b.constant(0, DType.FP32) if number(b, "smooth_softmax", 0) == 1 else None
    if head_sink:
        sink = b.reshape(shaped(b, head_sink, "head_sink", heads), (heads, 1, 1))
    output, *scores = attend(b, query, keys, values, masks, number(b, "softcap", 0.0), sink)
    if number(b, "local_window_size", -1) > 0:  # Padding may lie more than a window past the end.
        sees_any = b.reshape(b.reduce("max", is_visible, [3]), (batch, queries, 1))
        output = b.apply("select", sees_any, output, 0)
    if (wanted := number(b, "qk_output", 0)) not in (0, 1, 2):
        raise ValueError("qk_output must be 0, 1 or 2")
    scores = [b.apply("select", is_visible, scores[wanted - 1], 0)] if wanted else []
    return [output, *scores]


def check_supported(
    b: Context, k_scale: Node | None, v_scale: Node | None, query_seqlens: Node | None
) -> None:
    reject(_FLOAT_CACHE, k_scale=k_scale, v_scale=v_scale)
    reject("build the model without chunked prefill", query_seqlens=query_seqlens)
    b.ignore("kv_cache_bit_width")  # It is of a quantised cache.
    for name in ("k_quant_type", "v_quant_type"):
        if b.attribute(name, "NONE") != "NONE":
            raise ValueError(f"{name} is not supported; {_FLOAT_CACHE}")
    if number(b, "sliding_window_cache", 0):
        raise ValueError("sliding_window_cache is not supported; build the model with a full cache")


def normalised_heads(
    b: Context,
    query: Node,
    key: Node | None,
    value: Node | None,
    q_weight: Node | None,
    k_weight: Node | None,
) -> list[Node]:
    """The queries, keys and values, each (batch, heads, sequence, size)."""
    query, key, value = _heads(b, query, key, value)
    return [_normalised(b, query, q_weight, "q"), _normalised(b, key, k_weight, "k"), value]


def _heads(b: Context, query: Node, key: Node | None, value: Node | None) -> list[Node]:
    heads, key_heads = positive(b, "num_heads"), positive(b, "kv_num_heads")
    if heads % key_heads:
        raise ValueError(f"num_heads is {heads}, which is not a multiple of {key_heads}")
    if key is None and value is None:
        packed = split_heads(b, query, "packed query", heads + 2 * key_heads)
        return parts_of(b, packed, 1, [heads, key_heads, key_heads])
    if key is None or value is None:
        raise ValueError("it needs both key and value, or neither")
    query = split_heads(b, query, "query", heads)
    batch, _, length, size = query.shape
    key, value = (
        split_heads(b, shaped(b, x, name, batch, length, None), name, key_heads, size)
        for name, x in (("key", key), ("value", value))
    )
    return [query, key, value]


def _normalised(b: Context, x: Node, weight: Node | None, letter: str) -> Node:
    epsilon = number(b, f"{letter}_norm_epsilon", number(b, "qk_norm_epsilon", 1e-6))
    if weight is None:
        return x
    weight = shaped(b, weight, f"{letter}_norm_weight", x.shape[3])
    return b.call("RMSNormalization", x, weight, epsilon=epsilon)


def _given_positions(b: Context, position_ids: Node, batch: Dim, queries: Dim, total: Dim) -> Node:
    """Of a first prompt, the operator reads only the first position of the first row."""
    given = shaped(b, as_indices(b, position_ids, "position_ids"), "position_ids", batch, None)
    counted = positions_from(b, b.slice(b.slice(given, 0, 0, 1), 1, 0, 1), queries)
    is_prompt = b.apply("eq", b.sizes(queries), b.sizes(total))
    return b.apply("select", is_prompt, counted, b.slice(given, 1, 0, queries))


def _stored(b: Context, past: Node | None, new: Node, starts: Node, total: Dim) -> Node:
    """The cache with `new` at each row's start, and zeros after it.

    What a caller's buffer held there is dropped: a NaN would survive a weight of zero.
    """
    batch, heads, count, size = new.shape
    zero = b.constant(0, new.dtype)
    past = past or b.broadcast(zero, (batch, heads, 0, size))
    past = shaped(b, past, "past", batch, heads, None, size)
    starts = checked_indices(b, starts, past.shape[2] + 1, from_end=False)
    places = counting(b, past.shape[2], DType.INT64, 1)
    kept = b.apply("select", b.apply("lt", places, b.reshape(starts, (batch, 1, 1, 1))), past, zero)
    room = dims.maximum(kept.shape[2], total)
    cache = b.pad_axis(kept, 2, 0, room - kept.shape[2], zero)
    places = checked_indices(b, positions_from(b, starts, count), total, from_end=False)
    coordinates = [positions_on(b, new.shape[:3], axis) for axis in range(2)]
    rows = row_numbers(b, [*coordinates, b.reshape(places, (batch, 1, count))], cache.shape[:3])
    return b.reshape(with_rows(b, flattened(b, cache, 3), rows, new), cache.shape)


def window_of(b: Context) -> int | None:
    """How many keys a query sees, its own included. None if it sees them all."""
    if (window := number(b, "local_window_size", -1)) == -1:
        return None
    if window <= 0 or not number(b, "causal", 1):
        raise ValueError("local_window_size must be -1, or positive with causal attention")
    return window


def _visible(b: Context, positions: Node, ends: Node, total: Dim) -> Node:
    """Which keys each query sees: (batch, 1, queries or 1, keys)."""
    batch, queries = positions.shape
    keys, window = counting(b, total, DType.INT64), window_of(b)
    is_causal = number(b, "causal", 1)
    is_visible = b.apply("lt", keys, b.reshape(ends, (batch, 1, 1, 1)))
    positions = b.reshape(positions, (batch, 1, queries, 1))
    if is_causal:
        is_visible = b.apply("and", is_visible, b.apply("le", keys, positions))
    if window:
        is_visible = b.apply("and", is_visible, b.apply("lt", b.sub(positions, window), keys))
    return is_visible
