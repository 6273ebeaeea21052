"""Pooling of a padded batch by its attention mask, as a step of an ensemble."""

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Input, Iota
from npu.compiler.passes.pack_weights import pool_constants
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.tasks.text.head import ACTIVATIONS


def masked_pooling_model(
    states_type: DType, mask_type: DType, pooling: str, normalise: bool
) -> CompiledModel:
    """`states` [texts, tokens, width] and `mask` [texts, tokens] give `rows` [texts, width]."""
    b, (texts, tokens, width) = Builder("pooling"), map(dims.symbol, ("texts", "tokens", "width"))
    states = Node.make(Input("states", states_type, (texts, tokens, width)))
    mask = Node.make(Input("mask", mask_type, (texts, tokens)))
    counts = b.apply("lt", 0, b.cast(b.reshape(mask, (texts, tokens, 1)), DType.FP32))
    x = b.cast(states, DType.FP32)
    if pooling == "max":
        x = b.reduce("max", b.apply("select", counts, x, -1e9), [1])
    else:
        weights = _weights(b, counts, pooling)
        total = b.apply("max", b.reduce("add", weights, [1]), 1e-9)
        total = b.apply("sqrt", total) if pooling == "mean_sqrt_len_tokens" else total
        x = b.div(b.reduce("add", b.mul(b.apply("select", counts, x, 0), weights), [1]), total)
    rows = ACTIVATIONS["normalise" if normalise else "raw"](b, b.squeeze(x, [1]))
    return CompiledModel(*pool_constants(Graph((states, mask), {"rows": rows})), "fp32")


def _weights(b: Builder, counts: Node, pooling: str) -> Node:
    """Of each token, with padding on either side."""
    tokens, ones = counts.shape[1], b.cast(counts, DType.FP32)
    positions = b.cast(b.reshape(b.emit(Iota(tokens)), (1, tokens, 1)), DType.FP32)
    first = b.reduce("min", b.apply("select", counts, positions, 1e9), [1])
    last = b.reduce("max", b.apply("select", counts, positions, -1), [1])
    if pooling in ("cls", "lasttoken"):
        return b.cast(b.apply("eq", positions, first if pooling == "cls" else last), DType.FP32)
    return b.mul(ones, b.add(b.sub(positions, first), 1)) if pooling == "weightedmean" else ones
