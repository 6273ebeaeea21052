"""Reductions, and cumulative sums and products."""

import math
from collections.abc import Sequence

from npu.compiler.frontend.common.algebra import extreme_position, norm
from npu.compiler.frontend.common.dynamic_axes import (
    are_from_data,
    axis_flags,
    count_of,
    without_flagged,
)
from npu.compiler.frontend.common.indices import checked_indices
from npu.compiler.frontend.context import Context, normal_axis, operator
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Iota, Scan, Sizes
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.functions import reduction_identity

_PLAIN = {"ReduceSum": "add", "ReduceProd": "mul", "ReduceMax": "max", "ReduceMin": "min"}
_OF_FLOATS = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
_CAN_OVERFLOW = ("ReduceSum", "ReduceProd", "ReduceL1", "ReduceSumSquare")
_FUNCTIONS = {"CumSum": "add", "CumProd": "mul"}


@operator(*_PLAIN, *_OF_FLOATS, "ReduceMean", "ReduceL1", "ReduceSumSquare")
def reduction(b: Context, x: Node, given_axes: Node | None = None) -> Node:
    none_means_none, keeps = b.attribute("noop_with_empty_axes", 0), b.attribute("keepdims", 1)
    if given_axes is None or not are_from_data(given_axes):
        axes = b.axes(given_axes, x.rank) or ([] if none_means_none else list(range(x.rank)))
        result = _reduced(b, x, axes)
        return result if keeps else b.squeeze(result, axes)
    # Each axis becomes two, a kept one and a reduced one, of which one has its whole length.
    flags = axis_flags(b, given_axes, x.rank)
    halves = [
        dims.maximum(length * share, 1 - share)
        for length, flag in zip(x.shape, flags, strict=True)
        for share in (1 - flag, flag)
    ]
    result = b.reshape(_reduced(b, b.reshape(x, halves), range(1, len(halves), 2)), halves[::2])
    return result if keeps else without_flagged(b, result, flags, count_of(given_axes, "axes"))


def _reduced(b: Context, x: Node, axes: Sequence[int]) -> Node:
    if b.op_type in _OF_FLOATS and x.dtype.kind != "f":
        return b.cast(_reduced(b, b.cast(x, DType.FP64), axes), x.dtype)
    if x.dtype.kind in "iu" and b.op_type == "ReduceMean":
        return _integer_mean(b, x, axes)
    # Arithmetic on a shape has to stay a formula, which a detour through floats would prevent.
    if x.dtype.kind in "iu" and b.op_type in _CAN_OVERFLOW and not isinstance(x.op, Sizes):
        return _saturated(b, _formula(b, x, axes), _formula(b, b.cast(x, DType.FP64), axes))
    return _formula(b, x, axes)


def _saturated(b: Context, wrapped: Node, estimate: Node) -> Node:
    """`wrapped` is exact modulo the range of its type, so it is either right or far off."""
    error = b.apply("abs", b.sub(estimate, b.cast(wrapped, DType.FP64)))
    overflows = b.apply("lt", 2.0 ** (8 * wrapped.dtype.size_bytes - 1), error)
    return b.apply("select", overflows, b.cast(estimate, wrapped.dtype), wrapped)


def _integer_mean(b: Context, x: Node, axes: Sequence[int]) -> Node:
    """Exact, and rounded towards zero, even where the sum does not fit the type."""
    if x.dtype.size_bytes < DType.INT64.size_bytes:
        return b.cast(b.mean(b.cast(x, DType.INT64), axes), x.dtype)
    # There is no wider type, so quotients and remainders are summed apart.
    count = b.cast(b.sizes(dims.product(x.shape[axis] for axis in axes)), x.dtype)
    whole, rest = (b.reduce("add", b.apply(part, x, count), axes) for part in ("div", "rem"))
    whole, rest = b.add(whole, b.div(rest, count)), b.apply("rem", rest, count)
    too_high = b.apply("and", b.apply("lt", 0, whole), b.apply("lt", rest, 0))
    too_low = b.apply("and", b.apply("lt", whole, 0), b.apply("lt", 0, rest))
    return b.add(b.sub(whole, b.cast(too_high, x.dtype)), b.cast(too_low, x.dtype))


def _formula(b: Context, x: Node, axes: Sequence[int]) -> Node:
    match b.op_type:
        case "ReduceMean":
            return b.mean(x, axes)
        case "ReduceL1" | "ReduceL2":
            return norm(b, x, axes, int(b.op_type[-1]))
        case "ReduceSumSquare":
            return b.reduce("add", b.mul(x, x), axes)
        case "ReduceLogSum":
            return b.apply("log", b.reduce("add", x, axes))
        case "ReduceLogSumExp":
            peak = b.reduce("max", x, axes)
            shift = b.apply("select", b.apply("lt", b.apply("abs", peak), math.inf), peak, 0)
            total = b.reduce("add", b.apply("exp", b.sub(x, shift)), axes)
            return b.add(b.apply("log", total), shift)
    return b.reduce(_PLAIN[b.op_type], x, axes)


@operator("ArgMax", "ArgMin")
def arg_extreme(b: Context, x: Node) -> Node:
    axis, which = b.axis(0, x.rank), b.op_type.removeprefix("Arg").lower()
    result = extreme_position(b, x, axis, which, bool(b.attribute("select_last_index", 0)))
    # An empty axis has no position to give, unless the result is empty too.
    filled = (*x.shape[:axis], dims.minimum(x.shape[axis], 1), *x.shape[axis + 1 :])
    if dims.differ(dims.product(filled), dims.product(result.shape)):
        raise ValueError(f"axis {axis} of {x.type} is empty")
    if filled != result.shape:  # For dynamic lengths, this reshape makes the same check.
        zeros = b.broadcast(b.constant(0, DType.INT64), filled)
        result = b.add(result, b.reshape(zeros, result.shape))
    return result if b.attribute("keepdims", 1) else b.squeeze(result, [axis])


@operator(*_FUNCTIONS)
def cumulative(b: Context, x: Node, axis: Node) -> Node:
    axis = b.reshape(axis, ())
    if axis.data is not None:
        return _cumulative_along(b, x, normal_axis(b.integers(axis, "the axis")[0], x.rank))
    # For a dynamic axis, reshape to (before, axis, after).
    beyond = b.sub(b.emit(Iota(x.rank)), checked_indices(b, axis, x.rank))
    sides = b.apply("lt", beyond, 0), b.apply("eq", beyond, 0), b.apply("lt", 0, beyond)
    sizes = [b.reduce("mul", b.apply("select", each, b.sizes(x.shape), 1), [0]) for each in sides]
    folded = b.reshape(x, b.lengths(b.concat(sizes, 0), "the lengths"))
    return b.reshape(_cumulative_along(b, folded, 1), x.shape)


def _cumulative_along(b: Context, x: Node, axis: int) -> Node:
    function, backwards = _FUNCTIONS[b.op_type], b.attribute("reverse", 0)
    x = b.reverse(x, axis) if backwards else x
    if b.attribute("exclusive", 0):
        identity = b.constant(reduction_identity(function, x.dtype), x.dtype)
        x = b.slice(b.pad_axis(x, axis, 1, 0, identity), axis, 0, x.shape[axis])
    x = b.emit(Scan(function, axis), x)
    return b.reverse(x, axis) if backwards else x


@operator("LogCumSumExp")
def log_cumulative_sum_exp(b: Context, x: Node) -> Node:
    return b.emit(Scan("logaddexp", b.axis(0, x.rank)), x)
