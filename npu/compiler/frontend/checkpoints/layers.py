"""The layers that architectures share. A norm's origin is the name of its module."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from npu.compiler.frontend.checkpoints.config import choice
from npu.compiler.frontend.checkpoints.weights import Weights, constant, stacked
from npu.compiler.frontend.ops.activations import gelu_of
from npu.compiler.frontend.ops.normalisation import layer_normalised, rms_normalised
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.constants import lazy_ops
from npu.compiler.ir.constants.lazy import Tensor
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Contract, Gather
from npu.compiler.ir.tied import tied_table
from npu.isa import dims
from npu.isa.dtypes import Array, DType

Activation = Callable[[Builder, Node], Node]


def _silu(b: Builder, x: Node) -> Node:
    return b.div(x, b.add(b.apply("exp", b.apply("neg", x)), 1))


_ACTIVATIONS: dict[str, Activation] = {
    "silu": _silu,
    "swish": _silu,
    "gelu": partial(gelu_of, with_tanh=False),
    "gelu_new": partial(gelu_of, with_tanh=True),
    "gelu_pytorch_tanh": partial(gelu_of, with_tanh=True),
    "relu": lambda b, x: b.apply("max", x, 0),
}


def activation(setting: str, name: str) -> Activation:
    return _ACTIVATIONS[choice(setting, name, _ACTIVATIONS)]


def product(b: Builder, x: Node, matrix: Tensor, bias: Array | None = None) -> Node:
    """`matrix` is (inputs, outputs)."""
    y = b.emit(Contract(), x, constant(matrix, b.origin))
    return y if bias is None else b.add(y, b.constant(bias, DType.FP32))


def linear(b: Builder, weights: Weights, x: Node, outputs: Mapping[str, int], biased: bool) -> Node:
    """torch's `Linear` modules of these names and widths, side by side in one GEMM."""
    width = _width(x)
    matrix = stacked([weights.take(f"{name}.weight", n, width) for name, n in outputs.items()])
    biases = [weights.vector(f"{name}.bias", n) for name, n in outputs.items() if biased]
    bias = np.concatenate(biases) if biased else None
    return product(b, x, lazy_ops.transposed(matrix, (1, 0)), bias)


def rms_norm(weights: Weights, name: str, x: Node, epsilon: float) -> Node:
    b = Builder(name)
    scale = b.constant(weights.vector(f"{name}.weight", _width(x)), DType.FP32)
    return rms_normalised(b, x, scale, [x.rank - 1], epsilon)[0]


def layer_norm(weights: Weights, name: str, x: Node, epsilon: float) -> Node:
    b = Builder(name)
    vectors = (weights.vector(f"{name}.{part}", _width(x)) for part in ("weight", "bias"))
    scale, bias = (b.constant(each, DType.FP32) for each in vectors)
    return layer_normalised(b, x, scale, bias, [x.rank - 1], epsilon)[0]


def look_up(b: Builder, table: Node, indices: Node) -> Node:
    flat = b.reshape(indices, (dims.product(indices.shape),))
    rows = b.emit(Gather(from_end=False), table, flat)
    return b.reshape(rows, (*indices.shape, table.shape[1]))


def token_embeddings(
    weights: Weights, name: str, vocabulary: int, width: int, tied: bool
) -> tuple[Node, Node]:
    """The table, which is (vocabulary, width), and the output matrix, which is its transpose."""
    table, head = weights.embeddings(f"{name}.weight", vocabulary, width, tied=tied)
    matrix = constant(lazy_ops.transposed(head, (1, 0)), "lm_head")
    return tied_table(matrix) if table is head else constant(table, name), matrix


def logits(x: Node, head: Node) -> Node:
    return Builder(head.origin).emit(Contract(), x, head)


def _width(x: Node) -> int:
    return dims.evaluate(x.shape[-1], {})
