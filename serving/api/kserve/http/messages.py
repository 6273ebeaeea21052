"""The JSON that callers send. Fields that are not named here are ignored.

A tensor's data is left as text, to be read in chunks of bounded size.
"""

import codecs
import io
import re
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from npu.errors import InputError
from serving.core.request_limits import MAX_DESCRIPTION_BYTES, check_description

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


class _Data(Struct):
    data: Raw = Raw()


class _OnlyData(Struct):
    inputs: list[_Data] = []


_Message = TypeVar("_Message", bound=Struct)

_TOKEN = re.compile(
    rb"""
      # What lies between strings, in chunks that end at a comma so that no word is cut.
      (?P<run> (?: [^"]{1,4096}+ [^",]*+ | "(?: NaN | -?Infinity )" ){1,256} )
    | " (?: [^"\\]++ | \\. )*+ "?  # Any other string, in which the words are left alone.
    """,
    re.VERBOSE | re.DOTALL,
)


def parse(kind: type[_Message], text: bytes) -> _Message:
    """An empty text is a message with no fields."""
    try:
        text = _quote_non_finite(text.removeprefix(codecs.BOM_UTF8)) or b"{}"
        if len(text) > MAX_DESCRIPTION_BYTES:
            _check_description(text)
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError as error:
        raise InputError(f"the request does not follow the protocol: {error}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"expected a JSON request in UTF-8: {error}") from None
    except RecursionError:
        raise InputError("expected a JSON request, got one that is nested too deeply") from None


def _check_description(text: bytes) -> None:
    """Measures all but the tensors' data, without building it."""
    check_description(text.count(b"{") * len("{},"))
    inputs = msgspec.json.decode(text, type=_OnlyData).inputs
    check_description(len(text) - sum(len(each.data) for each in inputs))


def _quote_non_finite(text: bytes) -> bytes:
    """Python's clients write NaN and Infinity as bare words, which are not JSON."""
    if b"NaN" not in text and b"Infinity" not in text:
        return text
    result, string_bytes = io.BytesIO(), 0
    for token in _TOKEN.finditer(text):
        if run := token["run"]:
            run = run.replace(b'"', b"").replace(b"NaN", b'"NaN"')
            result.write(run.replace(b"Infinity", b'"Infinity"').replace(b'-"I', b'"-I'))
        else:
            string_bytes += result.write(token[0])
            check_description(string_bytes)
    return result.getvalue()
