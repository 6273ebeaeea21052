"""Takes the tensors of a large message out of protobuf's hands, by its wire format.

protobuf would copy each raw tensor twice, and would build whatever the message lists, however long,
holding the GIL throughout.
Measured without this module: a 32 MiB tensor costs the daemon 73 ms of CPU instead of 40, and a
16 MiB message of empty inputs takes 738 MiB to refuse instead of 50.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from npu.errors import InputError
from serving.api.converter import INLINE_TEXT_BYTES, steps
from serving.core import request_limits as limits
from serving.core.tensors import Buffer, slices

_INPUTS, _RAW_INPUT_CONTENTS = 5, 7  # Of ModelInferRequest.
_CONTENTS = 5  # Of InferInputTensor.
_FLOAT_BYTES = {6: 4, 7: 8}  # By the field of InferTensorContents.
_BYTES_CONTENTS = 8  # Its one field that is never packed.

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # By the wire type.
_MAX_VARINT_BYTES = 10

# Fields are found one by one, in Python. More than this are too many for the event loop.
_MAX_QUICK_FIELDS = 64
_CHUNK_BYTES = 16 * 1024
MAX_FIELDS = 16 * limits.MAX_TENSORS


class _Field(NamedTuple):
    """`number` is 0 unless the field is length-delimited, as all that are looked for are."""

    number: int
    whole: memoryview
    payload: memoryview


class Split(NamedTuple):
    """A ModelInferRequest without its tensors' contents, and views of those."""

    description: bytes
    raw_contents: Sequence[memoryview] = ()
    typed_contents: Mapping[int, Sequence[memoryview]] = {}  # By the input's index.


def split_quickly(data: bytes) -> Split | None:
    """None unless the message is small, or is little more than a few raw tensors."""
    if len(data) <= INLINE_TEXT_BYTES:
        return Split(data)
    try:
        fields = list(islice(_fields(memoryview(data)), _MAX_QUICK_FIELDS + 1))
    except InputError:
        return None
    rest = [each.whole for each in fields if each.number != _RAW_INPUT_CONTENTS]
    if len(fields) > _MAX_QUICK_FIELDS or sum(map(len, rest)) > INLINE_TEXT_BYTES:
        return None
    return Split(b"".join(rest), [x.payload for x in fields if x.number == _RAW_INPUT_CONTENTS])


def split(data: bytes) -> Split:
    """Refuses a message that would grow past the limits on a request when it is parsed."""
    try:
        return _split(memoryview(data))
    except InputError:
        if len(data) > limits.MAX_DESCRIPTION_BYTES:
            raise
        return Split(data)  # It is unusual or malformed, and protobuf can afford to tell which.


def typed_chunks(contents: Iterable[memoryview]) -> Iterator[bytes]:
    """InferTensorContents as several small ones, whose values follow each other."""
    chunk = bytearray()
    for field in (field for each in contents for field in _fields(each)):
        is_long = len(field.payload) > _CHUNK_BYTES and field.number != _BYTES_CONTENTS
        for piece in _cut(field) if is_long else (field.whole,):
            chunk += piece
            if len(chunk) >= _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
    yield bytes(chunk)


def field_header(number: int, size_bytes: int) -> bytes:
    """What comes before the payload of a length-delimited field."""
    header = bytearray()
    for value in (number << 3 | _LENGTH_DELIMITED, size_bytes):
        while value >= 0x80:
            header.append(value & 0x7F | 0x80)
            value >>= 7
        header.append(value)
    return bytes(header)


def _split(data: memoryview) -> Split:
    seen, inputs = count(1), count()

    def counted(message: memoryview) -> Iterator[_Field]:
        for field in steps(_fields(message)):
            if next(seen) > MAX_FIELDS:
                raise InputError(f"expected at most {MAX_FIELDS} fields in a request, got more")
            yield field

    rest: list[Buffer] = []
    raw_contents, typed_contents = [], {}
    for field in counted(data):
        if field.number == _RAW_INPUT_CONTENTS:
            raw_contents.append(field.payload)
        elif field.number == _INPUTS:
            inner, index = list(counted(field.payload)), next(inputs)
            if contents := [x.payload for x in inner if x.number == _CONTENTS and x.payload]:
                typed_contents[index] = contents
            kept = [each.whole for each in inner if each.number != _CONTENTS]
            rest += [field_header(_INPUTS, sum(map(len, kept))), *kept]
        else:
            rest.append(field.whole)
    limits.check_description(sum(map(len, rest)))
    values = sum(_most_values(each) for contents in typed_contents.values() for each in contents)
    limits.check_listed_values(values, "send raw_input_contents")
    return Split(b"".join(rest), raw_contents, typed_contents)


def _cut(packed: _Field) -> Iterator[bytes]:
    """A packed field as several, cut between values."""
    payload, start = packed.payload, 0
    while start < len(payload):
        end = min(start + _CHUNK_BYTES, len(payload))
        if packed.number not in _FLOAT_BYTES and end < len(payload):
            _, end = _varint(payload, end)
        yield field_header(packed.number, end - start) + payload[start:end]
        start = end


def _most_values(contents: memoryview) -> int:
    """Exact for one packed field, which is what protobuf's libraries write."""
    first = next(_fields(contents))
    if first.number and len(first.whole) == len(contents):
        if first.number in _FLOAT_BYTES:
            return len(first.payload) // _FLOAT_BYTES[first.number]
        pieces = slices([first.payload], limits.MAX_DESCRIPTION_BYTES)
        return sum(int(np.count_nonzero(np.frombuffer(x, np.uint8) < 0x80)) for x in pieces)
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
