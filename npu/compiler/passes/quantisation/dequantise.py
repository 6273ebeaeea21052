"""Expands into arithmetic the `Dequantize` nodes that no integer GEMM has absorbed."""

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.folding import fold
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Dequantize, Gather, Reshape, Slice
from npu.compiler.ir.quantised import Quantised, as_quantised, centred
from npu.isa.dtypes import DType


def expand_dequantisations(graph: Graph) -> Graph:
    """gather(dequantize(table, zero, scale), ids)  ->  mul(sub(gather(table, ids), zero), scale)

    Constants fold to floats here, so gathers move first: an embedding table keeps its 8 bits.
    """
    if not graph.has(Dequantize):
        return graph
    return graph.rewrite(_gather_first).rewrite(_expand)


def _gather_first(node: Node, inputs: tuple[Node, ...]) -> Node:
    node = node.with_inputs(inputs)
    if not isinstance(node.op, Gather):
        return node
    b, (table, indices) = Builder(node.origin), inputs
    within_rows: list[Node] = []  # Views within a row, as blockwise quantisation leaves.
    while _keeps_rows(table):
        within_rows.append(table)
        table = table.inputs[0]
    if (found := as_quantised(b, table)) is None:
        return node

    values = b.emit(node.op, found.values, indices)
    rows = [x if x.shape[0] == 1 else b.emit(node.op, x, indices) for x in found.parameters]
    result = b.emit(Dequantize(), values, *rows)
    for view in reversed(within_rows):
        op = Reshape(indices.shape + view.shape[1:]) if isinstance(view.op, Reshape) else view.op
        result = b.emit(op, result)
    return result


def _keeps_rows(node: Node) -> bool:
    if isinstance(node.op, Reshape):
        return node.shape[:1] == node.inputs[0].shape[:1]
    return isinstance(node.op, Slice) and node.op.axis > 0


def _expand(node: Node, inputs: tuple[Node, ...]) -> Node:
    if (x := Quantised.of(node.with_inputs(inputs))) is None:
        return node if inputs == node.inputs else fold(node.with_inputs(inputs))
    b = Builder(node.origin)
    return b.mul(b.cast(centred(b, x), DType.FP32), x.scale) if x.scale else centred(b, x)
