"""Weight-only quantisation of a language model, with no calibration data.

All that is known of a product's activations is the gain of the norm that they come from. Where
that is large, so is the effect of an error in the weights, and it is kept small there.
"""

from functools import cache

import numpy as np

from npu.compiler.ir import lazy_ops
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Constant, Contract
from npu.compiler.ir.tied import tied_matrix, tied_table
from npu.compiler.passes.quantisation.blocks import quantised
from npu.errors import ModelError, quoted
from npu.isa.dtypes import Array, DType
from npu.isa.encodings import CodeType

_CODES = {"int8": CodeType.INT8, "int4": CodeType.UINT4}
# No depth counts for less than this share of the largest gain.
_LEAST_GAIN = 1e-3


def round_weights(graph: Graph, weights: str) -> Graph:
    """contract(x, w)  ->  contract(x, w: UINT4 by 32 less 8 times FP16), for `weights` of int4
    output contract(x, w)  ->  contract(x / s, w * s: INT8 by 32 times FP16), for either

    An error in the output matrix goes straight into the logits, so it keeps 8 bits. `s` moves some
    of the largest gains into it, as SmoothQuant does: they would swamp their blocks of `x`.
    """
    products = {
        node.inputs[1]: node
        for node in graph.nodes
        if isinstance(node.op, Contract) and not node.op.batch_rank
        if node.inputs[1].value is not None
    }

    @cache
    def rounded(matrix: Node) -> tuple[Node, Array | None]:
        """The new constant, and the factor that each of its depths has been multiplied by."""
        value, gains, factors = matrix.value, _gains(products[matrix].inputs[0]), None
        assert value is not None
        is_output = products[matrix] in graph.outputs.values()
        if is_output and gains is not None:
            factors = np.sqrt(np.maximum(gains / np.median(gains), 1))
            value = lazy_ops.mapped(np.multiply, DType.FP32.numpy, value, factors[:, None])
        kind = CodeType.INT8 if is_output else _CODES[weights]
        try:
            value = quantised(value, kind, None if gains is None else gains**2)
        except OverflowError:
            raise ModelError(
                f"cannot quantise {quoted(matrix.origin)}: some of its weights are NaN, or too "
                "large for FP16 scales; leave `--weights` out"
            ) from None
        return Node.make(Constant(value, DType.FP32), (), matrix.origin), factors

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        b = Builder(node.origin)
        if isinstance(node.op, Contract) and inputs[1] in products:
            matrix, factors = rounded(inputs[1])
            return node.with_inputs((_divided(b, inputs[0], factors), matrix))
        if (tied := tied_matrix(node)) and tied in products:
            matrix, factors = rounded(tied)
            return _divided(b, node.with_inputs((tied_table(matrix), inputs[1])), factors)
        return node.with_inputs(inputs)

    return graph.rewrite(rule)


def _divided(b: Builder, x: Node, factors: Array | None) -> Node:
    return x if factors is None else b.div(x, b.constant(factors, DType.FP32))


def _gains(x: Node) -> Array | None:
    """The magnitudes of `g`, as shares of the largest, if `x` is `y * g` or `y * g + bias`."""
    scaled = x.inputs[0] if x.function == "add" else x
    gains = scaled.inputs[1].data if scaled.function == "mul" else None
    if gains is None or not gains.size == gains.shape[-1] == x.shape[-1]:
        return None
    sizes = np.abs(gains.ravel())
    return np.maximum(sizes / sizes.max(), _LEAST_GAIN) if 0 < sizes.max() < np.inf else None
