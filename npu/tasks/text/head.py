"""The head: a small graph from an encoder's output to one row for each text."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Contract, Input, Iota, Type
from npu.compiler.passes.common_subexpressions import merge_common_subexpressions
from npu.compiler.passes.pack_weights import pack_panels, pool_constants
from npu.errors import ModelError, quoted
from npu.isa import dims
from npu.isa.dtypes import Array, DType
from npu.tasks.scores import SCORES, sigmoid

# In the order in which sentence-transformers joins them.
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len", "weighted_mean", "last_token")

_Function = Callable[[Builder, Node], Node]


def _normalised(b: Builder, x: Node) -> Node:
    length = b.apply("sqrt", b.reduce("add", b.mul(x, x), [1]))
    return b.div(x, b.apply("max", length, 1e-12))


DENSE_ACTIVATIONS: dict[str, _Function] = {
    "identity": lambda _, x: x,
    "tanh": lambda b, x: b.apply("tanh", x),
    "relu": lambda b, x: b.apply("max", x, 0),
    "gelu": lambda b, x: b.mul(b.mul(x, 0.5), b.add(b.apply("erf", b.div(x, math.sqrt(2))), 1)),
    "sigmoid": sigmoid,
}
# What can be done last to a row. Each is an output of the head.
ACTIVATIONS: dict[str, _Function] = {**SCORES, "normalise": _normalised}


@dataclass(frozen=True, eq=False)
class Dense:
    """A Dense module of sentence-transformers. As in torch, `weight` is [outputs, inputs]."""

    weight: Array
    bias: Array | None = None
    activation: str = "identity"  # One of DENSE_ACTIVATIONS.


@dataclass(frozen=True)
class EncoderSettings:
    """How a row is made of the model's `output`, in this order.

    An output of [batch, length, width] needs `pooling`, whose results are joined. One of
    [batch, width], such as `sentence_embedding` or `logits`, takes none.
    """

    output: str
    pooling: tuple[str, ...] = ()  # Of POOLINGS.
    dense: tuple[Dense, ...] = ()
    activation: str = "raw"  # One of ACTIVATIONS. A request can choose another.
    first_position: int = 0  # Where `position_ids` start, if the model takes them: 2 for RoBERTa.


def head_model(output: Type, settings: EncoderSettings) -> CompiledModel:
    """Its inputs are `states`, for texts of one length; `skipped`, each text's number of prompt
    tokens; and `dimensions`, of which only the length counts.
    """
    b, texts, name = Builder("head"), dims.symbol("texts"), quoted(settings.output)
    between = (dims.symbol("tokens"),) if settings.pooling else ()
    width = output.shape[-1] if output.shape else None
    if len(output.shape) != 2 + len(between) or output.dtype.kind != "f" or type(width) is not int:
        wanted = "[batch, length, width] to pool" if between else "[batch, width]"
        raise ModelError(f"output {name} is {output}; it must be floats of {wanted}")
    states = Node.make(Input("states", output.dtype, (texts, *between, width)))
    skipped = Node.make(Input("skipped", DType.INT64, (texts, 1, 1)))
    dimensions = Node.make(Input("dimensions", DType.BOOL, (dims.symbol("dimensions"),)))
    x = b.cast(states, DType.FP32)
    if settings.pooling:
        x = b.squeeze(b.concat([_pooled(b, x, skipped, each) for each in settings.pooling], 2), [1])
    for layer in settings.dense:
        x = _dense(b, x, layer)
    cut = b.slice(x, 1, 0, dimensions.shape[0])
    outputs = {name: function(b, cut) for name, function in ACTIVATIONS.items()}
    graph = merge_common_subexpressions(Graph((states, skipped, dimensions), outputs))
    return CompiledModel(*pool_constants(pack_panels(graph)), "fp32")


def row_width(output: Type, settings: EncoderSettings) -> int:
    """The length of a row that is not cut."""
    if settings.dense:
        return len(settings.dense[-1].weight)
    return dims.evaluate(output.shape[-1], {}) * max(len(settings.pooling), 1)


def _pooled(b: Builder, x: Node, skipped: Node, pooling: str) -> Node:
    """[texts, tokens, width] -> [texts, 1, width]"""
    tokens = x.shape[1]
    positions = b.reshape(b.emit(Iota(tokens)), (1, tokens, 1))
    counts = b.apply("le", skipped, positions)
    if pooling == "last_token":
        return b.slice(x, 1, tokens - 1, 1)
    if pooling == "cls":  # The first token that counts.
        first = b.apply("select", b.apply("lt", skipped, b.sizes(tokens)), skipped, 0)
        return b.reduce("add", b.apply("select", b.apply("eq", first, positions), x, 0), [1])
    if pooling == "max":
        return b.reduce("max", b.apply("select", counts, x, -1e9), [1])
    if pooling not in POOLINGS:
        raise ModelError(f"unknown pooling {quoted(pooling)}: expected {', '.join(POOLINGS)}")
    weights = b.cast(counts, DType.FP32)
    if pooling == "weighted_mean":
        weights = b.mul(weights, b.cast(b.add(positions, 1), DType.FP32))
    total = b.apply("max", b.reduce("add", weights, [1]), 1e-9)
    divisor = b.apply("sqrt", total) if pooling == "mean_sqrt_len" else total
    return b.div(b.reduce("add", b.mul(x, weights), [1]), divisor)


def _dense(b: Builder, x: Node, layer: Dense) -> Node:
    weight, bias = layer.weight, layer.bias
    if weight.shape[1:] != x.shape[1:] or (bias is not None and bias.shape != weight.shape[:1]):
        raise ModelError(
            f"a Dense module with weights of {list(weight.shape)} and "
            f"{'no bias' if bias is None else f'a bias of {list(bias.shape)}'} "
            f"cannot take vectors of {x.shape[1]} numbers"
        )
    if layer.activation not in DENSE_ACTIVATIONS:
        raise ModelError(f"a Dense module's activation {quoted(layer.activation)} is not supported")
    x = b.emit(Contract(), x, b.constant(np.ascontiguousarray(weight.T), DType.FP32))
    if bias is not None:
        x = b.add(x, b.constant(bias, DType.FP32))
    return DENSE_ACTIVATIONS[layer.activation](b, x)
