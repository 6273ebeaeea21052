"""The element types of models that the card's registers lack, and the types that stand for them."""

from collections.abc import Iterable
from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np

from npu.isa.dtypes import DType


class EmulatedType(Enum):
    """A member has the name that the protocols give it, and `onnx_name` is ONNX's.

    In a graph, a tensor has its values in `in_registers`, which holds every one of them exactly.
    As an input or output it has its bits in `stored`, as `numpy` lays them out: a byte for an
    element of 8 bits or fewer. A string is its index in the model's vocabulary, in both places.
    """

    FP16 = "FLOAT16", np.float16, 16, DType.FP32
    BF16 = "BFLOAT16", ml_dtypes.bfloat16, 16, DType.FP32
    FP8E4M3FN = "FLOAT8E4M3FN", ml_dtypes.float8_e4m3fn, 8, DType.FP32
    FP8E4M3FNUZ = "FLOAT8E4M3FNUZ", ml_dtypes.float8_e4m3fnuz, 8, DType.FP32
    FP8E5M2 = "FLOAT8E5M2", ml_dtypes.float8_e5m2, 8, DType.FP32
    FP8E5M2FNUZ = "FLOAT8E5M2FNUZ", ml_dtypes.float8_e5m2fnuz, 8, DType.FP32
    FP8E8M0 = "FLOAT8E8M0", ml_dtypes.float8_e8m0fnu, 8, DType.FP32
    FP4E2M1 = "FLOAT4E2M1", ml_dtypes.float4_e2m1fn, 4, DType.FP32
    INT4 = "INT4", ml_dtypes.int4, 4, DType.INT8
    UINT4 = "UINT4", ml_dtypes.uint4, 4, DType.UINT8
    INT2 = "INT2", ml_dtypes.int2, 2, DType.INT8
    UINT2 = "UINT2", ml_dtypes.uint2, 2, DType.UINT8
    STRING = "STRING", object, 64, DType.INT64

    def __init__(self, onnx_name: str, scalar: Any, bits: int, in_registers: DType) -> None:
        self.onnx_name, self.bits, self.in_registers = onnx_name, bits, in_registers
        self.numpy: np.dtype[Any] = np.dtype(scalar)
        usual = DType.UINT16 if bits == 16 else DType.UINT8
        self.stored = {"FLOAT16": DType.FP16, "STRING": DType.INT64}.get(onnx_name, usual)

    @property
    def has_arithmetic(self) -> bool:
        """Whether models compute in it. The other types are only moved and converted."""
        return self.bits == 16


# The type that a model gives a tensor. FP16 is always the emulated one.
ElementType = DType | EmulatedType

_BY_NUMPY: dict[np.dtype[Any], ElementType] = {x.numpy: x for x in (*DType, *EmulatedType)}


def bits_of(kind: ElementType) -> int:
    """The width of an element in an ONNX file."""
    return kind.bits if isinstance(kind, EmulatedType) else 8 * kind.size_bytes


def stored_type(kind: ElementType) -> DType:
    return kind.stored if isinstance(kind, EmulatedType) else kind


def type_of(dtype: np.dtype[Any]) -> ElementType | None:
    """NumPy's fixed-width text counts as strings."""
    return EmulatedType.STRING if dtype.kind in "SU" else _BY_NUMPY.get(dtype)


def type_name(dtype: np.dtype[Any]) -> str:
    """As messages show it."""
    known = type_of(dtype)
    return known.name if known else str(dtype)


def described(dtype: np.dtype[Any], shape: Iterable[object]) -> str:
    """A caller's tensor, as messages show it."""
    return f"{type_name(dtype)} [{','.join(map(str, shape))}]"


def as_text(element: object) -> str:
    """Bytes that are not UTF-8 survive. As in ONNX Runtime, any other object is printed."""
    return element.decode(errors="surrogateescape") if isinstance(element, bytes) else str(element)
