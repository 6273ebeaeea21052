"""Whether a model treats the items of a batch apart, so that callers' batches can be joined."""

import re

from npu.compiler import dims
from npu.compiler.dims import Dim
from npu.compiler.graph import Graph, Node
from npu.compiler.primitives import Concat, Gather, Iota, Reshape, Scan, Scatter, Sizes, Slice, Sort


def keeps_rows_independent(graph: Graph) -> bool:
    """Whether row i of each output is certain to depend on row i of the inputs alone.

    Every tensor that is computed from the inputs must have the batch on one axis, with each row's
    elements together and in order. Reducing or contracting that axis would lose it.
    """
    first_axes = {node.shape[:1] for node in (*graph.inputs, *graph.outputs.values())}
    if not (graph.is_static and graph.inputs and graph.inputs[0].shape) or len(first_axes) > 1:
        return False
    batch = graph.inputs[0].shape[0]
    if dims.symbol_name(batch) is None:
        return False
    mention = re.compile(rf"\b{batch}\b")

    def uses_batch(dim: Dim) -> bool:
        return bool(mention.search(repr(dim)))

    def is_whole_rows(dim: Dim) -> bool:
        return not uses_batch(dim // batch) and dim // batch * batch == dim

    axis_of: dict[Node, int] = {}
    for node in graph.nodes:
        axes = [axis for axis, size in enumerate(node.shape) if uses_batch(size)]
        if len(axes) > 1 or not all(is_whole_rows(node.shape[axis]) for axis in axes):
            return False
        if axes:
            axis_of[node] = axes[0]
        elif any(each in axis_of for each in node.inputs):
            return False
        match node.op:
            case Sizes(values) if any(map(uses_batch, values)):
                return False
            case Slice(_, start) if uses_batch(start):
                return False
        if axes and _moves_rows(node, axis_of):
            return False
    return True


def _moves_rows(node: Node, axis_of: dict[Node, int]) -> bool:
    """Whether a node that has a batch axis takes some row's values from another position."""
    match node.op:
        case Iota():
            return True
        case Slice(axis) | Concat(axis) | Scan(_, axis):
            return axis == axis_of[node]
        case Gather():
            return axis_of.get(node.inputs[0]) == 0
        case Scatter():
            return axis_of[node] == 0 or node.inputs[1] in axis_of
        case Sort():
            return axis_of[node] == node.rank - 1
        case Reshape():
            (x,) = node.inputs
            before = x in axis_of and dims.product(x.shape[: axis_of[x]])
            return before != dims.product(node.shape[: axis_of[node]])
    return False
