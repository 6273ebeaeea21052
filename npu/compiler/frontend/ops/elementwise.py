"""Elementwise arithmetic, comparisons, logic and casts."""

import math
from functools import partial, reduce

import numpy as np

from npu.compiler.frontend.context import Context, operator
from npu.compiler.frontend.conversions import ROUND_MODES, converted, from_bits, to_bits
from npu.compiler.frontend.tensors import element_type
from npu.compiler.ir.constants.lazy import whole
from npu.compiler.ir.element_types import EmulatedType, bits_of, stored_type
from npu.compiler.ir.graph import Node, under_views
from npu.isa.dtypes import DType

_DIRECT = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sqrt")},
    **{name: name.lower() for name in ("Exp", "Expm1", "Log", "Log1p", "Erf")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{name: name.lower() for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")},
    **{name: name.lower() for name in ("Floor", "Ceil", "Round", "And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor", "Not")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}
_SWAPPED = {"Greater": "lt", "GreaterOrEqual": "le"}
_VARIADIC = {"Sum": "add", "Max": "max", "Min": "min"}
_MAX_UNROLLED_POWER = 16
_SHIFTS = {"LEFT": "shl", "RIGHT": "shr"}


@operator(*_DIRECT)
def direct(b: Context, *operands: Node) -> Node:
    return b.apply(_DIRECT[b.op_type], *operands)


@operator("Where")
def where(b: Context, condition: Node, if_true: Node, if_false: Node) -> Node:
    return _with_atan2_at_origin(b, b.apply("select", condition, if_true, if_false))


@operator(*_SWAPPED)
def swapped(b: Context, x: Node, y: Node) -> Node:
    return b.apply(_SWAPPED[b.op_type], y, x)


@operator(*_VARIADIC)
def variadic(b: Context, *operands: Node) -> Node:
    return reduce(partial(b.apply, _VARIADIC[b.op_type]), operands)


@operator("Identity")
def identity(b: Context, x: Node) -> Node:
    return x


@operator("Dropout")
def dropout(
    b: Context, x: Node, ratio: Node | None = None, training: Node | None = None
) -> tuple[Node, Node]:
    b.ignore("ratio", "seed")
    if training is not None and any(b.integers(training, "training_mode")):
        raise ValueError("training mode is not supported")
    return x, b.broadcast(b.constant(1, DType.BOOL if b.opset >= 10 else x.dtype), x.shape)


@operator("Cast", "CastLike", strings=True)
def cast(b: Context, x: Node, like: Node | None = None) -> Node:
    to = b.model_type(like, 1) if like else element_type(b.required("to"))
    saturate, round_mode = b.attribute("saturate", 1), b.choice("round_mode", *ROUND_MODES)
    own = b.model_type(x, 0)
    # A tensor that was computed as a 16-bit float has not been rounded yet.
    is_exact = x.value is not None or not (isinstance(own, EmulatedType) and own.has_arithmetic)
    if own is to and is_exact:
        return x
    if own is EmulatedType.STRING:
        raise ValueError("a cast between strings and numbers is not supported")
    return converted(b, x, to, bool(saturate), round_mode)


@operator("Pow")
def power(b: Context, x: Node, exponent: Node) -> Node:
    if exponent.value is not None and exponent.value.size == 1:
        value = whole(exponent.value).item()
        if value in range(1, _MAX_UNROLLED_POWER + 1):
            return b.with_rank(reduce(b.mul, [x] * int(value)), exponent.rank)
    dtype = x.dtype if x.dtype.kind == "f" else DType.FP64
    return b.cast(b.apply("pow", b.cast(x, dtype), b.cast(exponent, dtype)), x.dtype)


@operator("Mod")
def modulo(b: Context, x: Node, y: Node) -> Node:
    remainder = b.apply("rem", x, y)
    if b.attribute("fmod", 0):
        return remainder
    signs_differ = b.apply("xor", b.apply("lt", remainder, 0), b.apply("lt", y, 0))
    moves = b.apply("and", signs_differ, b.apply("not", b.apply("eq", remainder, 0)))
    return b.apply("select", moves, b.add(remainder, y), remainder)


@operator("Reciprocal")
def reciprocal(b: Context, x: Node) -> Node:
    return b.div(1, x)


@operator("IsNaN")
def is_nan(b: Context, x: Node) -> Node:
    return b.apply("not", b.apply("eq", x, x))


@operator("Clip")
def clip(b: Context, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    """A bound that is left out is the type's own, so no infinity comes through."""
    least = largest = None
    if x.dtype.kind == "f":
        largest = float(np.finfo(x.dtype.numpy).max)
        least = -largest
    bounds = {"max": low or b.attribute("min", least), "min": high or b.attribute("max", largest)}
    for function, bound in bounds.items():
        if bound is not None:
            x = b.apply(function, x, bound)
    return x


@operator("Mean")
def mean(b: Context, *operands: Node) -> Node:
    return b.div(reduce(b.add, operands), len(operands))


@operator("BitShift")
def bit_shift(b: Context, x: Node, distance: Node) -> Node:
    if (direction := b.required("direction")) not in _SHIFTS:
        raise ValueError(f"the direction must be LEFT or RIGHT, not {direction!r}")
    return b.apply(_SHIFTS[direction], x, distance)


@operator("BitCast")
def bit_cast(b: Context, x: Node) -> Node:
    own, to = b.model_type(x, 0), element_type(b.required("to"))
    if bits_of(own) != bits_of(to) or to is EmulatedType.STRING:
        raise ValueError(f"cannot read the bits of {own.name} as {to.name}")
    x, stored = to_bits(b, x, own) if isinstance(own, EmulatedType) else x, stored_type(to)
    is_cast = x.dtype is stored or DType.BOOL in (x.dtype, stored)
    x = b.cast(x, stored) if is_cast else b.bitcast(x, stored)
    return from_bits(b, x, to) if isinstance(to, EmulatedType) else x


@operator("IsInf")
def is_infinite(b: Context, x: Node) -> Node:
    # An FP16 model uses this to find its own overflows.
    x = converted(b, x, b.model_type(x, 0), saturate=False)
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


def _with_atan2_at_origin(b: Context, select: Node) -> Node:
    """ONNX has no atan2, so torch exports `atan2(y, x)` and `angle` as

        a = Atan(y / x)
        Where(x < 0, Where(y > 0, a + pi, a - pi), a)

    That is NaN at the origin, so a `select` that ends this pattern is made to give 0 there. A
    spectrum's phase meets the origin in every empty bin: other runtimes' Fourier transforms often
    leave rounding noise there, but ours gives exact zeros.
    """
    if select.function != "select":
        return select
    is_left, turned, angle = select.inputs
    if angle.function != "atan" or (slope := angle.inputs[0]).function != "div":
        return select
    y, x = slope.inputs
    if not (_compares_with_zero(is_left, x) and turned.function == "select"):
        return select
    is_upper, *sides = turned.inputs
    if not (_compares_with_zero(is_upper, y) and all(_is_half_turn(n, angle) for n in sides)):
        return select
    at_origin = b.apply("and", b.apply("eq", x, 0), b.apply("eq", y, 0))
    return b.apply("select", at_origin, 0, select)


def _compares_with_zero(condition: Node, x: Node) -> bool:
    condition = under_views(condition)
    return condition.function in ("lt", "le") and _has_operands(condition, x, 0)


def _is_half_turn(turned: Node, angle: Node) -> bool:
    return turned.function in ("add", "sub") and _has_operands(turned, angle, math.pi)


def _has_operands(node: Node, tensor: Node, magnitude: float) -> bool:
    """In either order. The constant may have been rounded to FP16."""
    operands = list(map(under_views, node.inputs))
    numbers = [whole(x.value).item() for x in operands if x.value is not None and x.value.size == 1]
    is_close = any(math.isclose(abs(each), magnitude, rel_tol=1e-3) for each in numbers)
    return is_close and under_views(tensor) in operands
