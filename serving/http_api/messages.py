"""The JSON that callers send. Fields that are not named here are ignored."""

import re
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from npu.errors import InputError

Parameters = dict[str, bool | int | float | str | None]


class Input(Struct):
    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: Parameters | None = None
    data: Raw = Raw()  # Left as text until the datatype says how to read it.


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
      (?P<word> NaN | -?Infinity )
    | " (?: [^"\\]++ | \\. )*+ "?  # A string, in which the words are left alone.
    | , [^"NI]{0,65536} ,          # A run of numbers. Between matches, other threads get the GIL.
    """,
    re.VERBOSE | re.DOTALL,
)


def parse(kind: type[_Message], text: bytes) -> _Message:
    """An empty text is a message with no fields."""
    try:
        return msgspec.json.decode(_quote_non_finite(text) or b"{}", type=kind)
    except msgspec.ValidationError as error:
        raise InputError(f"the request does not follow the protocol: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"expected a JSON request: {error}") from None
    except RecursionError:
        raise InputError("expected a JSON request, got one that is nested too deeply") from None


def _quote_non_finite(text: bytes) -> bytes:
    """Python's clients write NaN and Infinity as bare words, which are not JSON."""
    if b"NaN" not in text and b"Infinity" not in text:
        return text
    return _TOKEN.sub(lambda match: b'"%b"' % match[0] if match["word"] else match[0], text)
