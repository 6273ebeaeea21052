"""Moves transposes and reshapes towards the outputs, out of the way of fusion."""

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.folding import fold
from npu.compiler.ir.graph import Graph, Node, Op
from npu.compiler.ir.primitives import (
    Broadcast,
    Concat,
    Contract,
    Elementwise,
    Reduce,
    Reshape,
    Transpose,
    Window,
)
from npu.isa.dims import Dims


def sink_views(graph: Graph) -> Graph:
    """relu(transpose(x))  ->  transpose(relu(x))
    add(reshape(contract(x, w)), bias)  ->  reshape(add(contract(x, w), bias))

    Adjacent transposes cancel, so a convolutional network is channels-last (NHWC) throughout. A
    reshape sinks only if that lets a contraction or a reduction fuse what follows as its epilogue.
    """
    epilogues: set[Node] = set()
    paddings: set[Node] = set()  # They stay channels-last, so that a window's rows are contiguous.
    for node in reversed(graph.nodes):
        if isinstance(node.op, Window) or node in paddings:
            paddings.update(each for each in node.inputs if isinstance(each.op, Concat))

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        b, op = Builder(node.origin), node.op
        if isinstance(op, Transpose):
            return b.transpose(inputs[0], op.order)
        if isinstance(op, Reshape):
            return b.reshape(inputs[0], op.shape)
        position = _leading_operand(node, inputs)
        if position is None or node in paddings:
            return fold(node.with_inputs(inputs))
        lead = inputs[position]
        is_only_use = graph.use_counts[node.inputs[position]] == 1
        if not isinstance(lead.op, Transpose):
            sunk = is_only_use and under_reshape(b, op, inputs, lead)
            return sunk or node.with_inputs(inputs)

        order = lead.op.order
        if isinstance(op, Reduce):
            op = Reduce(op.function, tuple(sorted(order[axis] for axis in op.axes)))
        elif isinstance(op, Concat):
            op = Concat(order[op.axis])
        inputs = tuple(b.transpose(x, lead.op.inverse) for x in inputs)
        sunk = is_only_use and under_reshape(b, op, inputs, inputs[position])
        return b.transpose(sunk or b.emit(op, *inputs), order)

    def under_reshape(b: Builder, op: Op, inputs: tuple[Node, ...], lead: Node) -> Node | None:
        if not (isinstance(lead.op, Reshape) and isinstance(op, Elementwise)):
            return None
        inner = lead.inputs[0]
        fusable = isinstance(inner.op, Contract | Reduce) or inner in epilogues
        shapes = [_before_reshape(each.shape, lead.shape, inner.shape) for each in inputs]
        if not fusable or None in shapes:
            return None
        operands = [b.reshape(x, s) for x, s in zip(inputs, shapes, strict=True) if s is not None]
        epilogues.add(result := b.emit(op, *operands))
        return b.reshape(result, lead.shape)

    return graph.rewrite(rule)


def _leading_operand(node: Node, inputs: tuple[Node, ...]) -> int | None:
    """The first operand that is neither constant nor broadcast: its layout is the one to keep."""
    if not isinstance(node.op, Elementwise | Reduce | Concat):
        return None
    for position, each in enumerate(inputs):
        pairs = zip(each.shape, node.shape, strict=True)
        repeated = node.function and any(size == 1 != full for size, full in pairs)
        if each.value is None and not isinstance(each.op, Broadcast) and not repeated:
            return position
    return None


def _before_reshape(operand: Dims, after: Dims, before: Dims) -> Dims | None:
    """The shape that an operand needs if it is applied before a reshape, if there is one."""
    if operand == after:
        return before
    trailing = operand
    while trailing[:1] == (1,):
        trailing = trailing[1:]
    count = len(trailing)
    if count > len(before) or (count and after[-count:] != before[-count:]):
        return None
    if any(size not in (1, full) for size, full in zip(trailing[::-1], after[::-1], strict=False)):
        return None
    return (1,) * (len(before) - count) + trailing
