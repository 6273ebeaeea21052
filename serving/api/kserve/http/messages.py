"""The JSON that callers send. Fields that are not named here are ignored.

A tensor's data is left as text, to be read in chunks of bounded size.
"""

import codecs
import io
import re
import secrets
from collections.abc import Iterator
from typing import TypeVar, cast

import msgspec
from msgspec import Raw, Struct

from npu.errors import InputError
from serving.api.converter import joined, steps
from serving.api.kserve.http.json_data import chunks
from serving.core.request_limits import MAX_DESCRIPTION_BYTES, check_description
from serving.core.tensors import MAX_RANK, Buffer

# The protocol's schema allows any value. No parameter that the daemon reads is a list or an object.
Parameters = dict[str, bool | int | float | str | list[Raw] | dict[str, Raw] | None]


class Input(Struct):
    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: Parameters | None = None
    data: Raw = Raw()  # Left as text until the datatype says how to read it.

    @property
    def has_data(self) -> bool:
        """Go and Java write a field that was not set as null."""
        return bytes(memoryview(self.data)[:4]) not in (b"", b"null")


class Output(Struct):
    name: str
    parameters: Parameters | None = None


class Infer(Struct):
    inputs: list[Input]
    outputs: list[Output] | None = None
    parameters: Parameters | None = None
    id: str | None = None


class Index(Struct):
    ready: bool = False


class Load(Struct):
    parameters: Parameters | None = None


_Message = TypeVar("_Message", bound=Struct)

_TOKEN = re.compile(
    rb"""
      # What lies between strings, in chunks that end at a comma so that no word is cut.
      (?P<run> (?: [^"]{1,4096}+ [^",]*+ | "(?: NaN | -?Infinity )" ){1,256} )
    | " (?: [^"\\]++ | \\. )*+ "?  # Any other string, in which the words are left alone.
    """,
    re.VERBOSE | re.DOTALL,
)
_DATA_KEY = re.compile(rb'"data"\s*:\s*(?=\[)')
_ELEMENTS = re.compile(rb'(?:[^"{}]{1,4096}+|"(?:NaN|-?Infinity)"){1,32}')
_STRING_ARRAY = re.compile(rb'(?:[\[\],\s]++|"(?:NaN|-?Infinity)")*+"')
_FOR_STRINGS = "JSON strings count too, so send long BYTES tensors as binary data"


def parse(kind: type[_Message], body: Buffer) -> _Message:
    """An empty body is a message with no fields."""
    try:
        is_long = len(body) > MAX_DESCRIPTION_BYTES
        text = (joined([body]) if is_long else bytes(body)).removeprefix(codecs.BOM_UTF8)
        text, arrays = _take_out_arrays(text) if is_long else (text, {})
        message = msgspec.json.decode(_quote_non_finite(text) or b"{}", type=kind)
    except msgspec.ValidationError as error:
        raise InputError(f"the request does not follow the protocol: {error}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"expected a JSON request in UTF-8: {error}") from None
    except RecursionError:
        raise InputError("expected a JSON request, got one that is nested too deeply") from None
    if arrays and isinstance(message, Infer):
        for each in message.inputs:
            each.data = cast(Raw, arrays.get(bytes(each.data), each.data))
    return message


def _take_out_arrays(text: bytes) -> tuple[bytes, dict[bytes, bytes]]:
    """The text with a placeholder for each array of numbers, and the arrays by placeholder.

    Merely to skip them, msgspec would hold the GIL for as long as a probe may take.
    """
    rest, arrays, position = bytearray(), {}, 0
    while key := _DATA_KEY.search(text, position, position + MAX_DESCRIPTION_BYTES):
        check_description(len(rest) + key.end() - position, _FOR_STRINGS)
        rest += text[position : key.end()]
        position = key.end()
        if _STRING_ARRAY.match(text, position, position + MAX_DESCRIPTION_BYTES):
            continue
        if end := text.rfind(b"]", position, max(steps(_element_ends(text, position)))) + 1:
            rest += (placeholder := b'"%b"' % secrets.token_hex(8).encode())
            arrays[placeholder], position = _checked_array(text, position, end), end
        else:
            break
    check_description(len(rest) + len(text) - position, _FOR_STRINGS)
    return bytes(rest) + text[position:], arrays


def _element_ends(text: bytes, position: int) -> Iterator[int]:
    """Ever further positions, up to the first thing that is no part of an array of numbers."""
    while elements := _ELEMENTS.match(text, position):
        yield (position := elements.end())


def _checked_array(text: bytes, start: int, end: int) -> bytes:
    """Each chunk is checked as JSON, inside the brackets that are open around it."""
    array, depth = io.BytesIO(), 0
    for chunk in map(_quote_non_finite, steps(chunks(text, start, end))):
        opening, depth = b"[" * depth, depth + chunk.count(b"[") - chunk.count(b"]")
        if depth > MAX_RANK:
            raise RecursionError
        closing = b"0" + b"]" * depth if chunk.endswith(b",") else b""
        msgspec.json.decode(opening + chunk + closing, type=Raw)
        array.write(chunk)
    return array.getvalue()


def _quote_non_finite(text: bytes) -> bytes:
    """Python's clients write NaN and Infinity as bare words, which are not JSON."""
    if b"NaN" not in text and b"Infinity" not in text:
        return text
    result = io.BytesIO()
    for token in _TOKEN.finditer(text):
        if run := token["run"]:
            run = run.replace(b'"', b"").replace(b"NaN", b'"NaN"')
            result.write(run.replace(b"Infinity", b'"Infinity"').replace(b'-"I', b'"-I'))
        else:
            result.write(token[0])
    return result.getvalue()
