"""Common subexpression elimination."""

from collections.abc import Hashable

from npu.compiler.ir.constants.lazy import whole
from npu.compiler.ir.graph import Graph, Node

# Exporters repeat small constants, not weights, which would take long to compare.
_MAX_COMPARED_BYTES = 4096


def merge_common_subexpressions(graph: Graph) -> Graph:
    """add(exp(x), exp(x))  ->  e = exp(x); add(e, e)"""
    seen: dict[Hashable, Node] = {}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        key: Hashable = (node.op, inputs)
        if node.value is not None and node.value.nbytes <= _MAX_COMPARED_BYTES:
            key = (node.type, whole(node.value).tobytes())
        if key not in seen:
            seen[key] = node.with_inputs(inputs)
        return seen[key]

    return graph.rewrite(rule)
