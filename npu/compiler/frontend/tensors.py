"""ONNX's element types, and the elements of its tensors. Those of a large tensor are lazy."""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx

from npu.compiler.frontend.vocabulary import text_of
from npu.compiler.ir.constants import lazy_ops
from npu.compiler.ir.constants.lazy import Box, Lazy, Tensor
from npu.compiler.ir.element_types import ElementType, EmulatedType, bits_of
from npu.compiler.ir.folding import MAX_GROWTH_ELEMENTS
from npu.compiler.ir.primitives import MAX_RANK
from npu.isa.dtypes import Array, DType

# Made from our types, since some releases of onnx map BF16 and FP8 to other NumPy types.
_ELEMENT_TYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(each.numpy): each for each in DType
}
_EMULATED_TYPES: dict[int, EmulatedType] = {
    code: each for each in EmulatedType if (code := getattr(onnx.TensorProto, each.onnx_name, None))
}


class StoredBytes(NamedTuple):
    """A tensor's bytes in a file. `read(start, stop)` gives some of them."""

    size_bytes: int
    read: Callable[[int, int], Array]


# Finds the bytes of a tensor whose `data_location` is EXTERNAL.
ExternalData = Callable[[onnx.TensorProto], StoredBytes]


def no_external_data(_: onnx.TensorProto) -> StoredBytes:
    raise ValueError("its data is in another file; give the model by its path")


class OnnxModel(NamedTuple):
    """A model, and where to find the data that `proto` does not hold."""

    proto: onnx.ModelProto
    external: ExternalData = no_external_data


def element_type(code: int) -> ElementType:
    """The type for one of ONNX's TensorProto codes."""
    if (found := emulated_type(code) or _ELEMENT_TYPES.get(code)) is None:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code) if known else code
        raise ValueError(f"the element type {name} is not supported")
    return found


def emulated_type(code: int) -> EmulatedType | None:
    return _EMULATED_TYPES.get(code)


def is_external(proto: onnx.TensorProto) -> bool:
    return proto.data_location == onnx.TensorProto.EXTERNAL


def tensor_data(proto: onnx.TensorProto, external: ExternalData) -> Tensor:
    """In the NumPy type that a caller would give it in."""
    kind, shape = element_type(proto.data_type), tuple(proto.dims)
    if kind is EmulatedType.STRING:
        return np.array(list(map(text_of, proto.string_data)), object).reshape(shape)
    if is_external(proto):
        return from_bytes(external(proto), kind, shape)
    if isinstance(kind, EmulatedType) and kind is not EmulatedType.FP16:
        # What `to_array` makes of these types depends on the release of onnx.
        listed = np.array(proto.int32_data, np.int32).astype(kind.stored.numpy)
        data = np.frombuffer(proto.raw_data or listed.tobytes(), np.uint8)
        return from_bytes(StoredBytes(len(data), lambda start, stop: data[start:stop]), kind, shape)
    array = onnx.numpy_helper.to_array(proto)
    return Lazy.of(array) if array.size > MAX_GROWTH_ELEMENTS else array


def from_bytes(stored: StoredBytes, kind: ElementType, shape: tuple[int, ...]) -> Tensor:
    if len(shape) > MAX_RANK:
        raise ValueError(f"it has {len(shape)} axes, and the limit is {MAX_RANK}")
    size, bits = math.prod(shape), bits_of(kind)
    if min(shape, default=0) < 0 or -(-size * bits // 8) != stored.size_bytes:
        described = f"{kind.name} [{','.join(map(str, shape))}]"
        raise ValueError(f"its {stored.size_bytes} bytes of data are no {described}")

    def read(box: Box) -> Array:
        start, stop = box[0].start, box[0].stop
        if bits < 8:
            return read_codes(stored.read, bits, start, stop).view(kind.numpy)
        return stored.read(start * bits // 8, stop * bits // 8).view(kind.numpy)

    if size <= MAX_GROWTH_ELEMENTS:
        return read((slice(0, size),)).reshape(shape).copy()  # The copy holds no larger buffer.
    return lazy_ops.reshaped(Lazy((size,), kind.numpy, (kind.numpy.itemsize,), read), shape)


def read_codes(read: Callable[[int, int], Array], bits: int, start: int, stop: int) -> Array:
    """A byte for each of these codes on the last axis, of which `read` gives a range of bytes.

    The lowest bits of a byte come first.
    """
    in_byte = 8 // bits
    # Each byte is widened to a byte for each of its codes, which shifts then move apart.
    wide = read(start // in_byte, -(-stop // in_byte)).astype(f"<u{in_byte}", order="C")
    spread = reduce(np.bitwise_or, (wide << n * (8 - bits) for n in range(in_byte)))
    codes = np.asarray(spread.view(np.uint8) & (1 << bits) - 1)
    return codes[..., start % in_byte :][..., : stop - start]
