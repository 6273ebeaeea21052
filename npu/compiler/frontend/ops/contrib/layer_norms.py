"""Normalisations that are fused with a residual connection, an embedding or an activation."""

from functools import reduce

from npu.compiler.frontend.common.indices import rows_at
from npu.compiler.frontend.context import Context
from npu.compiler.frontend.ops.activations import sigmoid
from npu.compiler.frontend.ops.contrib.operands import (
    as_indices,
    biased,
    broadcasting,
    contrib,
    number,
    positive,
    shaped,
)
from npu.compiler.frontend.ops.normalisation import layer_normalised, rms_normalised
from npu.compiler.frontend.ops.quantisation import dequantised
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import DType

_EPSILON = 1e-12


def _with_skip(b: Context, x: Node, skip: Node, bias: Node | None) -> Node:
    skip = broadcasting(b, b.with_rank(skip, x.rank), "skip", *x.shape)
    return b.add(biased(b, x, bias), skip)


def _layer_norm(b: Context, x: Node, gamma: Node, beta: Node | None) -> tuple[Node, ...]:
    gamma = shaped(b, gamma, "gamma", x.shape[-1])
    beta = beta and shaped(b, beta, "beta", x.shape[-1])
    return layer_normalised(b, x, gamma, beta, [x.rank - 1], number(b, "epsilon", _EPSILON))


@contrib("SkipLayerNormalization")
def skip_layer_norm(
    b: Context, x: Node, skip: Node, gamma: Node, beta: Node | None, bias: Node | None
) -> list[Node]:
    total = _with_skip(b, x, skip, bias)
    return [*_layer_norm(b, total, gamma, beta), total]


@contrib("SkipSimplifiedLayerNormalization")
def skip_rms_norm(b: Context, x: Node, skip: Node, gamma: Node, bias: Node | None) -> list[Node]:
    total, gamma = _with_skip(b, x, skip, bias), shaped(b, gamma, "gamma", x.shape[-1])
    y, inverse = rms_normalised(b, total, gamma, [x.rank - 1], number(b, "epsilon", _EPSILON))
    return [y, b.broadcast(b.constant(0, inverse.dtype), inverse.shape), inverse, total]


@contrib("EmbedLayerNormalization")
def embed_layer_norm(
    b: Context,
    input_ids: Node,
    segment_ids: Node | None,
    word_embedding: Node,
    position_embedding: Node,
    segment_embedding: Node | None,
    gamma: Node,
    beta: Node,
    mask: Node | None,
    position_ids: Node | None,
) -> list[Node]:
    tables = word_embedding, position_embedding, segment_embedding
    rows = _embeddings(b, (input_ids, position_ids, segment_ids), tables)
    total = reduce(b.add, rows)
    b.ignore("mask_index_type")  # It only tells shape inference whether there is a mask.
    return [_layer_norm(b, total, gamma, beta)[0], _mask_index(b, mask, input_ids), total]


@contrib("QEmbedLayerNormalization")
def quantised_embed_layer_norm(
    b: Context,
    input_ids: Node,
    segment_ids: Node | None,
    word_embedding: Node,
    position_embedding: Node,
    segment_embedding: Node | None,
    gamma: Node,
    beta: Node,
    mask: Node | None,
    word_scale: Node,
    position_scale: Node,
    segment_scale: Node | None,
    gamma_scale: Node,
    beta_scale: Node,
    word_zero_point: Node,
    position_zero_point: Node,
    segment_zero_point: Node | None,
    gamma_zero_point: Node,
    beta_zero_point: Node,
) -> list[Node]:
    """Only the rows that are looked up are dequantised, so the tables stay in 8 bits."""

    def widened(x: Node, scale: Node | None, zero: Node | None) -> Node:
        if not (scale and zero):
            raise ValueError("segment_embedding needs its scale and zero point")
        return dequantised(b, x, b.reshape(scale, ()), b.reshape(zero, ()))

    tables = word_embedding, position_embedding, segment_embedding
    rows = _embeddings(b, (input_ids, None, segment_ids), tables)
    scales = word_scale, position_scale, segment_scale
    zeros = word_zero_point, position_zero_point, segment_zero_point
    total = reduce(b.add, map(widened, rows, scales, zeros))
    gamma = widened(gamma, gamma_scale, gamma_zero_point)
    beta = widened(beta, beta_scale, beta_zero_point)
    return [_layer_norm(b, total, gamma, beta)[0], _mask_index(b, mask, input_ids)]


def _embeddings(
    b: Context, ids: tuple[Node, Node | None, Node | None], tables: tuple[Node, Node, Node | None]
) -> list[Node]:
    """The rows for the words, their positions and any segments."""
    (words, positions, segments), (word_table, position_table, segment_table) = ids, tables
    batch, length = shaped(b, words, "input_ids", None, None).shape
    hidden = shaped(b, word_table, "word_embedding", None, None).shape[1]

    def rows(table: Node, indices: Node | None, kind: str) -> Node:
        table = shaped(b, table, f"{kind}_embedding", None, hidden)
        if indices is None:
            return b.slice(table, 0, 0, length)
        indices = broadcasting(b, indices, f"{kind}_ids", batch, length)
        return rows_at(b, table, indices, from_end=False)

    if (segments is None) != (segment_table is None):
        raise ValueError("it needs both segment_ids and segment_embedding, or neither")
    found = [rows(word_table, words, "word"), rows(position_table, positions, "position")]
    return [*found, rows(segment_table, segments, "segment")] if segment_table else found


def _mask_index(b: Context, mask: Node | None, ids: Node) -> Node:
    """The number of tokens in each sequence, which must be padded on the right."""
    if mask is None:
        return b.broadcast(b.constant(0, DType.INT32), ids.shape[:1])
    mask = shaped(b, as_indices(b, mask, "mask"), "mask", *ids.shape)
    return b.squeeze(b.reduce("add", b.cast(b.apply("eq", mask, 1), DType.INT32), [1]), [1])


@contrib("GroupNorm")
def group_norm(b: Context, x: Node, gamma: Node, beta: Node) -> Node:
    channels = _channel_axis(b)
    x = b.move_axis(shaped(b, x, "X", None, None, None, None), channels, 1)
    gamma, beta = (shaped(b, each, "gamma or beta", x.shape[1]) for each in (gamma, beta))
    settings = {"num_groups": positive(b, "groups"), "epsilon": number(b, "epsilon", 1e-5)}
    y = b.call("GroupNormalization", x, gamma, beta, **settings)
    if (activation := b.required("activation")) not in (0, 1):
        raise ValueError("activation must be 0, or 1 for SiLU")
    return b.move_axis(b.mul(y, sigmoid(b, y)) if activation else y, 1, channels)


@contrib("SkipGroupNorm")
def skip_group_norm(
    b: Context, x: Node, gamma: Node, beta: Node, skip: Node, bias: Node | None
) -> list[Node]:
    channels = _channel_axis(b)
    if skip.rank == 2:
        skip = b.reshape(skip, (skip.shape[0], 1, 1, skip.shape[1]))
    else:
        skip = b.move_axis(skip, channels, 3)
    total = b.move_axis(_with_skip(b, b.move_axis(x, channels, 3), skip, bias), 3, channels)
    return [group_norm(b, total, gamma, beta), total]


def _channel_axis(b: Context) -> int:
    return 3 if number(b, "channels_last", 1) else 1
