"""Running sums and products."""

from npu.compiler.frontend.operator import Context, normal_axis, operator
from npu.compiler.frontend.ops.positions import checked_indices
from npu.compiler.frontend.ops.slicing import padded
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Iota, Scan
from npu.isa.functions import reduction_identity

_FUNCTIONS = {"CumSum": "add", "CumProd": "mul"}


@operator(*_FUNCTIONS)
def cumulative(b: Context, x: Node, axis: Node) -> Node:
    axis = b.reshape(axis, ())
    if axis.data is not None:
        return _along(b, x, normal_axis(b.integers(axis, "the axis")[0], x.rank))
    # An axis from data becomes the middle one of three.
    beyond = b.sub(b.emit(Iota(x.rank)), checked_indices(b, axis, x.rank))
    sides = b.apply("lt", beyond, 0), b.apply("eq", beyond, 0), b.apply("lt", 0, beyond)
    sizes = [b.reduce("mul", b.apply("select", each, b.sizes(x.shape), 1), [0]) for each in sides]
    folded = b.reshape(x, b.lengths(b.concat(sizes, 0), "the lengths"))
    return b.reshape(_along(b, folded, 1), x.shape)


def _along(b: Context, x: Node, axis: int) -> Node:
    function, backwards = _FUNCTIONS[b.op_type], b.attribute("reverse", 0)
    x = b.reverse(x, axis) if backwards else x
    if b.attribute("exclusive", 0):
        identity = b.constant(reduction_identity(function, x.dtype), x.dtype)
        x = b.slice(padded(b, x, axis, 1, 0, identity), axis, 0, x.shape[axis])
    x = b.emit(Scan(function, axis), x)
    return b.reverse(x, axis) if backwards else x


@operator("LogCumSumExp")
def log_cumulative_sum_exp(b: Context, x: Node) -> Node:
    return b.emit(Scan("logaddexp", b.axis(0, x.rank)), x)
