"""BYTES tensors in their raw form, in which each element follows its 32-bit length."""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serving.api.converter import steps
from serving.core.request_limits import check_string_count
from serving.core.tensors import BYTES, Buffer, TensorHeader

_LENGTH = struct.Struct("<I")


def check_strings(headers: Iterable[TensorHeader]) -> None:
    """For all of a request's inputs, before any is read."""
    check_string_count(sum(each.size for each in headers if each.datatype == BYTES))


def read_raw(header: TensorHeader, data: Buffer) -> NDArray[Any]:
    """A tensor of any datatype. Only strings are copied."""
    if header.datatype != BYTES:
        return header.read_bytes(data)
    tensor, end = np.empty(header.size, object), 0
    for index in steps(range(tensor.size)):
        if (start := end + _LENGTH.size) <= len(data):
            end = start + _LENGTH.unpack_from(data, end)[0]
        if max(start, end) > len(data):
            raise header.error(
                f"expected {tensor.size} strings for {header}, each after its length in 4 bytes, "
                f"but the data ends in string {index + 1}"
            )
        tensor[index] = bytes(data[start:end])
    header.expect(end, len(data), "bytes")
    return tensor.reshape(header.shape)
