"""Post-training static quantisation: GEMMs with constant weights become INT8."""

from collections.abc import Callable, Container, Mapping

import numpy as np

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.constants.lazy import Tensor, is_finite
from npu.compiler.ir.constants.lazy_ops import mapped, reduced
from npu.compiler.ir.folding import literal
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Contract, Elementwise, Slice
from npu.compiler.ir.quantised import (
    MAX_SCALED_DEPTH,
    Quantised,
    as_quantised,
    integer_product,
    rounded_steps,
    viewed_operand,
)
from npu.compiler.partition.stages import unconditional_nodes
from npu.errors import InputError, quoted
from npu.isa.dtypes import Array, DType

# Runs a graph on samples. For each output it gives the range to keep, which includes zero.
Calibration = Callable[[Graph], Mapping[str, tuple[float, float]]]
# For each product to quantise, the range of its left operand.
ProductRanges = Mapping[Node, tuple[float, float]]

_WEIGHT_STEPS, ACTIVATION_STEPS = 127, 255
# The product of two scales must not underflow.
_SMALLEST_SCALE = 2.0**-60


def product_ranges(graph: Graph, calibration: Calibration, kept: Container[Node]) -> ProductRanges:
    """Chooses the products to quantise.

    These stay in floats: the `kept` nodes, products of two activations, and the bodies of branches
    and loops.
    """
    products = [x for x in unconditional_nodes(graph) if _can_quantise(x) and x not in kept]
    sources = {each: source_of(each.inputs[0]) for each in products}
    names = {x: str(number) for number, x in enumerate(dict.fromkeys(sources.values()))}
    observed = calibration(Graph(graph.inputs, {n: x for x, n in names.items()}, graph.definitions))
    ranges = {}
    for node, source in sources.items():
        low, high = observed[names[source]]
        if not np.isfinite(high - low):
            raise InputError(
                f"calibration: the samples give node {quoted(node.origin)} an input that is "
                "infinite or NaN; use real inputs"
            )
        if low != high:  # Or the samples say nothing of its size, and any scale would be a guess.
            ranges[node] = low, high
    return ranges


def quantise_products(graph: Graph, ranges: ProductRanges) -> Graph:
    """contract(window(x), w)  ->  mul(contract(window(x: UINT8), w: INT8) - offsets, scales)

    Weights are symmetric and per channel. Activations are asymmetric and per tensor.
    """
    replacements: dict[Node, Node] = {}
    activations: dict[Node, Quantised] = {}
    weights: dict[Node, Quantised] = {}

    def in_int8(node: Node, op: Contract, left: Node) -> Node | None:
        b, source, right = Builder(node.origin), source_of(node.inputs[0]), node.inputs[1]
        if (x := replacements[source]) not in activations:
            activations[x] = _activation(b, x, *ranges[node])
        if right not in weights and right.value is not None:
            weights[right] = _weights(b, right.value)
        return integer_product(b, op, as_quantised(b, left, activations.get), weights[right])

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        result = None
        if node in ranges and isinstance(node.op, Contract):
            result = in_int8(node, node.op, inputs[0])
        replacements[node] = result or node.with_inputs(inputs)
        return replacements[node]

    return graph.rewrite(rule)


def _can_quantise(node: Node) -> bool:
    if not isinstance(node.op, Contract) or node.dtype is not DType.FP32:
        return False
    data = node.inputs[1].value
    if data is None or not data.size or data.shape[-2] > MAX_SCALED_DEPTH:
        return False
    return is_finite(data)


def source_of(node: Node) -> Node:
    """The tensor to quantise: the one before im2col, but after a slice, which has its own range."""
    while not isinstance(node.op, Slice) and (operand := viewed_operand(node)):
        node = operand
    return node


def activation_step(low: float, high: float) -> tuple[float, int]:
    """The scale and the zero point for this range."""
    step = max((high - low) / ACTIVATION_STEPS, _SMALLEST_SCALE)
    return step, round(-low / step)


def weight_steps(data: Tensor) -> Array:
    """The scale of each column."""
    peaks = reduced("max", mapped(np.abs, data.dtype, data), (len(data.shape) - 2,))
    return np.maximum(peaks / _WEIGHT_STEPS, _SMALLEST_SCALE)


def _activation(b: Builder, x: Node, low: float, high: float) -> Quantised:
    step, zero_point = activation_step(low, high)
    zero = b.with_rank(b.constant(zero_point, DType.INT32), x.rank)
    scale = b.with_rank(b.constant(step, DType.FP32), x.rank)
    steps = rounded_steps(b, b.mul(x, 1 / step), zero)
    return Quantised(b.emit(Elementwise("saturate", DType.UINT8), steps), zero, scale)


def _weights(b: Builder, data: Tensor) -> Quantised:
    rank, steps = len(data.shape), weight_steps(data)
    zero = b.with_rank(b.constant(0, DType.INT32), rank)
    values = mapped(lambda x, step: np.rint(x / step), DType.INT8.numpy, data, steps)
    return Quantised(literal(values, DType.INT8, b.origin), zero, b.constant(steps, DType.FP32))
