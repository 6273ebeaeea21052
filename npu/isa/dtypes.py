"""The element types of tensors."""

from enum import StrEnum
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(StrEnum):
    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FP16 = "float16"
    FP32 = "float32"
    FP64 = "float64"

    def __init__(self, numpy_name: str) -> None:
        self.numpy: np.dtype[Any] = np.dtype(numpy_name)
        self.size_bytes = self.numpy.itemsize
        self.kind = self.numpy.kind  # "b", "i", "u" or "f"

    @classmethod
    def of(cls, array: Array) -> "DType":
        return from_numpy(array.dtype)

    @property
    def in_registers(self) -> "DType":
        """The type that the engines compute in: FP16 is a format for storage only."""
        return DType.FP32 if self is DType.FP16 else self


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType:
    """Ours for NumPy's, which takes microseconds to give its name."""
    return DType(dtype.name)


def tensor_type(dtype: DType, shape: tuple[object, ...]) -> str:
    """A type and shape as messages and listings show them: `FP32 [batch,10]`."""
    return f"{dtype.name} [{','.join(map(str, shape))}]"
