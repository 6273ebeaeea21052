"""A tensor's elements as JSON text.

A JSON library holds the GIL for a whole call and makes an object of every number. Going chunk by
chunk lets the event loop answer probes meanwhile, and keeps few of those objects alive.
"""

import json
from collections.abc import Iterator
from itertools import accumulate
from operator import mul
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from npu.errors import InputError
from serving.api.converter import steps
from serving.core.tensors import BYTES, TensorHeader

_CHUNK_BYTES = 64 * 1024
_CHUNK_VALUES = 4096
_SHOWN_CHARACTERS = 40

_Float = float | Literal["NaN", "Infinity", "-Infinity"]
# By the kind of the dtype.
_DECODERS: dict[str, msgspec.json.Decoder[list[float]]] = {
    "b": msgspec.json.Decoder(list[bool]),
    "i": msgspec.json.Decoder(list[int]),
    "u": msgspec.json.Decoder(list[int]),
    "f": msgspec.json.Decoder(list[_Float]),
}
_ALL_BUT_PUNCTUATION = bytes(set(range(256)) - set(b"[],"))


def read_data(header: TensorHeader, data: bytes) -> NDArray[Any]:
    """The tensor in `data`: well-formed JSON, either a flat array or nested as the shape is."""
    if header.datatype == BYTES:
        return _read_strings(header, data)
    if header.dtype.kind not in _DECODERS:
        raise header.error(f"{header.datatype} can only be sent as binary data")
    tensor = np.empty(header.size, header.dtype)
    received, punctuation = 0, bytearray()
    for chunk in steps(chunks(data, 0, len(data))):
        values = _read_values(header, chunk)
        start, received = received, received + len(values)
        if received > tensor.size:
            header.expect(tensor.size, max(received, data.count(b",") + 1), "values")
        tensor[start:received] = values
        punctuation += chunk.translate(None, _ALL_BUT_PUNCTUATION)
    header.expect(tensor.size, received, "values")
    if not (_is_nested_as(punctuation, tensor.shape) or _is_nested_as(punctuation, header.shape)):
        raise header.error(f"expected data that is flat or nested as {header}, got {_shown(data)}")
    return tensor.reshape(header.shape)


def write_data(tensor: NDArray[Any]) -> Iterator[bytes]:
    """The elements as a flat array, in pieces."""
    flat = tensor.reshape(-1)
    if flat.size <= _CHUNK_VALUES:
        yield _write_values(flat)
        return
    for start in steps(range(0, flat.size, _CHUNK_VALUES)):
        yield (b"," if start else b"[") + _write_values(flat[start : start + _CHUNK_VALUES])[1:-1]
    yield b"]"


def chunks(text: bytes, start: int, end: int) -> Iterator[bytes]:
    """That part of `text`, cut after commas so that no number is split."""
    while start < end:
        cut = text.find(b",", start + _CHUNK_BYTES, end) + 1 or end
        yield text[start:cut]
        start = cut


def _read_strings(header: TensorHeader, data: bytes) -> NDArray[Any]:
    """In one piece: strings count towards the limit on a request's description."""
    try:
        items = [msgspec.json.decode(data)]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        items = [None]
    is_flat = isinstance(items[0], list) and not (items[0] and isinstance(items[0][0], list))
    for size in [len(items[0])] if is_flat else header.shape or [1]:
        if not all(isinstance(each, list) and len(each) == size for each in items):
            raise header.error(
                f"expected data that is flat or nested as {header}, got {_shown(data)}"
            )
        items = [x for each in items for x in each]
    if not all(isinstance(each, str) for each in items):
        raise header.error(f"expected {BYTES} values, which are strings, got {_shown(data)}")
    return header.read_values([each.encode() for each in items])


def _read_values(header: TensorHeader, chunk: bytes) -> NDArray[Any]:
    flat = b"[%b]" % chunk.translate(None, b"[]").strip(b", \t\r\n")
    decoder = _DECODERS[header.dtype.kind]
    try:
        values = decoder.decode(flat)
    except (msgspec.DecodeError, UnicodeDecodeError):
        invalid = _shown(_first_invalid(flat, decoder) or chunk)
        raise header.error(f"expected {header.datatype} values, got {invalid}") from None
    try:
        with np.errstate(over="raise"):
            return TensorHeader(header.name, header.datatype, (len(values),)).read_values(values)
    except FloatingPointError:
        largest = max((value for value in values if isinstance(value, float)), key=abs)
        raise header.error(f"expected values that fit {header.datatype}, got {largest}") from None


def _first_invalid(flat: bytes, decoder: msgspec.json.Decoder[list[float]]) -> bytes:
    """The text of the first value that the decoder refuses. Empty where a value is missing."""
    for text in flat[1:-1].split(b","):
        try:
            decoder.decode(b"[%b]" % text)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return text.strip()
    return b""


def _is_nested_as(punctuation: bytearray, shape: tuple[int, ...]) -> bool:
    """Whether these are the brackets and commas of the shape, as `[[,,],[,,]]` are of (2, 3)."""
    # Counted first, as a shape may call for far more text than the caller sent.
    if punctuation.count(b"[") != sum(accumulate((1, *shape)[:-1], mul)):
        return False
    if 0 in shape:
        shape = shape[: shape.index(0) + 1]
    expected = b""
    for size in reversed(shape):
        expected = b"[%b]" % ((expected + b",") * size)[:-1]
    return punctuation == expected


def _shown(text: bytes) -> str:
    start = " ".join(text[:_SHOWN_CHARACTERS].decode("ascii", errors="replace").split())
    return start + "..." if len(text) > _SHOWN_CHARACTERS else start


def _write_values(values: NDArray[Any]) -> bytes:
    if values.dtype == object:
        try:
            return msgspec.json.encode([text.decode() for text in values])
        except UnicodeDecodeError:
            raise InputError(
                'an output is not UTF-8, which JSON needs; ask for it with "binary_data"'
            ) from None
    if np.isfinite(values).all():
        return msgspec.json.encode(values.tolist())
    # JSON has no NaN or Infinity, and msgspec would write null. Python's clients read the words.
    return json.dumps(values.tolist(), separators=(",", ":")).encode()
