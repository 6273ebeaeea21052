"""Folds a scale and a shift of each channel, such as a batch norm, into the weights before it."""

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.constants.lazy import is_finite
from npu.compiler.ir.constants.narrow import Narrow
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Contract


def fold_batch_norms(graph: Graph) -> Graph:
    """add(mul(add(contract(x, w), bias), scale), shift)
    ->  add(contract(x, w * scale), bias * scale + shift)
    """
    shared: set[Node] = set()

    def linear(node: Node) -> tuple[Node, Node | None] | None:
        """The contraction and the bias of `contract(x, w) + bias`, if nothing else uses them."""
        bias = None
        if node not in shared and node.function == "add" and _is_per_column(node.inputs[1], node):
            node, bias = node.inputs
        if node in shared or not isinstance(node.op, Contract) or node.op.batch_rank:
            return None
        return (node, bias) if node.inputs[1].value is not None and node.dtype.kind == "f" else None

    def fold(node: Node) -> Node:
        if node.function not in ("mul", "add") or not _is_per_column(node.inputs[1], node):
            return node
        if (found := linear(node.inputs[0])) is None:
            return node
        (product, bias), operand = found, node.inputs[1]
        b = Builder(node.origin)
        if node.function == "add":
            return b.add(product, b.add(bias, operand)) if bias else node
        left, weights = product.inputs
        if isinstance(weights.value, Narrow):  # They would become floats.
            return node
        weights = b.mul(weights, b.reshape(operand, operand.shape[-1:]))
        product = Builder(product.origin).emit(product.op, left, weights)
        return b.add(product, b.mul(bias, operand)) if bias else product

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        result = fold(node.with_inputs(inputs))
        if graph.use_counts[node] > 1:
            shared.add(result)
        return result

    return graph.rewrite(rule)


def _is_per_column(operand: Node, node: Node) -> bool:
    """Whether `operand` is a finite constant that varies along `node`'s last axis at most."""
    if operand.value is None or node.shape != node.inputs[0].shape:
        return False
    return set(operand.shape[:-1]) <= {1} and is_finite(operand.value)
