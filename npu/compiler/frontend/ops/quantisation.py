"""QuantizeLinear and DequantizeLinear. DynamicQuantizeLinear is ONNX's own function of them."""

from collections.abc import Callable

from npu.compiler.frontend.operator import Context, element_type, operator
from npu.compiler.frontend.ops.slicing import padded
from npu.compiler.ir.graph import Node
from npu.compiler.ir.quantised import Quantised, quantise, simplest
from npu.isa import dims
from npu.isa.dtypes import DType


def dequantised(b: Context, x: Node, scale: Node | None, zero: Node | None) -> Node:
    """The parameters broadcast to `x`. With no scale, the result is INT32."""
    if x.dtype.kind not in "iu" or (zero and zero.dtype is not x.dtype):
        raise ValueError(f"{x.type} must be integers, of the type of its zero point")
    zero = b.cast(zero, DType.INT32) if zero else b.constant(0, DType.INT32)
    given = Quantised(x, zero, scale and b.cast(scale, DType.FP32))
    return given.moved(x, lambda each: simplest(b, b.with_rank(each, x.rank))).node(b)


def along(b: Context, parameter: Node | None, x: Node, axis: int) -> Node | None:
    """A list of scales or zero points, shaped to broadcast along that axis of `x`."""
    if parameter is None or parameter.rank > 1:
        return parameter
    if dims.product(parameter.shape) == 1:
        return b.reshape(parameter, ())
    return b.reshape(parameter, parameter.shape + (1,) * (x.rank - 1 - axis))


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(b: Context, x: Node, scale: Node, zero: Node | None = None) -> Node:
    b.ignore("saturate")  # It is for 8-bit floats.
    declared, precision = b.attribute("output_dtype"), b.attribute("precision")
    dtype = element_type(declared) if declared else zero.dtype if zero else DType.UINT8
    if dtype.kind not in "iu" or (zero and zero.dtype is not dtype):
        raise ValueError("the result must be integers, of the type of the zero point")
    divided_in = element_type(precision) if precision else DType.FP32

    def convert(x: Node, scale: Node | None, zero: Node | None) -> Node:
        assert scale is not None
        steps = b.convert(b.div(b.convert(x, divided_in), b.convert(scale, divided_in)), divided_in)
        result = quantise(b, steps, zero or b.constant(0, dtype), dtype)
        if result.rank != x.rank or any(map(dims.differ, result.shape, x.shape)):
            raise ValueError(f"the scale or the zero point does not suit {x.type}")
        return result

    return _at_granularity(b, x, scale, zero, convert)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(b: Context, x: Node, scale: Node, zero: Node | None = None) -> Node:
    y = _at_granularity(b, x, scale, zero, lambda *operands: dequantised(b, *operands))
    declared = b.attribute("output_dtype")
    return b.convert(y, element_type(declared) if declared else b.model_type(scale, 1))


def _at_granularity(
    b: Context,
    x: Node,
    scale: Node,
    zero: Node | None,
    convert: Callable[[Node, Node | None, Node | None], Node],
) -> Node:
    """Shape the operands so that they broadcast: for the tensor, for an axis or for blocks."""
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
        return convert(x, along(b, scale, x, axis), along(b, zero, x, axis))

    length = x.shape[axis]
    count = (length + block - 1) // block
    if dims.differ(count, scale.shape[axis]):
        raise ValueError(f"{x.type} has {count} blocks of {block}, but the scale is {scale.type}")

    def in_blocks(each: Node, size: int) -> Node:
        return b.reshape(each, (*each.shape[:axis], count, size, *each.shape[axis + 1 :]))

    whole = padded(b, x, axis, 0, count * block - length, b.constant(0, x.dtype))
    zero = in_blocks(zero, 1) if zero and zero.rank else zero
    y = convert(in_blocks(whole, block), in_blocks(scale, 1), zero)
    return b.slice(b.reshape(y, whole.shape), axis, 0, length)
