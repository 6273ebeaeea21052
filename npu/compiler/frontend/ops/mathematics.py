"""The rarer functions of one element: trigonometry, signs and bits."""

import math

from npu.compiler.frontend.operator import Context, element_type, operator
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import DType

_DIRECT = {
    **{name: name.lower() for name in ("Log1p", "Expm1", "Tan", "Asin", "Acos", "Atan")},
    **{name: name.lower() for name in ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor", "Not")},
}
_SHIFTS = {"LEFT": "shl", "RIGHT": "shr"}


@operator(*_DIRECT)
def direct(b: Context, *operands: Node) -> Node:
    return b.apply(_DIRECT[b.op_type], *operands)


@operator("BitShift")
def bit_shift(b: Context, x: Node, distance: Node) -> Node:
    if (direction := b.required("direction")) not in _SHIFTS:
        raise ValueError(f"the direction must be LEFT or RIGHT, not {direction!r}")
    return b.apply(_SHIFTS[direction], x, distance)


@operator("BitCast")
def bit_cast(b: Context, x: Node) -> Node:
    to = element_type(b.required("to"))
    x = b.cast(x, b.model_type(x, 0))
    if x.dtype is to:
        return b.cast(x, to.in_registers)
    if DType.BOOL in (x.dtype, to) and x.dtype.size_bytes == to.size_bytes:
        return b.cast(x, to)
    return b.cast(b.bitcast(x, to), to.in_registers)


@operator("IsInf")
def is_infinite(b: Context, x: Node) -> Node:
    x = b.convert(x, b.model_type(x, 0))  # An FP16 model uses this to find its own overflows.
    above, below = (
        b.apply("and", b.apply("eq", x, infinity), bool(b.attribute(name, 1)))
        for name, infinity in (("detect_positive", math.inf), ("detect_negative", -math.inf))
    )
    return b.apply("or", above, below)


@operator("Sign")
def sign(b: Context, x: Node) -> Node:
    """Zero and NaN stay as they are."""
    rest = x if x.dtype.kind == "u" else b.apply("select", b.apply("lt", x, 0), -1, x)
    return b.apply("select", b.apply("lt", 0, x), 1, rest)
