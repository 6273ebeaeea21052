"""Chooses the rows that need logits before the product that computes them."""

from npu.compiler.decoding.builder import StepBuilder
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Contract, Elementwise, Reshape, Slice
from npu.isa import dims


def chosen_rows(builder: StepBuilder, logits: Node) -> Node:
    """rows(add(contract(hidden, w), bias))  ->  add(contract(rows(hidden), w), bias)

    `logits` is (sequences, tokens, vocabulary), and the result (rows, vocabulary).
    """
    hidden, steps = logits, []
    while source := _only_source(hidden):
        steps.append((hidden, source))
        is_product, hidden = isinstance(hidden.op, Contract), source
        if is_product:
            break
    b = Builder(logits.origin)
    rows = builder.logit_rows(b, b.reshape(hidden, (*builder.tokens.shape, hidden.shape[-1])))
    for node, source in reversed(steps):
        b, op = Builder(node.origin), node.op
        if isinstance(op, Slice):
            rows = b.slice(rows, 1, op.start, op.size, op.step)
        elif isinstance(op, Contract):
            rows = b.emit(op, rows, node.inputs[1])
        elif isinstance(op, Elementwise):
            operands = (
                rows if x is source else b.reshape(x, (1, x.shape[-1])) for x in node.inputs
            )
            rows = b.emit(op, *operands)
    return rows


def _only_source(node: Node) -> Node | None:
    """The one operand that has a row for each of its rows, if each needs only its own."""
    match node.op:
        case Contract(batch_rank=0, depth_rank=1):
            return node.inputs[0]
        case Reshape() if node.inputs[0].shape[-1:] == node.shape[-1:]:
            return node.inputs[0]
        case Slice(axis) if axis == node.rank - 1:
            return node.inputs[0]
        case Elementwise():
            varying = {x for x in node.inputs if dims.product(x.shape[:-1]) != 1}
            return varying.pop() if len(varying) == 1 else None
    return None
