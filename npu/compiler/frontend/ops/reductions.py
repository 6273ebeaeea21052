"""Reductions, and the softmaxes."""

import math
from collections.abc import Sequence

from npu.compiler.frontend.operator import Context, operator
from npu.compiler.frontend.ops.axes import are_from_data, axis_flags, count_of, without_flagged
from npu.compiler.frontend.ops.positions import counting
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Sizes
from npu.isa import dims
from npu.isa.dtypes import DType

_PLAIN = {"ReduceSum": "add", "ReduceProd": "mul", "ReduceMax": "max", "ReduceMin": "min"}
_OF_FLOATS = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
_CAN_OVERFLOW = ("ReduceSum", "ReduceProd", "ReduceL1", "ReduceSumSquare")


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


def norm(b: Context, x: Node, axes: Sequence[int], p: float) -> Node:
    if p <= 0:
        raise ValueError(f"p must be positive, not {p}")
    if p == 1:
        return b.reduce("add", b.apply("abs", x), axes)
    if p == 2:
        return b.apply("sqrt", b.reduce("add", b.mul(x, x), axes))
    # High powers overflow long before their root would.
    sizes = b.cast(b.apply("abs", x), DType.FP64)
    peak = b.reduce("max", sizes, axes)
    is_usable = b.apply("and", b.apply("lt", 0, peak), b.apply("lt", peak, math.inf))
    unit = b.apply("select", is_usable, peak, 1)
    total = b.reduce("add", b.apply("pow", b.div(sizes, unit), p), axes)
    return b.cast(b.mul(b.apply("pow", total, 1 / p), unit), x.dtype)


@operator("ArgMax", "ArgMin")
def arg_extreme(b: Context, x: Node) -> Node:
    axis = b.axis(0, x.rank)
    size = x.shape[axis]
    best = b.reduce("max" if b.op_type == "ArgMax" else "min", x, [axis])
    # A NaN makes `best` NaN, which equals nothing. As in NumPy, its position is the answer.
    found = b.apply("or", b.apply("eq", x, best), b.apply("not", b.apply("eq", x, x)))
    positions = counting(b, size, DType.INT64, x.rank - axis - 1)
    function, miss = ("max", 0) if b.attribute("select_last_index", 0) else ("min", size)
    result = b.reduce(function, b.apply("select", found, positions, b.sizes(miss)), [axis])
    return result if b.attribute("keepdims", 1) else b.squeeze(result, [axis])


@operator("Softmax", "LogSoftmax")
def softmax(b: Context, x: Node) -> Node:
    axes = _row_axes(b, x)
    shifted = b.sub(x, b.reduce("max", x, axes))
    powers = b.apply("exp", shifted)
    if b.op_type == "Softmax":
        return b.div(powers, b.reduce("add", powers, axes))
    # The peak's own 1 is kept out of the sum, where it would swallow what the others add.
    is_peak = b.apply("eq", shifted, 0)
    ties = b.sub(b.reduce("add", b.cast(is_peak, x.dtype), axes), 1)
    others = b.reduce("add", b.apply("select", is_peak, 0, powers), axes)
    return b.sub(shifted, b.apply("log1p", b.add(others, ties)))


@operator("Hardmax")
def hardmax(b: Context, x: Node) -> Node:
    axes = _row_axes(b, x)
    length = dims.product(x.shape[axis] for axis in axes)
    before, after = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
    rows = b.reshape(x, (*before, length, *after))
    positions = counting(b, length, DType.INT64, len(after))
    is_first = b.apply("eq", positions, b.call("ArgMax", rows, axis=axes[0]))
    return b.reshape(b.cast(is_first, x.dtype), x.shape)


def _row_axes(b: Context, x: Node) -> list[int]:
    """Before opset 13, a row is the axis together with all that follow it."""
    return [b.axis(-1, x.rank)] if b.opset >= 13 else list(range(b.axis(1, x.rank), x.rank))
