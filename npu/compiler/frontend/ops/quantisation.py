"""Quantisation, and operators on quantised tensors: ONNX's, and those that ONNX Runtime adds.

A quantised operator becomes its float operator between a dequantisation and a quantisation. A
matrix product then recovers the integer operands (see `npu.compiler.ir.quantised`).
DynamicQuantizeLinear is expanded from ONNX's own function body.
"""

from collections.abc import Callable, Sequence
from typing import Any

from npu.compiler.frontend.context import Context, normal_axis, operator
from npu.compiler.frontend.conversions import converted, saturated
from npu.compiler.frontend.ops.recurrent import lstm
from npu.compiler.frontend.tensors import element_type
from npu.compiler.ir.constants.lazy import chunks, sample
from npu.compiler.ir.element_types import ElementType, EmulatedType
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Dequantize
from npu.compiler.ir.quantised import is_zero, rounded_steps
from npu.isa import dims
from npu.isa.dtypes import DType

_HALVES = (EmulatedType.FP16, EmulatedType.BF16)


def dequantised(b: Context, x: Node, scale: Node | None, zero: Node | None) -> Node:
    """The parameters broadcast to `x`. With no scale, the result is INT32."""
    is_float = x.dtype is DType.FP32 and scale is not None  # FP8 or FP4.
    if not (x.dtype.kind in "iu" or is_float) or (zero and zero.dtype is not x.dtype):
        raise ValueError(f"{x.type} must be integers, of the type of its zero point")
    wide = DType.FP32 if is_float else DType.INT32
    zero = b.cast(zero, wide) if zero else b.constant(0, wide)
    parameters = [zero, b.cast(scale, DType.FP32)] if scale else [zero]
    return b.emit(Dequantize(), x, *(_collapsed(b, b.with_rank(p, x.rank)) for p in parameters))


def _collapsed(b: Context, parameter: Node) -> Node:
    """A scalar in place of a constant whose elements are all equal, as most zero points are."""
    if (value := parameter.value) is None or not value.size:
        return parameter
    first = sample(value).flat[0]
    if not all((each == first).all() for each in chunks(value)):
        return parameter
    return b.with_rank(b.constant(first, parameter.dtype), parameter.rank)


def per_axis(b: Context, parameter: Node | None, x: Node, axis: int) -> Node | None:
    """A list of scales or zero points, shaped to broadcast along that axis of `x`."""
    if parameter is None or parameter.rank > 1:
        return parameter
    if dims.product(parameter.shape) == 1:
        return b.reshape(parameter, ())
    return b.reshape(parameter, parameter.shape + (1,) * (x.rank - 1 - axis))


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(b: Context, x: Node, scale: Node, zero: Node | None = None) -> Node:
    declared, precision = b.attribute("output_dtype"), b.attribute("precision")
    saturate, of_zero = bool(b.attribute("saturate", 1)), b.model_type(zero, 2) if zero else None
    to = element_type(declared) if declared else of_zero or DType.UINT8
    if not _is_quantised(to) or of_zero not in (None, to):
        raise ValueError("the result must be integers, FP8 or FP4, of the type of the zero point")
    divided_in = element_type(precision) if precision else DType.FP32

    def convert(x: Node, scale: Node | None, zero: Node | None) -> Node:
        assert scale is not None
        steps = b.convert(b.div(b.convert(x, divided_in), b.convert(scale, divided_in)), divided_in)
        zero = zero or b.constant(0, to.in_registers)
        if to.in_registers.kind == "f":
            result = converted(b, steps if is_zero(zero) else b.add(steps, zero), to, saturate)
        elif isinstance(to, EmulatedType):
            result = saturated(b, rounded_steps(b, steps, zero), to)
        else:
            result = b.cast(rounded_steps(b, steps, zero), to)  # Saturates.
        if result.rank != x.rank or any(map(dims.differ, result.shape, x.shape)):
            raise ValueError(f"the scale or the zero point does not suit {x.type}")
        return result

    return _at_granularity(b, x, scale, zero, convert)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(b: Context, x: Node, scale: Node, zero: Node | None = None) -> Node:
    if not _is_quantised(own := b.model_type(x, 0)):
        raise ValueError(f"it takes integers, FP8 or FP4, not {own.name}")
    y = _at_granularity(b, x, scale, zero, lambda *operands: dequantised(b, *operands))
    declared = b.attribute("output_dtype")
    to = element_type(declared) if declared else b.model_type(scale, 1)
    if to is EmulatedType.FP8E8M0:
        return y
    # Rounding a weight to 16 bits would make it take 16 bits.
    is_weight = all(each is None or each.value is not None for each in (x, scale, zero))
    return y if is_weight and to in _HALVES else b.convert(y, to)


def _is_quantised(kind: ElementType) -> bool:
    return kind.bits <= 8 if isinstance(kind, EmulatedType) else kind.kind in "iu"


def _at_granularity(
    b: Context,
    x: Node,
    scale: Node,
    zero: Node | None,
    convert: Callable[[Node, Node | None, Node | None], Node],
) -> Node:
    """Shape the operands so that they broadcast: per tensor, per axis or per block."""
    block = b.attribute("block_size", 0)
    if zero and dims.product(zero.shape) == 1:
        zero = b.reshape(zero, ())
    if not block and dims.product(scale.shape) == 1:
        b.ignore("axis")
        return convert(x, b.reshape(scale, ()), zero)
    axis = b.axis(1, x.rank)
    if block < 0 or scale.rank != (x.rank if block else 1):
        raise ValueError(
            f"a scale of {scale.type} and a block size of {block} do not suit {x.type}"
        )
    if not block:
        return convert(x, per_axis(b, scale, x, axis), per_axis(b, zero, x, axis))

    length = x.shape[axis]
    count = (length + block - 1) // block
    if dims.differ(count, scale.shape[axis]):
        raise ValueError(f"{x.type} has {count} blocks of {block}, but the scale is {scale.type}")

    def in_blocks(each: Node, size: int) -> Node:
        return b.reshape(each, (*each.shape[:axis], count, size, *each.shape[axis + 1 :]))

    whole = b.pad_axis(x, axis, 0, count * block - length, b.constant(0, x.dtype))
    zero = in_blocks(zero, 1) if zero and zero.rank else zero
    y = convert(in_blocks(whole, block), in_blocks(scale, 1), zero)
    return b.slice(b.reshape(y, whole.shape), axis, 0, length)


