"""Rewrites an INT8 model as a float graph with fake quantisation, so one graph replays both ways.

A `FakeQuantize` node rounds and clips in the INT8 replay, and passes its operand on in the float
one. A calibrated model gets one on each operand of an INT8 product. In a model that is quantised
already, one replaces each quantiser, and the integers after it become floats.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import onnx

from npu.compiler.frontend.topology import subgraphs
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node, Op, under_views
from npu.compiler.ir.operators import Operators
from npu.compiler.ir.primitives import Concat, Contract, Gather, Reduce, Type, View
from npu.compiler.ir.quantised import viewed_operand
from npu.compiler.passes.quantisation import quantise
from npu.isa.dtypes import Array, DType

_RELU6_LIMIT = 6.0


@dataclass(frozen=True)
class FakeQuantize:
    """(x, scale, zero) -> (clip(round(x / scale) + zero) - zero) * scale, in the range of `to`.

    `floor` and `ceiling` bound `x` in floats too. They stand for an activation function that the
    quantising tool dropped, because the clipping does the same.
    """

    to: DType
    floor: float = -math.inf
    ceiling: float = math.inf

    def infer(self, x: Type, _scale: Type, _zero: Type) -> Type:
        return x

    def in_floats(self, x: Array) -> Array:
        return np.asarray(np.clip(x, self.floor, self.ceiling), x.dtype)

    def in_integers(self, x: Array, scale: Array, zero: Array) -> tuple[Array, int]:
        """The result, and how many of its values were clipped."""
        limits = np.iinfo(self.to.numpy)
        with np.errstate(over="ignore"):
            steps = np.rint(self.in_floats(x) / scale) + zero
        clipped = np.count_nonzero((steps < limits.min) | (steps > limits.max))
        kept = np.clip(np.nan_to_num(steps), limits.min, limits.max)
        return np.asarray((kept - zero) * scale, x.dtype), int(clipped)


def _fake(b: Builder, op: FakeQuantize, x: Node, scale: float | Array, zero: Node | int) -> Node:
    zero = zero if isinstance(zero, Node) else b.constant(zero, DType.FP32)
    return Node.make(cast(Op, op), (x, b.constant(scale, DType.FP32), zero), b.origin)


def with_calibrated_products(graph: Graph, ranges: quantise.ProductRanges) -> Graph:
    """contract(window(x), w)  ->  contract(window(fake_quantize(x)), fake_quantize(w))"""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node not in ranges or (weights := inputs[1].value) is None:
            return node.with_inputs(inputs)
        b, (left, right), views = Builder(node.origin), inputs, []
        source = quantise.source_of(left)
        while left is not source:
            views.append(left)
            left = cast(Node, viewed_operand(left))
        left = _fake(b, FakeQuantize(DType.UINT8), left, *quantise.activation_step(*ranges[node]))
        for view in reversed(views):
            operand = viewed_operand(view)
            left = view.with_inputs(tuple(left if x is operand else x for x in view.inputs))
        right = _fake(b, FakeQuantize(DType.INT8), right, quantise.weight_steps(weights), 0)
        return node.with_inputs((left, right))

    return graph.rewrite(rule)


def _quantises(operator: str) -> bool:
    return operator.startswith(("QuantizeLinear", "DynamicQuantizeLinear", "QLinear", "QGemm"))


def is_quantised(model: onnx.ModelProto) -> bool:
    """Whether any of its nodes quantises a tensor."""

    def among(nodes: Iterable[onnx.NodeProto]) -> bool:
        return any(
            _quantises(str(x.op_type)) or any(among(each.node) for each in subgraphs(x))
            for x in nodes
        )

    return among(model.graph.node) or any(among(each.node) for each in model.functions)


def with_float_activations(graph: Graph, operators: Operators) -> Graph:
    """contract(cast(round(x / scale) + zero, UINT8), w: INT8)
    ->  contract(fake_quantize(x / scale) + zero, w: FP32)
    """
    centred: dict[Node, Node] = {}

    def is_quantiser(node: Node) -> bool:
        # DynamicQuantizeLinear rounds its zero point too, which is a scalar.
        return node.rank > 0 and _quantises(operators.get(node.origin, ""))

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        b = Builder(node.origin)
        if node.function == "round" and is_quantiser(node):
            return inputs[0]
        is_cast = node.function == "cast" and node.dtype.kind in "iu"
        if not (is_cast and node.inputs[0].dtype is DType.FP32 and is_quantiser(node)):
            return _retyped(b, node, inputs)
        has_zero = node.inputs[0].function == "add"
        steps, zero = inputs[0].inputs if has_zero else (inputs[0], b.constant(0, DType.FP32))
        fake = _fake(b, _quantiser(node.dtype, steps, zero), steps, 1, zero)
        centred[result := b.add(fake, zero)] = fake
        return result

    floats = graph.rewrite(rule)
    # A zero point would add to a tensor's norm, and so hide its relative error.
    tensors = {name: centred.get(x, x) for name, x in floats.tensors.items()}
    return Graph(floats.inputs, floats.outputs, floats.definitions, tensors)


def _quantiser(to: DType, steps: Node, zero: Node) -> FakeQuantize:
    """A range that starts at zero stands for a ReLU, and one from zero to six for a ReLU6."""
    limits = np.iinfo(to.numpy)
    if zero.data is None or (zero.data != limits.min).any():
        return FakeQuantize(to)
    count, steps = limits.max - limits.min, under_views(steps)
    scale = steps.inputs[1].data if steps.function == "div" else None
    is_relu6 = scale is not None and np.allclose(scale * count, _RELU6_LIMIT, rtol=1e-3)
    return FakeQuantize(to, 0, count if is_relu6 else math.inf)


def _retyped(b: Builder, node: Node, inputs: Sequence[Node]) -> Node:
    """`node` on floats, where its operands were integers and some no longer are."""
    pairs = list(zip(node.inputs, inputs, strict=True))
    if all(old.dtype is new.dtype for old, new in pairs):
        return node.with_inputs(tuple(inputs))
    if node.function == "cast":
        return inputs[0] if node.dtype.kind in "iu" else b.cast(inputs[0], node.dtype)
    is_arithmetic = node.function in ("add", "sub", "mul", "min", "max", "select")
    if is_arithmetic or isinstance(node.op, View | Concat | Reduce | Contract):
        floats = (b.cast(x, DType.FP32) if x.dtype.kind in "iu" else x for x in inputs)
        return node.with_inputs(tuple(floats))
    if isinstance(node.op, Gather) and node.inputs[1].dtype is inputs[1].dtype:
        return node.with_inputs(tuple(inputs))
    # Anything else, such as an index or a loop's state, needs its integers back.
    whole = (x if x.dtype is y.dtype else b.cast(b.apply("round", x), y.dtype) for y, x in pairs)
    return node.with_inputs(tuple(whole))
