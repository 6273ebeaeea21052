"""Operators on quantised tensors: ONNX's, and those that ONNX Runtime's quantiser adds.

Each is its ordinary operator between a dequantisation and a quantisation. A product finds the
integers again (see `npu.compiler.ir.quantised`).
"""

from typing import Any

from npu.compiler.frontend.operator import Context, normal_axis, operator
from npu.compiler.frontend.ops.quantisation import along, dequantised
from npu.compiler.frontend.ops.recurrent import lstm
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import DType


def _passed_on(b: Context) -> dict[str, Any]:
    """The attributes not yet read, for the ordinary operator to check."""
    values = {name: b.attribute(name) for name in sorted(b.unread_attributes)}
    return {name: value for name, value in values.items() if value != []}


def _along(b: Context, axis: int, x: Node, scale: Node | None, zero: Node | None) -> Node:
    """`x` dequantised. If its parameters are lists, they are for this axis."""
    axis %= max(x.rank, 1)
    return dequantised(b, x, along(b, scale, x, axis), along(b, zero, x, axis))


def _requantised(b: Context, y: Node, like: Node, scale: Node, zero: Node | None = None) -> Node:
    return b.call("QuantizeLinear", y, scale, zero or b.constant(0, like.dtype))


@operator("MatMulInteger")
def matmul_integer(
    b: Context, x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None
) -> Node:
    return b.call("MatMul", _along(b, -2, x, None, x_zero), _along(b, -1, w, None, w_zero))


@operator("ConvInteger")
def convolution_integer(
    b: Context, x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None
) -> Node:
    operands = _along(b, 1, x, None, x_zero), _along(b, 0, w, None, w_zero)
    return b.call("Conv", *operands, **_passed_on(b))


@operator("QLinearMatMul")
def linear_matmul(b: Context, *given: Node) -> Node:
    y = b.call("MatMul", _along(b, -2, *given[:3]), _along(b, -1, *given[3:6]))
    return _requantised(b, y, given[0], *given[6:])


@operator("QLinearConv")
def linear_convolution(b: Context, *given: Node) -> Node:
    x, w = _along(b, 1, *given[:3]), _along(b, 0, *given[3:6])
    bias = [_along(b, 0, each, b.mul(given[1], given[4]), None) for each in given[8:]]
    return _requantised(b, b.call("Conv", x, w, *bias, **_passed_on(b)), given[0], *given[6:8])


@operator("com.microsoft.QGemm")
def gemm(b: Context, *given: Node) -> Node:
    bias, scale, zero = (*given[6:], None, None, None)[:3]
    flips = {name: int(b.attribute(name, 0) != 0) for name in ("transA", "transB")}
    x, w = _along(b, flips["transA"], *given[:3]), _along(b, 1 - flips["transB"], *given[3:6])
    shift = bias and b.mul(b.cast(bias, DType.FP32), b.mul(given[1], given[4]))
    alpha = b.attribute("alpha", 1.0)
    y = b.call("Gemm", x, w, shift, alpha=alpha, beta=alpha, **flips)
    return _requantised(b, y, given[0], scale, zero) if scale else y


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(b: Context, x: Node, w: Node, *given: Node | None) -> Node:
    x_scale, w_scale, x_zero, w_zero, bias = (*given, None, None, None)[:5]
    y = b.call("MatMul", _along(b, -2, x, x_scale, x_zero), _along(b, -1, w, w_scale, w_zero))
    return b.add(y, bias) if bias else y


@operator("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(b: Context, x: Node, *given: Node | None) -> list[Node]:
    """In floats: quantising one step's state would cost more than its product saves."""
    operands, parameters = given[2:7], (given[7:9], given[9:11])
    weights = []
    for values, pair in zip(given[:2], parameters, strict=True):
        if values is None or None in pair:
            raise ValueError("it needs both weights, with their scales and zero points")
        scale, zero = (p and b.reshape(p, (p.shape[0], *(p.shape[1:] or [1]), 1)) for p in pair)
        weights.append(dequantised(b, b.move_axis(values, 1, 2), scale, zero))
    return lstm(b, x, *weights, *operands)


@operator("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def binary(b: Context, *given: Node) -> Node:
    operands = _along(b, 0, *given[:3]), _along(b, 0, *given[3:6])
    return _requantised(b, b.call(_ordinary(b), *operands), given[0], *given[6:])


@operator("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu")
def activation(b: Context, *given: Node) -> Node:
    y = b.call(_ordinary(b), _along(b, 0, *given[:3]), **_passed_on(b))
    return _requantised(b, y, given[0], *given[3:])


@operator("com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool")
def pool(b: Context, *given: Node) -> Node:
    channels = -1 if b.attribute("channels_last", 0) else 1
    x = b.move_axis(_along(b, 0, *given[:3]), channels, 1)
    y = b.move_axis(b.call(_ordinary(b), x, **_passed_on(b)), 1, channels)
    return _requantised(b, y, given[0], *given[3:])


@operator("com.microsoft.QLinearSoftmax")
def softmax(b: Context, *given: Node) -> Node:
    x = _along(b, 0, *given[:3])
    axis = normal_axis(b.attribute("axis", -1), x.rank)
    if b.required("opset") >= 13:
        y = b.call("Softmax", x, axis=axis)
    else:
        y = b.reshape(b.call("Softmax", b.call("Flatten", x, axis=axis)), x.shape)
    return _requantised(b, y, given[0], *given[3:])


@operator("com.microsoft.QLinearConcat")
def concat(b: Context, scale: Node, zero: Node, *given: Node) -> Node:
    parts = [_along(b, 0, *given[start : start + 3]) for start in range(0, len(given), 3)]
    return _requantised(b, b.call("Concat", *parts, **_passed_on(b)), zero, scale, zero)


@operator("com.microsoft.QLinearWhere")
def where(b: Context, condition: Node, *given: Node) -> Node:
    y = b.apply("select", condition, _along(b, 0, *given[:3]), _along(b, 0, *given[3:6]))
    return _requantised(b, y, given[0], *given[6:])


def _ordinary(b: Context) -> str:
    return b.op_type.removeprefix("QLinear")
