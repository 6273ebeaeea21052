"""ONNX Runtime's operators on weights that are quantised in blocks.

Each makes a narrow constant (`npu.compiler.ir.constants.narrow`), then a plain MatMul or Gather.
"""

import math
from collections.abc import Callable

import numpy as np

from npu.compiler.frontend.context import Context, normal_axis, operator
from npu.compiler.frontend.tensors import read_codes
from npu.compiler.ir.constants import lazy_ops
from npu.compiler.ir.constants.lazy import Box, Lazy, Tensor, whole
from npu.compiler.ir.constants.narrow import Coded, coded_values, reshaped, scaled
from npu.compiler.ir.folding import literal
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dtypes import Array, DType, tensor_type
from npu.isa.encodings import CodeType
from npu.isa.tile import Shape

_INT8_ACCURACY = 4  # The `accuracy_level` that allows the activations to be quantised.


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(
    b: Context,
    x: Node,
    packed: Node,
    scales: Node,
    zeros: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
) -> Node:
    (columns, depth), bits, block = _matrix(b), _bits(b), _block_size(b.required("block_size"))
    if b.attribute("weight_prepacked", 0):
        raise ValueError("its weights are prepacked for a GPU; export with weight_prepacked=0")
    count = -(-depth // block)
    data = _constant(packed, "weights", (columns, count * block * bits // 8), DType.UINT8)
    coded, blocks = _unsigned(_unpacked(data, bits, depth), bits), (1, block)
    coded = coded._replace(quantises_rows=b.attribute("accuracy_level", 0) == _INT8_ACCURACY)
    scale = _constant(scales, "scales", (columns, count), DType.FP32)
    zero: Tensor | int = 1 << bits - 1
    if zeros and zeros.dtype is DType.UINT8:
        shape = (columns, -(-count * bits // 8))
        zero = _unpacked(_constant(zeros, "zero points", shape, DType.UINT8), bits, count)
    elif zeros:
        zero = _constant(zeros, "zero points", (columns, count), DType.FP32)
    if groups:
        order = _grouped_order(groups, depth, block)
        if (order != np.arange(depth)).any():  # The product is the same in any order of the depth.
            x = b.call("Gather", _with_depth(x, depth), b.constant(order, DType.INT64), axis=-1)
            rows = lazy_ops.gathered(lazy_ops.transposed(coded.codes, (1, 0)), order)
            coded = coded._replace(codes=lazy_ops.transposed(rows, (1, 0)))
    weights = literal(scaled(coded, blocks, scale, zero), DType.FP32, packed.origin)
    y = b.call("MatMul", x, b.transpose(weights, (1, 0)))
    return b.add(y, b.reshape(bias, (columns,))) if bias else y


def _with_depth(x: Node, depth: int) -> Node:
    if not x.rank or dims.differ(x.shape[-1], depth):
        raise ValueError(f"the last axis of {x.type} must be K, which is {depth}")
    return x


def _grouped_order(groups: Node, depth: int, block: int) -> Array:
    """The order of the depth in which each group of `g_idx` is one block."""
    if groups.value is None or groups.rank != 1 or groups.dtype.kind != "i":
        raise ValueError("g_idx must be a constant list of integers")
    numbers = whole(groups.value)[:depth]
    order = np.argsort(numbers, kind="stable")
    if not np.array_equal(numbers[order], np.arange(depth) // block):
        raise ValueError(
            f"g_idx must put K={depth} rows in groups of {block}; quantise the model without it"
        )
    return order


@operator("com.microsoft.MatMulBnb4")
def matmul_bnb4(b: Context, x: Node, packed: Node, peaks: Node) -> Node:
    b.ignore("training_mode")
    (columns, depth), block = _matrix(b), _block_size(b.required("block_size"))
    if (kind := {0: CodeType.BNB_FP4, 1: CodeType.NF4}.get(b.required("quant_type"))) is None:
        raise ValueError("quant_type must be 0 for FP4 or 1 for NF4")
    size = columns * depth
    data = _constant(packed, "weights", (-(-size // 2),), DType.UINT8)
    swapped = lazy_ops.mapped(lambda each: each << 4 | each >> 4, data.dtype, data)
    scale = _constant(peaks, "absmax", (-(-size // block),), DType.FP32)
    # Blocks run on from one row into the next, so they are cut into parts that do not.
    part = math.gcd(depth, block)
    if part < block:
        numbers = Lazy((size // part,), np.dtype(np.int64), (8,), _counting(block // part))
        scale = lazy_ops.gathered(scale, numbers)
    flat = scaled(Coded(kind, _unpacked(swapped, 4, size), (size,)), (part,), scale)
    matrix = reshaped(flat.coded, (columns, depth))
    assert matrix is not None, "each row is whole blocks"
    weights = literal(matrix, DType.FP32, packed.origin)
    return b.call("MatMul", x, b.transpose(weights, (1, 0) if b.attribute("transB", 1) else (0, 1)))


def _counting(repeats: int) -> Callable[[Box], Array]:
    return lambda box: np.arange(box[0].start, box[0].stop) // repeats


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    b: Context, data: Node, indices: Node, scales: Node, zeros: Node | None = None
) -> Node:
    values, scale, bits = _constant(data, "data"), _constant(scales, "scales"), _bits(b)
    zero: Tensor | int = _constant(zeros, "zero points") if zeros else 0
    if not data.rank or scales.rank != data.rank or (zeros and zeros.rank != data.rank):
        raise ValueError("its data, scales and zero points must have one rank")
    gather_axis = normal_axis(b.attribute("gather_axis", 0), data.rank)
    axis = normal_axis(b.attribute("quantize_axis", 1), data.rank)
    is_packed = b.model_type(data, 0) is DType.UINT8
    coded = None if is_packed else coded_values(values)
    if is_packed:
        coded = _unsigned(_unpacked(values, bits, values.shape[-1] * 8 // bits), bits)
        zero = 1 << bits - 1 if isinstance(zero, int) else _unpacked(zero, bits, scale.shape[-1])
    shape = coded.codes.shape if coded else values.shape
    block = _block_size(given) if (given := b.attribute("block_size", 128)) else shape[axis]
    blocks = tuple(
        block if n == axis else size if scale.shape[n] == 1 else 1 for n, size in enumerate(shape)
    )
    grid = tuple(-(-size // each) for size, each in zip(shape, blocks, strict=True))
    if scale.shape != grid or not (isinstance(zero, int) or zero.shape == grid):
        raise ValueError(f"blocks of {block} need scales and zero points for {list(grid)}")
    if coded:
        table = literal(scaled(coded, blocks, scale, zero), DType.FP32, data.origin)
    else:  # Floats that are few, or not finite, have no codes.
        ones = Coded(CodeType.INT8, np.broadcast_to(np.uint8(1), shape), shape)
        table = b.mul(data, literal(scaled(ones, blocks, scale), DType.FP32, data.origin))
    return b.call("Gather", table, indices, axis=gather_axis)


def _matrix(b: Context) -> tuple[int, int]:
    columns, depth = b.required("N"), b.required("K")
    if not (isinstance(columns, int) and isinstance(depth, int) and min(columns, depth) > 0):
        raise ValueError("N and K must be positive integers")
    return columns, depth


def _bits(b: Context) -> int:
    if (bits := b.attribute("bits", 4)) not in (2, 4, 8):
        raise ValueError(f"bits must be 2, 4 or 8, not {bits}")
    return int(bits)


def _block_size(size: object) -> int:
    if not isinstance(size, int) or size < 16 or size.bit_count() > 1:
        raise ValueError(f"block_size must be a power of two from 16 up, not {size}")
    return size


def _constant(x: Node, role: str, shape: Shape = (), dtype: DType | None = None) -> Tensor:
    """Its elements, in any `shape` that is given: exporters differ in the axes that they merge."""
    if x.value is None or not x.value.size:
        raise ValueError(f"its {role} must be a constant that is not empty")
    if shape and (x.value.size != math.prod(shape) or x.dtype is not dtype):
        wanted = tensor_type(dtype or x.dtype, shape)
        raise ValueError(f"its {role} must be {wanted}, not {x.type}")
    return lazy_ops.reshaped(x.value, shape) if shape else x.value


def _unpacked(packed: Tensor, bits: int, length: int) -> Tensor:
    """The first `length` codes along the last axis."""
    if packed.dtype != np.uint8 or packed.shape[-1] * 8 // bits < length:
        raise ValueError(f"{length} values of {bits} bits need more bytes than {packed.shape[-1]}")

    def compute(box: Box) -> Array:
        *rows, codes = box
        return read_codes(
            lambda *ends: packed[(*rows, slice(*ends))], bits, codes.start, codes.stop
        )

    return Lazy((*packed.shape[:-1], length), packed.dtype, packed.strides, compute)


def _unsigned(codes: Tensor, bits: int) -> Coded:
    if bits < 8:
        return Coded(CodeType.UINT2 if bits == 2 else CodeType.UINT4, codes, codes.shape)
    signed = lazy_ops.mapped(lambda each: each ^ 0x80, codes.dtype, codes)
    return Coded(CodeType.INT8, signed, codes.shape, zero=-128)