def _remaining_attributes(b: Context) -> dict[str, Any]:
    """The attributes not yet read, for the float operator to check."""
    values = {name: b.attribute(name) for name in sorted(b.unread_attributes)}
    return {name: value for name, value in values.items() if value != []}


def _operands(b: Context, given: Sequence[Any], *axes: int) -> list[Node]:
    """Dequantise a tensor for each of `axes`, along which its parameters may vary.

    `given` starts with a triple for each: the values, the scale and the zero point.
    """
    operands = []
    for number, axis in enumerate(axes):
        x, scale, zero = (given[3 * number + n] for n in range(3))
        axis %= max(x.rank, 1)
        operands.append(dequantised(b, x, per_axis(b, scale, x, axis), per_axis(b, zero, x, axis)))
    return operands


def _requantised(b: Context, y: Node, like: Node, scale: Node, zero: Node | None = None) -> Node:
    return b.call("QuantizeLinear", y, scale, zero or b.constant(0, like.dtype))


@operator("MatMulInteger")
def matmul_integer(
    b: Context, x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None
) -> Node:
    return b.call("MatMul", *_operands(b, (x, None, x_zero, w, None, w_zero), -2, -1))


@operator("ConvInteger")
def convolution_integer(
    b: Context, x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None
) -> Node:
    operands = _operands(b, (x, None, x_zero, w, None, w_zero), 1, 0)
    return b.call("Conv", *operands, **_remaining_attributes(b))


@operator("QLinearMatMul")
def linear_matmul(b: Context, *given: Node) -> Node:
    return _requantised(b, b.call("MatMul", *_operands(b, given, -2, -1)), given[0], *given[6:])


@operator("QLinearConv")
def linear_convolution(b: Context, *given: Node) -> Node:
    x, w = _operands(b, given, 1, 0)
    bias = _operands(b, (given[8], b.mul(given[1], given[4]), None), 0) if given[8:] else []
    y = b.call("Conv", x, w, *bias, **_remaining_attributes(b))
    return _requantised(b, y, given[0], *given[6:8])


@operator("com.microsoft.QGemm")
def gemm(b: Context, *given: Node) -> Node:
    bias, scale, zero = (*given[6:], None, None, None)[:3]
    flips = {name: int(b.attribute(name, 0) != 0) for name in ("transA", "transB")}
    x, w = _operands(b, given, flips["transA"], 1 - flips["transB"])
    shift = bias and b.mul(b.cast(bias, DType.FP32), b.mul(given[1], given[4]))
    alpha = b.attribute("alpha", 1.0)
    y = b.call("Gemm", x, w, shift, alpha=alpha, beta=alpha, **flips)
    return _requantised(b, y, given[0], scale, zero) if scale else y


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(b: Context, x: Node, w: Node, *given: Node | None) -> Node:
    x_scale, w_scale, x_zero, w_zero, bias = (*given, None, None, None)[:5]
    y = b.call("MatMul", *_operands(b, (x, x_scale, x_zero, w, w_scale, w_zero), -2, -1))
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
    y = b.call(_float_operator(b), *_operands(b, given, 0, 0))
    return _requantised(b, y, given[0], *given[6:])


@operator("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearLeakyRelu")
def activation(b: Context, *given: Node) -> Node:
    y = b.call(_float_operator(b), *_operands(b, given, 0), **_remaining_attributes(b))
    return _requantised(b, y, given[0], *given[3:])


@operator("com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool")
def pool(b: Context, *given: Node) -> Node:
    channels = -1 if b.attribute("channels_last", 0) else 1
    x = b.move_axis(_operands(b, given, 0)[0], channels, 1)
    y = b.move_axis(b.call(_float_operator(b), x, **_remaining_attributes(b)), 1, channels)
    return _requantised(b, y, given[0], *given[3:])


@operator("com.microsoft.QLinearSoftmax")
def softmax(b: Context, *given: Node) -> Node:
    (x,) = _operands(b, given, 0)
    axis = normal_axis(b.attribute("axis", -1), x.rank)
    if b.required("opset") >= 13:
        y = b.call("Softmax", x, axis=axis)
    else:
        y = b.reshape(b.call("Softmax", b.call("Flatten", x, axis=axis)), x.shape)
    return _requantised(b, y, given[0], *given[3:])


@operator("com.microsoft.QLinearConcat")
def concat(b: Context, scale: Node, zero: Node, *given: Node) -> Node:
    parts = _operands(b, given, *(0 for _ in given[::3]))
    return _requantised(b, b.call("Concat", *parts, **_remaining_attributes(b)), zero, scale, zero)


@operator("com.microsoft.QLinearWhere")
def where(b: Context, condition: Node, *given: Node) -> Node:
    y = b.apply("select", condition, *_operands(b, given, 0, 0))
    return _requantised(b, y, given[0], *given[6:])


def _float_operator(b: Context) -> str:
    return b.op_type.removeprefix("QLinear")
