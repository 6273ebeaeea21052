"""Arithmetic, logic and activations."""

import math
from functools import partial, reduce

from npu.compiler.frontend.operator import Context, element_type, operator
from npu.compiler.frontend.ops.atan2 import with_atan2_at_origin
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import DType

_DIRECT = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sqrt")},
    **{name: name.lower() for name in ("Exp", "Log", "Erf", "Tanh", "Sin", "Cos")},
    **{name: name.lower() for name in ("Floor", "Ceil", "Round", "And", "Or", "Xor", "Not")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}
_SWAPPED = {"Greater": "lt", "GreaterOrEqual": "le"}
_VARIADIC = {"Sum": "add", "Max": "max", "Min": "min"}
_MAX_UNROLLED_POWER = 16


@operator(*_DIRECT)
def direct(b: Context, *operands: Node) -> Node:
    return b.apply(_DIRECT[b.op_type], *operands)


@operator("Where")
def where(b: Context, condition: Node, if_true: Node, if_false: Node) -> Node:
    return with_atan2_at_origin(b, b.apply("select", condition, if_true, if_false))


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


@operator("Cast")
def cast(b: Context, x: Node) -> Node:
    b.ignore("saturate", "round_mode")  # They are for 8-bit floats.
    return b.convert(x, element_type(b.required("to")))


@operator("CastLike")
def cast_like(b: Context, x: Node, like: Node) -> Node:
    b.ignore("saturate", "round_mode")
    return b.convert(x, b.model_type(like, 1))


@operator("Pow")
def power(b: Context, x: Node, exponent: Node) -> Node:
    if exponent.data is not None and exponent.data.size == 1:
        value = exponent.data.item()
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
    for function, bound in (
        ("max", low or b.attribute("min")),
        ("min", high or b.attribute("max")),
    ):
        if bound is not None:
            x = b.apply(function, x, bound)
    return x


@operator("Relu")
def relu(b: Context, x: Node) -> Node:
    return b.apply("max", x, 0)


@operator("LeakyRelu", "PRelu")
def leaky_relu(b: Context, x: Node, slope: Node | None = None) -> Node:
    return b.apply("select", b.apply("lt", x, 0), b.mul(x, slope or b.attribute("alpha", 0.01)), x)


@operator("Shrink")
def shrink(b: Context, x: Node) -> Node:
    """ONNX's own body would cast the attributes to an integer operand's type, and wrap."""
    limit, bias = b.attribute("lambd", 0.5), b.attribute("bias", 0.0)
    real = x if x.dtype.kind == "f" else b.cast(x, DType.FP64)
    above = b.apply("select", b.apply("lt", limit, real), b.sub(real, bias), 0)
    return b.cast(b.apply("select", b.apply("lt", real, -limit), b.add(real, bias), above), x.dtype)


@operator("Sigmoid")
def sigmoid(b: Context, x: Node) -> Node:
    return b.div(1, b.add(b.apply("exp", b.apply("neg", x)), 1))


@operator("HardSigmoid")
def hard_sigmoid(b: Context, x: Node) -> Node:
    return _ramp(b, x, b.attribute("alpha", 0.2), b.attribute("beta", 0.5))


@operator("HardSwish")
def hard_swish(b: Context, x: Node) -> Node:
    return b.mul(x, _ramp(b, x, 1 / 6, 0.5))


def _ramp(b: Context, x: Node, slope: float, offset: float) -> Node:
    return b.apply("min", b.apply("max", b.add(b.mul(x, slope), offset), 0), 1)


@operator("Gelu")
def gelu(b: Context, x: Node) -> Node:
    if b.choice("approximate", "none", "tanh") == "tanh":
        inner = b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715), 1))
        gate = b.apply("tanh", b.mul(inner, math.sqrt(2 / math.pi)))
    else:
        gate = b.apply("erf", b.mul(x, math.sqrt(0.5)))
    return b.mul(b.mul(x, 0.5), b.add(gate, 1))


@operator("Mean")
def mean(b: Context, *operands: Node) -> Node:
    return b.div(reduce(b.add, operands), len(operands))


@operator("Elu")
def elu(b: Context, x: Node) -> Node:
    return _exponential_below_zero(b, x, x, b.attribute("alpha", 1.0))


@operator("Celu")
def celu(b: Context, x: Node) -> Node:
    alpha = b.attribute("alpha", 1.0)
    return _exponential_below_zero(b, x, b.div(x, alpha), alpha)


@operator("Selu")
def selu(b: Context, x: Node) -> Node:
    y = _exponential_below_zero(b, x, x, b.attribute("alpha", 1.6732632423543772))
    return b.mul(y, b.attribute("gamma", 1.0507009873554805))


def _exponential_below_zero(b: Context, x: Node, exponent: Node, alpha: float) -> Node:
    return b.apply("select", b.apply("lt", x, 0), b.mul(b.apply("expm1", exponent), alpha), x)


@operator("Softplus")
def softplus(b: Context, x: Node) -> Node:
    """In a form whose exponential cannot overflow."""
    tail = b.apply("log1p", b.apply("exp", b.apply("neg", b.apply("abs", x))))
    return b.add(b.apply("max", x, 0), tail)
