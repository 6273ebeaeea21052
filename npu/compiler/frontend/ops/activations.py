"""Activation functions, including the softmaxes."""

import math

from npu.compiler.frontend.common.algebra import extreme_position
from npu.compiler.frontend.common.indices import counting
from npu.compiler.frontend.context import Context, operator
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dtypes import DType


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
    return gelu_of(b, x, b.choice("approximate", "none", "tanh") == "tanh")


def gelu_of(b: Builder, x: Node, with_tanh: bool) -> Node:
    if with_tanh:
        inner = b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715), 1))
        gate = b.apply("tanh", b.mul(inner, math.sqrt(2 / math.pi)))
    else:
        gate = b.apply("erf", b.mul(x, math.sqrt(0.5)))
    return b.mul(b.mul(x, 0.5), b.add(gate, 1))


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


@operator("Softmax", "LogSoftmax")
def softmax(b: Context, x: Node) -> Node:
    axes = _row_axes(b, x)
    shifted = b.sub(x, b.reduce("max", x, axes))
    powers = b.apply("exp", shifted)
    if b.op_type == "Softmax":
        return b.div(powers, b.reduce("add", powers, axes))
    # The peak's own 1 is kept out of the sum, where it would absorb the small terms.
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
    is_first = b.apply("eq", positions, extreme_position(b, rows, axes[0], "max"))
    return b.reshape(b.cast(is_first, x.dtype), x.shape)


def _row_axes(b: Context, x: Node) -> list[int]:
    """Before opset 13, a row is the axis together with all that follow it."""
    return [b.axis(-1, x.rank)] if b.opset >= 13 else list(range(b.axis(1, x.rank), x.rank))
