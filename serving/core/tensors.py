"""Tensors as the Open Inference Protocol spells them, on any transport."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from npu.errors import InputError, quoted

Tensors: TypeAlias = dict[str, NDArray[Any]]
Buffer: TypeAlias = bytes | memoryview

BYTES = "BYTES"
# The protocol is little-endian, like every host that the card runs on.
ALL_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "FP16": np.dtype(np.float16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    BYTES: np.dtype(object),  # An array of `bytes` objects.
}
DATATYPES = {dtype: datatype for datatype, dtype in ALL_DTYPES.items()}

MAX_RANK = 64  # NumPy's own limit.
# More than any request can hold. A size of 0 counts as 1, so that it hides no huge size beside it.
MAX_ELEMENTS = 2**31

_QUICKER_TO_COPY_BYTES = 16 * 1024
_BYTES_OBJECT_BYTES = 48  # What a `bytes` takes beside its content, as it is allocated.


@dataclass(frozen=True)
class TensorHeader:
    """A tensor's name, datatype and shape as a message gives them, to check its data against."""

    name: str
    datatype: str
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if self.datatype not in ALL_DTYPES:
            known = ", ".join(ALL_DTYPES)
            raise self.error(f"expected one of {known}, got {quoted(self.datatype)}")
        if len(self.shape) > MAX_RANK:
            raise self.error(f"expected at most {MAX_RANK} dimensions, got {len(self.shape)}")
        if self.shape and min(self.shape) < 0:
            raise self.error(f"expected no negative size, got {self}")

    def __str__(self) -> str:
        return f"{self.datatype} [{','.join(map(str, self.shape))}]"

    @classmethod
    def of(cls, name: str, tensor: NDArray[Any]) -> Self:
        return cls.of_layout(name, tensor.dtype, tensor.shape)

    @classmethod
    def of_layout(cls, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Self:
        return cls(name, DATATYPES.get(dtype) or str(dtype), shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that an input with this header is read as."""
        return ALL_DTYPES[self.datatype]

    @property
    def size(self) -> int:
        """The count of elements that an input with this header must have."""
        size = math.prod(self.shape)
        if (size or math.prod(filter(None, self.shape))) > MAX_ELEMENTS:
            raise self.error(f"expected sizes whose product is at most {MAX_ELEMENTS}, got {self}")
        return size

    def read_bytes(self, data: Buffer) -> NDArray[Any]:
        """The numbers held, row-major and unpadded, in `data`, which is not copied."""
        dtype = self.dtype
        self.expect(self.size * dtype.itemsize, len(data), "bytes")
        if dtype == np.bool_:  # Any byte but 0 means true, and the card takes only 1.
            return np.frombuffer(data, np.uint8).astype(np.bool_).reshape(self.shape)
        return np.frombuffer(data, dtype).reshape(self.shape)

    def read_values(self, values: Sequence[Any]) -> NDArray[Any]:
        """The tensor whose elements, in row-major order, are `values`."""
        self.expect(self.size, len(values), "values")
        try:
            return np.fromiter(values, self.dtype, len(values)).reshape(self.shape)
        except OverflowError:
            raise self.error(
                f"expected values that fit {self.datatype}, got {min(values)} to {max(values)}"
            ) from None

    def error(self, problem: str) -> InputError:
        return InputError(f"input {quoted(self.name)}: {problem}")

    def expect(self, expected: int, received: int, unit: str) -> None:
        if received != expected:
            raise self.error(f"expected {expected} {unit} for {self}, got {received}")


def raw_bytes(tensor: NDArray[Any]) -> Buffer:
    """Row-major and unpadded. Each element of a BYTES tensor follows its 32-bit length.

    A large tensor is not copied.
    """
    if tensor.dtype.hasobject:
        return b"".join(x for each in tensor.flat for x in (len(each).to_bytes(4, "little"), each))
    if tensor.nbytes <= _QUICKER_TO_COPY_BYTES:
        return tensor.tobytes()
    return tensor.ravel().view(np.uint8).data


def copied_bytes(tensors: Tensors) -> int:
    """What a request's tensors take beside its body. Views of the body are read-only."""
    return sum(x.nbytes + string_bytes(x) for x in tensors.values() if x.flags.writeable)


def string_bytes(tensor: NDArray[Any]) -> int:
    """What the elements of a BYTES tensor take beside the array, which only points to them."""
    if not tensor.dtype.hasobject:
        return 0
    return sum(map(len, tensor.flat)) + _BYTES_OBJECT_BYTES * tensor.size


def as_bytes(strings: NDArray[Any]) -> NDArray[Any]:
    """A BYTES tensor for an array of text. Equal elements share one object, as they may be long."""
    flat = strings.ravel().tolist()
    encoded = {
        each: each.encode(errors="surrogateescape") if isinstance(each, str) else each
        for each in set(flat)
    }
    return np.fromiter(map(encoded.__getitem__, flat), object, len(flat)).reshape(strings.shape)


def slices(parts: Iterable[Buffer], max_bytes: int) -> Iterator[Buffer]:
    for part in parts:
        for start in range(0, len(part), max_bytes):
            yield memoryview(part)[start : start + max_bytes]
