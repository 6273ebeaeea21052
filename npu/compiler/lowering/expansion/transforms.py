"""Writes Fourier transforms as contractions and elementwise nodes, once their lengths are known."""

from npu.compiler.fourier.stages import transform
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Fourier, fixed


def expand_transforms(graph: Graph) -> Graph:
    """fourier(x: [32,64,2])  ->  transpose(contract(w2, contract(w1, transpose(x))))"""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if not isinstance(node.op, Fourier):
            return node.with_inputs(inputs)
        if 0 in node.shape:
            b = Builder(node.origin)
            return b.broadcast(b.constant(0, node.dtype), node.shape)
        scale = 1 / fixed(node.shape)[-2] if node.op.inverse else 1
        return transform(inputs[0], node.op.inverse, scale, half=False, origin=node.origin)

    return graph.rewrite(rule) if graph.has(Fourier) else graph
