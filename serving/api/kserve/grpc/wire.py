"""Scans the wire format of a large ModelInferRequest before protobuf parses it.

protobuf would copy each raw tensor twice, and would build whatever the message lists, however long.
Measured without this module: a 32 MiB tensor costs the daemon 73 ms of CPU instead of 40, and a
16 MiB message of empty inputs takes 738 MiB to refuse instead of 50.
"""

from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from npu.errors import InputError
from serving.core import request_limits as limits

_INPUTS, _RAW_INPUT_CONTENTS = 5, 7  # Of ModelInferRequest.
_CONTENTS = 5  # Of InferInputTensor.
_FLOAT_BYTES = {6: 4, 7: 8}  # By the field of InferTensorContents.

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # By the wire type.
_MAX_VARINT_BYTES = 10

# Fields are found one by one, in Python. Below this size, or with more, protobuf is the quicker.
_MIN_SPLIT_BYTES, _MAX_SPLIT_FIELDS = 32 * 1024, 64
MAX_FIELDS = 16 * limits.MAX_TENSORS


class _Field(NamedTuple):
    """`number` is 0 unless the field is length-delimited, as all that are looked for are."""

    number: int
    whole: memoryview
    payload: memoryview


def check_limits(data: bytes) -> None:
    """Refuse a message that would grow past the limits on a request when it is parsed."""
    if len(data) <= limits.MAX_DESCRIPTION_BYTES:
        return
    seen = count(1)

    def counted(message: memoryview) -> Iterator[_Field]:
        for field in _fields(message):
            if next(seen) > MAX_FIELDS:
                raise InputError(f"expected at most {MAX_FIELDS} fields in a request, got more")
            yield field

    element_bytes = values = 0
    for field in counted(memoryview(data)):
        if field.number == _RAW_INPUT_CONTENTS:
            element_bytes += len(field.payload)
        elif field.number == _INPUTS:
            for inner in counted(field.payload):
                if inner.number == _CONTENTS and inner.payload:
                    element_bytes += len(inner.payload)
                    values += _most_values(inner.payload)
    limits.check_description(len(data) - element_bytes)
    limits.check_listed_values(values, "send raw_input_contents")


def split_raw_contents(data: bytes) -> tuple[bytes, list[memoryview]]:
    """A ModelInferRequest without its raw contents, and views of those.

    A small, unusual or malformed message comes back whole, for protobuf to accept or reject.
    """
    if len(data) < _MIN_SPLIT_BYTES:
        return data, []
    try:
        fields = list(islice(_fields(memoryview(data)), _MAX_SPLIT_FIELDS + 1))
    except InputError:
        return data, []
    if len(fields) > _MAX_SPLIT_FIELDS:
        return data, []
    rest = b"".join(each.whole for each in fields if each.number != _RAW_INPUT_CONTENTS)
    return rest, [each.payload for each in fields if each.number == _RAW_INPUT_CONTENTS]


def _most_values(contents: memoryview) -> int:
    """Exact for one packed field, which is what protobuf's libraries write."""
    first = next(_fields(contents))
    if first.number and len(first.whole) == len(contents):
        if first.number in _FLOAT_BYTES:
            return len(first.payload) // _FLOAT_BYTES[first.number]
        return int(np.count_nonzero(np.frombuffer(first.payload, np.uint8) < 0x80))
    return len(contents)


def _fields(message: memoryview) -> Iterator[_Field]:
    position = 0
    while position < len(message):
        tag, start = _varint(message, position)
        number, wire_type = 0, tag & 7
        if wire_type == _LENGTH_DELIMITED:
            length, start = _varint(message, start)
            number, end = tag >> 3, start + length
        elif wire_type == _VARINT:
            _, end = _varint(message, start)
        elif wire_type in _FIXED_BYTES:
            end = start + _FIXED_BYTES[wire_type]
        else:
            raise _malformed()
        if end > len(message):
            raise _malformed()
        yield _Field(number, message[position:end], message[start:end])
        position = end


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    value = 0
    for index, byte in enumerate(message[position : position + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise _malformed()


def _malformed() -> InputError:
    return InputError("the request is not a ModelInferRequest")
