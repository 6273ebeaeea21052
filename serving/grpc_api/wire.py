"""Finds a request's raw tensors where they lie. protobuf would copy each of them twice."""

_RAW_INPUT_CONTENTS = 7
_LENGTH_DELIMITED = 2
_MAX_VARINT_BYTES = 10
# Fields are found one by one, in Python. Below this size, or with more, protobuf is the quicker.
_MIN_BYTES, _MAX_FIELDS = 32 * 1024, 64


def split_raw_contents(data: bytes) -> tuple[bytes, list[memoryview]]:
    """A ModelInferRequest without its raw contents, and views of those.

    A small, unusual or malformed message comes back whole, for protobuf to judge.
    """
    if len(data) < _MIN_BYTES:
        return data, []
    view, position = memoryview(data), 0
    others: list[memoryview] = []
    contents: list[memoryview] = []
    for _ in range(_MAX_FIELDS):
        tag, after_tag = _varint(data, position)
        length, start = _varint(data, after_tag)
        if tag & 7 != _LENGTH_DELIMITED or not 0 <= length <= len(data) - start:
            break
        if tag >> 3 == _RAW_INPUT_CONTENTS:
            contents.append(view[start : start + length])
        else:
            others.append(view[position : start + length])
        position = start + length
        if position == len(data):
            return b"".join(others), contents
    return data, []


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """The number, or -1 if there is none, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    return -1, position
