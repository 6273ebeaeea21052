"""Quantised tensors, and integer GEMMs on them.

Every form of quantised model is imported in QDQ form: float operators on `Dequantize` nodes. A
matrix product then looks through the views and padding on its operands, applies the same to the
integers underneath, and multiplies those on the MME.
"""

from collections.abc import Callable
from typing import NamedTuple

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.constants.lazy import chunks
from npu.compiler.ir.graph import Node, under_views
from npu.compiler.ir.primitives import (
    Broadcast,
    Concat,
    Contract,
    Dequantize,
    Reshape,
    Slice,
    Transpose,
    View,
    Window,
)
from npu.isa import dims
from npu.isa.dims import Dims
from npu.isa.dtypes import DType
from npu.isa.instructions import BYTE_TYPES

# With a larger K, the INT32 accumulator could overflow where the float product would not.
MAX_SCALED_DEPTH = (2**31 - 1) // 255**2


class Quantised(NamedTuple):
    """(values - zero) * scale. All have one rank.

    For integer values `zero` is INT32, as the result is if unscaled. For FP8 and FP4 both are FP32.
    """

    values: Node
    zero: Node
    scale: Node | None

    @classmethod
    def of(cls, node: Node) -> "Quantised | None":
        if not isinstance(node.op, Dequantize):
            return None
        values, zero, *scale = node.inputs
        return cls(values, zero, scale[0] if scale else None)

    @property
    def parameters(self) -> tuple[Node, ...]:
        return (self.zero, self.scale) if self.scale else (self.zero,)

    def varies_along(self, axes: range) -> bool:
        return any(each.shape[axis] != 1 for each in self.parameters for axis in axes)

    def map_parameters(self, values: Node, move: Callable[[Node], Node]) -> "Quantised":
        """These `values`, with `move` applied to the zero point and the scale."""
        return Quantised(values, move(self.zero), self.scale and move(self.scale))


def rounded_steps(b: Builder, steps: Node, zero: Node) -> Node:
    """round(steps) + zero, as floats. `steps` is a tensor divided by its scale. Ties go to even."""
    rounded = b.apply("round", steps)
    return rounded if is_zero(zero) else b.add(rounded, b.cast(zero, steps.dtype))


def is_zero(node: Node) -> bool:
    value = under_views(node).value
    return value is not None and not any(each.any() for each in chunks(value))


def viewed_operand(node: Node) -> Node | None:
    """What `node` is a view of, or is made of by padding it with zeros."""
    if isinstance(node.op, View):
        return node.inputs[0]
    if not isinstance(node.op, Concat):
        return None
    parts = [each for each in node.inputs if not is_zero(each)]
    return parts[0] if len(parts) == 1 else None


def as_quantised(
    b: Builder, node: Node, source: Callable[[Node], Quantised | None] = Quantised.of
) -> Quantised | None:
    """`node` in integers, if it is made by views and padding from a node that `source` knows."""
    views = []
    while (found := source(node)) is None:
        views.append(node)
        if (operand := viewed_operand(node)) is None:
            return None
        node = operand
    for view in reversed(views):
        found = found and _viewed(b, found, view)
    return found


def _viewed(b: Builder, x: Quantised, view: Node) -> Quantised | None:
    match op := view.op:
        case Transpose(order):
            return x.map_parameters(b.transpose(x.values, order), lambda p: b.transpose(p, order))
        case Broadcast(shape):
            return x._replace(values=b.broadcast(x.values, shape))
        case Slice(axis):
            values = b.emit(op, x.values)
            return x.map_parameters(values, lambda p: p if p.shape[axis] == 1 else b.emit(op, p))
        case Window() if not x.varies_along(range(x.values.rank - 1)):
            return x.map_parameters(b.emit(op, x.values), lambda p: b.with_rank(p, view.rank))
        case Concat(axis) if not x.varies_along(range(axis, axis + 1)):
            filler, padded = b.cast(x.zero, x.values.dtype), viewed_operand(view)
            parts = [x.values if p is padded else b.broadcast(filler, p.shape) for p in view.inputs]
            return x._replace(values=b.concat(parts, axis))
        case Reshape(shape):
            found = {p: _after_reshape(p.shape, x.values.shape, shape) for p in x.parameters}
            shapes = {each: new for each, new in found.items() if new is not None}
            if len(shapes) == len(found):
                values = b.reshape(x.values, shape)
                return x.map_parameters(values, lambda p: b.reshape(p, shapes[p]))
    return None


def _after_reshape(parameter: Dims, before: Dims, after: Dims) -> Dims | None:
    """The shape in which a parameter still broadcasts to its reshaped tensor, if there is one."""
    varying = [axis for axis, size in enumerate(parameter) if size != 1]
    if not varying:
        return (1,) * len(after)
    span = slice(varying[0], varying[-1] + 1)
    tails = [dims.product(after[axis:]) for axis in range(len(after) + 1)]
    bounds = [dims.product(before[axis:]) for axis in (span.start, span.stop)]
    if parameter[span] != before[span] or not all(each in tails for each in bounds):
        return None
    start, stop = map(tails.index, bounds)
    return tuple(size if start <= axis < stop else 1 for axis, size in enumerate(after))


def integer_product(
    b: Builder, op: Contract, left: Quantised | None, right: Quantised | None
) -> Node | None:
    """The contraction as an 8-bit GEMM with zero-point correction, or None if it cannot be one.

    sum((x - p) * (w - q)) = sum(x * w) - p * sum(w - q) - q * sum(x)
    """
    if not (left and right and {left.values.dtype, right.values.dtype} <= set(BYTE_TYPES)):
        return None
    sums = b.emit(op, left.values, right.values)
    batch, outer = op.batch_rank, sums.rank - 1
    row_depth, column_depth = range(outer, left.values.rank), range(batch, batch + 1)
    if left.varies_along(row_depth) or right.varies_along(column_depth):
        return None
    if (left.scale is None) != (right.scale is None):
        return None
    depth = right.values.shape[batch]
    if left.scale and isinstance(depth, int) and depth > MAX_SCALED_DEPTH:
        return None

    def by_row(x: Node) -> Node:
        return b.reshape(x, (*x.shape[:outer], 1))

    def by_column(x: Node) -> Node:
        return b.reshape(x, (*x.shape[:batch], *(1,) * (outer - batch), x.shape[-1]))

    if not is_zero(left.zero):
        totals = b.reduce("add", centred(b, right), column_depth)
        sums = b.sub(sums, b.mul(by_row(left.zero), by_column(totals)))
    if not is_zero(right.zero):
        totals = b.reduce("add", b.cast(left.values, DType.INT32), row_depth)
        sums = b.sub(sums, b.mul(by_row(totals), by_column(right.zero)))
    if not (left.scale and right.scale):
        return sums
    return b.mul(b.cast(sums, DType.FP32), b.mul(by_row(left.scale), by_column(right.scale)))


def centred(b: Builder, x: Quantised) -> Node:
    """Its values less its zero point, in that one's type."""
    values = b.cast(x.values, x.zero.dtype)
    return values if is_zero(x.zero) else b.sub(values, x.zero)
