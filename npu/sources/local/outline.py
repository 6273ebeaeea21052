"""Parses an ONNX file without its weights, which protobuf's own parser would hold twice.

This walks protobuf's wire format down to each large tensor, and turns the tensor's data into a
reference to its place in the file, as external data has. Protobuf parses all that is left.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from npu.isa.dtypes import Array
from npu.sources.local.source_file import BLOCK_BYTES

OWN_FILE = "\0"  # The location of data in the model's own file. No path is spelled so.
LARGE_BYTES = 1 << 14

# Past these, the rest is left to protobuf: it is faster, and rejects deeper nesting.
_MAX_FIELDS, _MAX_DEPTH = 1 << 21, 100
_VARINT, _LENGTH_DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # Wire types.
_MAX_VARINT_BYTES = 10
# The fields that hold elements just as a file does, and the one type that each is for.
_PLAIN_DATA = {
    TensorProto.RAW_DATA_FIELD_NUMBER: None,
    TensorProto.FLOAT_DATA_FIELD_NUMBER: TensorProto.FLOAT,
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: TensorProto.DOUBLE,
}


class _Field(NamedTuple):
    """A length-delimited field: where its tag starts, where its content starts, and its end."""

    number: int
    start: int
    content: int
    stop: int


def parse_outline(read: Callable[[int, int], Array], size_bytes: int) -> onnx.ModelProto:
    """`read(start, stop)` gives bytes of the file. Raises DecodeError."""
    outline = _Scanner(read, size_bytes).message(onnx.ModelProto.DESCRIPTOR, 0, size_bytes, 0)
    return onnx.ModelProto.FromString(outline)


class _Scanner:
    def __init__(self, read: Callable[[int, int], Array], size_bytes: int) -> None:
        self._read, self._size_bytes, self._fields_left = read, size_bytes, _MAX_FIELDS
        self._window, self._window_start = b"", 0

    def message(self, kind: Any, start: int, stop: int, depth: int) -> bytes:
        """The message that lies here, without its large tensors' data. `kind` is its descriptor."""
        fields = list(self._large_fields(start, stop)) if depth < _MAX_DEPTH else []
        if kind is TensorProto.DESCRIPTOR:
            return self._tensor(fields, start, stop)
        parts = []
        for field in fields:
            known = kind.fields_by_number.get(field.number)
            if known and known.message_type:
                content = self.message(known.message_type, field.content, field.stop, depth + 1)
                tag = _encoded(field.number << 3 | _LENGTH_DELIMITED)
                parts += [self._bytes(start, field.start), tag, _encoded(len(content)), content]
                start = field.stop
        return b"".join([*parts, self._bytes(start, stop)])

    def _tensor(self, fields: list[_Field], start: int, stop: int) -> bytes:
        if len(fields) == 1 and (data := fields[0]).number in _PLAIN_DATA:
            others = self._bytes(start, data.start) + self._bytes(data.stop, stop)
            tensor = TensorProto.FromString(others)
            is_unusual = any(
                each.name.endswith("_data") or each.name == "segment"
                for each, _ in tensor.ListFields()
            )
            is_plain = _PLAIN_DATA[data.number] in (None, tensor.data_type)
            if is_plain and not is_unusual and tensor.data_location == TensorProto.DEFAULT:
                tensor.data_location = TensorProto.EXTERNAL
                place = {
                    "location": OWN_FILE,
                    "offset": data.content,
                    "length": data.stop - data.content,
                }
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                return tensor.SerializeToString()
        return self._bytes(start, stop)

    def _large_fields(self, position: int, stop: int) -> Iterator[_Field]:
        while position < stop and self._fields_left:
            self._fields_left -= 1
            tag, content = self._varint(start := position)
            number, wire_type = tag >> 3, tag & 7
            if wire_type == _LENGTH_DELIMITED:
                length, content = self._varint(content)
                position = content + length
            elif wire_type == _VARINT:
                position = self._varint(content)[1]
            elif wire_type in _FIXED_BYTES:
                position = content + _FIXED_BYTES[wire_type]
            else:
                raise DecodeError("ONNX has no field of this wire type")
            if not number or position > stop:
                raise DecodeError("a field has no number, or ends after its message")
            if position - content >= LARGE_BYTES:
                yield _Field(number, start, content, position)

    def _varint(self, position: int) -> tuple[int, int]:
        """Its value, and where it ends."""
        value = 0
        ahead = self._bytes(position, min(position + _MAX_VARINT_BYTES, self._size_bytes))
        for count, byte in enumerate(ahead):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value, position + count + 1
        raise DecodeError("a number does not end")

    def _bytes(self, start: int, stop: int) -> bytes:
        if not self._window_start <= start <= stop <= self._window_start + len(self._window):
            block_end = min(-(-stop // BLOCK_BYTES) * BLOCK_BYTES, self._size_bytes)
            self._window, self._window_start = self._read(start, block_end).tobytes(), start
        return self._window[start - self._window_start : stop - self._window_start]


def _encoded(number: int) -> bytes:
    """As a varint."""
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(each | 0x80 for each in groups[:-1]), groups[-1]])
