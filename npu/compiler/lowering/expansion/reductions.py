"""Factors a reduction whose rows would not fit in L1 into a tree of shorter reductions."""

import math
from dataclasses import replace

from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Elementwise, Primitive, Reduce, Reshape, Slice
from npu.isa import dims
from npu.isa.dims import Estimate

# The room left for a row's operands and result, should its producer be fused into it.
_ROWS_IN_L1 = 4


def factor_reductions(graph: Graph, row_bytes: int, estimate: Estimate = dims.typical) -> Graph:
    """sum(x: [2500])  ->  sum(sum(reshape(x[:2000], [2,1000]))) + sum(x[2000:])"""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        node = node.with_inputs(inputs)
        if not isinstance(node.op, Reduce):
            return node
        x = inputs[0]
        longest = max(2, row_bytes // (_ROWS_IN_L1 * node.dtype.size_bytes))
        lengths = [x.shape[axis] for axis in node.op.axes]
        # An image's area outgrows a row at common sizes, which would need another program.
        is_area = sum(isinstance(each, dims.Symbolic) for each in lengths) > 1
        if not is_area and math.prod(map(estimate, lengths)) <= longest:
            return node
        for axis in reversed(node.op.axes):
            x = _reduce_axis(x, axis, node.op.function, longest, node.origin, estimate)
        return replace(x, half=node.half)

    return graph.rewrite(rule)


def _reduce_axis(
    x: Node, axis: int, function: str, longest: int, origin: str, estimate: Estimate
) -> Node:
    def make(op: Primitive, *inputs: Node) -> Node:
        return Node.make(op, inputs, origin)

    shape, length = x.shape, x.shape[axis]
    if estimate(length) <= longest:
        return make(Reduce(function, (axis,)), x)
    # A row cannot be empty, so a length that is not known yet always leaves something over.
    chunks = (length if isinstance(length, int) else length - 1) // longest
    left_over = length - chunks * longest
    before, after = shape[:axis], shape[axis + 1 :]
    whole = make(Slice(axis, 0, chunks * longest), x)
    rows = make(Reshape((*before, chunks, longest, *after)), whole)
    partial = make(Reshape((*before, chunks, *after)), make(Reduce(function, (axis + 1,)), rows))
    result = _reduce_axis(partial, axis, function, longest, origin, estimate)
    if left_over == 0:
        return result
    rest = make(Reduce(function, (axis,)), make(Slice(axis, chunks * longest, left_over), x))
    return make(Elementwise(function), result, rest)
