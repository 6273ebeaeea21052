"""Weight-only quantisation of a language model, with no calibration data.

The weights of a block share a scale, and so do the activations of one, so a large channel swamps
its neighbours. As in SmoothQuant and AWQ, a factor for each channel moves from one operand to the
other. The activations' division by it joins the kernel that computes them.
"""

from functools import cache

import numpy as np

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.constants import lazy_ops
from npu.compiler.ir.constants.lazy import Tensor, boxes
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Constant, Contract
from npu.compiler.ir.tied import tied_matrix, tied_table
from npu.compiler.passes.quantisation.blocks import quantised
from npu.errors import ModelError, quoted
from npu.isa.dtypes import Array, DType
from npu.isa.encodings import CodeType

_CODES = {"int8": CodeType.INT8, "int4": CodeType.UINT4}
_MAX_FACTOR = 8


def round_weights(graph: Graph, weights: str) -> Graph:
    """contract(x, w)  ->  contract(x / s, w * s: UINT4 by 32 less 8 times FP16), for int4

    An error in the output matrix goes straight into the logits, so that always gets INT8.
    """
    products = {
        node.inputs[1]: node
        for node in graph.nodes
        if node.op == Contract() and node.dtype is DType.FP32 and node.inputs[1].value is not None
    }

    last_steps = set(map(_before_adjustments, graph.outputs.values()))

    @cache
    def rounded(matrix: Node) -> tuple[Node, Array | None]:
        """The new constant, and the factor that each of its channels has been multiplied by."""
        x, value, factors = products[matrix].inputs[0], matrix.value, None
        assert value is not None
        kind = _CODES[weights]
        if products[matrix] in last_steps:
            kind, factors = CodeType.INT8, _against_large_gains(x)
        elif kind is CodeType.UINT4 and x.function:
            factors = _equalising(value)
        if factors is not None:
            value = lazy_ops.mapped(np.multiply, DType.FP32.numpy, value, factors[:, None])
        try:
            value = quantised(value, kind)
        except OverflowError:
            raise ModelError(
                f"cannot quantise {quoted(matrix.origin)}: some of its weights are NaN, or too "
                "large for FP16 scales; leave `--weights` out"
            ) from None
        return Node.make(Constant(value, DType.FP32), (), matrix.origin), factors

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        b = Builder(node.origin)
        if node.op == Contract() and inputs[1] in products:
            matrix, factors = rounded(inputs[1])
            return node.with_inputs((_divided(b, inputs[0], factors), matrix))
        if (tied := tied_matrix(node)) and tied in products:
            matrix, factors = rounded(tied)
            return _divided(b, node.with_inputs((tied_table(matrix), inputs[1])), factors)
        return node.with_inputs(inputs)

    return graph.rewrite(rule)


def _before_adjustments(node: Node) -> Node:
    """What it is made from, if that only gets a bias, a scale, a cap or a new shape."""
    while node.op != Contract():
        computed = [each for each in node.inputs if each.value is None]
        if len(computed) != 1:
            break
        (node,) = computed
    return node


def _divided(b: Builder, x: Node, factors: Array | None) -> Node:
    return x if factors is None else b.div(x, b.constant(factors, DType.FP32))


def _equalising(matrix: Tensor) -> Array:
    """The factors that give each channel's weights one size.

    That is a geometric mean, so the queries' large weights do not outvote the values' small ones.
    """
    logarithms = np.zeros(matrix.shape[0])
    with np.errstate(all="ignore"):  # Weights that are not finite are rejected later.
        for box in boxes(matrix):
            sizes = np.abs(matrix[box], dtype=np.float32)
            sizes += sizes.mean() / 16 + np.finfo(np.float32).tiny  # A pruned weight is zero.
            logarithms[box[0]] += np.log(sizes, out=sizes).sum(1)
        return _limited(np.exp((np.median(logarithms) - logarithms) / matrix.shape[1]))


def _against_large_gains(x: Node) -> Array | None:
    """If `x` is a norm's `y * gains` or `y * gains + bias`, the roots of its largest gains."""
    scaled = x.inputs[0] if x.function == "add" else x
    gains = scaled.inputs[1].data if scaled.function == "mul" else None
    if gains is None or not gains.size == gains.shape[-1] == x.shape[-1]:
        return None
    sizes = np.abs(gains.ravel())
    with np.errstate(all="ignore"):
        return _limited(np.sqrt(np.fmax(sizes / np.median(sizes), 1)))


def _limited(factors: Array) -> Array:
    return factors.clip(1 / _MAX_FACTOR, _MAX_FACTOR).astype(np.float32)
