"""DequantizePacked, for GGUF's block quantisation formats with 32 elements in a block."""

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from npu.compiler.frontend.common.indices import rows_at
from npu.compiler.frontend.context import Context, operator
from npu.compiler.frontend.tensors import element_type
from npu.compiler.ir.graph import Node
from npu.errors import quoted
from npu.isa.dtypes import Array, DType

_BLOCK = 32
_NON_LINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
_TWICE_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
_HALVED_POWERS = 2.0 ** np.arange(-128, 128)


class _Blocks:
    """Reads the fields of every block, in their order. Each is (blocks, 1) or (blocks, 32)."""

    def __init__(self, b: Context, data: Node) -> None:
        self._b, self._data, self._position = b, data, 0

    def unsigned(self, count: int) -> Node:
        self._position += count
        return self._b.slice(self._data, 1, self._position - count, count)

    def signed(self) -> Node:
        return self._b.cast(self._b.cast(self.unsigned(_BLOCK), DType.INT8), DType.FP32)

    def half(self) -> Node:
        b = self._b
        bits = b.cast(self._little_endian(2), DType.UINT16)
        return b.cast(b.call("BitCast", bits, to=TensorProto.FLOAT16), DType.FP32)

    def nibbles(self) -> Node:
        b, pairs = self._b, self.unsigned(_BLOCK // 2)
        low, high = b.apply("and", pairs, 15), b.apply("shr", pairs, 4)
        return b.cast(b.concat([low, high], 1), DType.FP32)

    def five_bits(self) -> Node:
        b = self._b
        shifted = b.apply("shr", self._little_endian(4), b.constant(range(_BLOCK), DType.UINT32))
        return b.add(b.mul(b.cast(b.apply("and", shifted, 1), DType.FP32), 16), self.nibbles())

    def looked_up(self, table: Array, codes: Node) -> Node:
        b = self._b
        return rows_at(b, b.constant(table, DType.FP32), b.cast(codes, DType.INT32))

    def power_of_two(self) -> Node:
        return self.looked_up(_HALVED_POWERS, self.unsigned(1))

    def _little_endian(self, count: int) -> Node:
        b, places = self._b, self._b.constant(256 ** np.arange(count), DType.UINT32)
        return b.reduce("add", b.mul(b.cast(self.unsigned(count), DType.UINT32), places), [1])


def _affine(b: Context, scale: Node, offset: Node, codes: Node) -> Node:
    return b.add(b.mul(scale, codes), offset)


# The bytes of a block, and its elements.
_FORMATS: dict[str, tuple[int, Callable[[Context, _Blocks], Node]]] = {
    "gguf:q4_0": (18, lambda b, x: b.mul(x.half(), b.sub(x.nibbles(), 8))),
    "gguf:q4_1": (20, lambda b, x: _affine(b, x.half(), x.half(), x.nibbles())),
    "gguf:q5_0": (22, lambda b, x: b.mul(x.half(), b.sub(x.five_bits(), 16))),
    "gguf:q5_1": (24, lambda b, x: _affine(b, x.half(), x.half(), x.five_bits())),
    "gguf:q8_0": (34, lambda b, x: b.mul(x.half(), x.signed())),
    "gguf:iq4_nl": (18, lambda b, x: b.mul(x.half(), x.looked_up(_NON_LINEAR, x.nibbles()))),
    "gguf:mxfp4": (17, lambda b, x: b.mul(x.power_of_two(), x.looked_up(_TWICE_FP4, x.nibbles()))),
}


@operator("DequantizePacked")
def dequantize_packed(b: Context, data: Node) -> Node:
    name, shape = b.required("format"), b.required("shape")
    if name not in _FORMATS:
        raise ValueError(f"the format {quoted(name)} is not supported, only {', '.join(_FORMATS)}")
    if data.dtype is not DType.UINT8 or data.rank != 1 or shape[-1] % _BLOCK:
        raise ValueError(f"{data.type} cannot hold blocks of {_BLOCK} for the shape {shape}")
    size_bytes, decode = _FORMATS[name]
    blocks = _Blocks(b, b.reshape(data, (math.prod(shape) // _BLOCK, size_bytes)))
    dtype = element_type(b.attribute("output_dtype", TensorProto.FLOAT))
    return b.convert(b.reshape(decode(b, blocks), shape), dtype)
