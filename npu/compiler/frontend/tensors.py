"""ONNX's element types, and the elements of its tensors. Those of a large tensor are lazy."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx

from npu.compiler.frontend.vocabulary import text_of
from npu.compiler.ir import lazy_ops
from npu.compiler.ir.element_types import EmulatedType
from npu.compiler.ir.folding import MAX_GROWTH_ELEMENTS
from npu.compiler.ir.lazy import Box, Lazy, Tensor
from npu.compiler.ir.primitives import MAX_RANK
from npu.isa.dtypes import Array, DType, tensor_type

# Made from our types, since some releases of onnx map BF16 and FP8 to other NumPy types.
_ELEMENT_TYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(each.numpy): each for each in DType
}
_EMULATED_TYPES: dict[int, EmulatedType] = {
    code: each
    for each in EmulatedType
    if (code := getattr(onnx.TensorProto, each.onnx_name, None)) and each.name in ("FP16", "STRING")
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


def element_type(code: int) -> DType:
    """The type for one of ONNX's TensorProto codes."""
    if code not in _ELEMENT_TYPES:
        known = code in onnx.TensorProto.DataType.values()
        name = onnx.TensorProto.DataType.Name(code) if known else code
        raise ValueError(f"the element type {name} is not supported")
    return _ELEMENT_TYPES[code]


def emulated_type(code: int) -> EmulatedType | None:
    return _EMULATED_TYPES.get(code)


def stored_type(code: int) -> DType:
    """The type of a graph's input or output that has this code in the model."""
    return emulated.stored if (emulated := emulated_type(code)) else element_type(code)


def is_external(proto: onnx.TensorProto) -> bool:
    return proto.data_location == onnx.TensorProto.EXTERNAL


def tensor_data(proto: onnx.TensorProto, external: ExternalData) -> Tensor:
    if proto.data_type == onnx.TensorProto.STRING:
        return np.array(list(map(text_of, proto.string_data)), object).reshape(proto.dims)
    dtype = element_type(proto.data_type)
    if is_external(proto):
        return _from_file(external(proto), dtype, tuple(proto.dims))
    array = onnx.numpy_helper.to_array(proto)
    return Lazy.of(array) if array.size > MAX_GROWTH_ELEMENTS else array


def _from_file(stored: StoredBytes, dtype: DType, shape: tuple[int, ...]) -> Tensor:
    if len(shape) > MAX_RANK:
        raise ValueError(f"it has {len(shape)} axes, and the limit is {MAX_RANK}")
    size, width = math.prod(shape), dtype.size_bytes
    if min(shape, default=0) < 0 or size * width != stored.size_bytes:
        raise ValueError(
            f"its {stored.size_bytes} bytes of data are no {tensor_type(dtype, shape)}"
        )

    def read(box: Box) -> Array:
        return stored.read(box[0].start * width, box[0].stop * width).view(dtype.numpy)

    if size <= MAX_GROWTH_ELEMENTS:
        return read((slice(0, size),)).reshape(shape).copy()  # The copy holds no larger buffer.
    return lazy_ops.reshaped(Lazy((size,), dtype.numpy, (width,), read), shape)
