"""Reads a request's JSON field by field, so that an error can name the field."""

import codecs
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, TypeVar

import msgspec

from npu.errors import InputError, quoted
from npu.hardware.spec import MIB
from serving.api.converter import steps
from serving.core.tensors import Buffer
from serving.dataplane.call import Call
from serving.errors import ParameterError, TooLargeError

MAX_TEXT_REQUEST_BYTES = 2 * MIB
# `[],` takes this many times its bytes once it is parsed.
_PARSED_GROWTH = 32


class Fields(msgspec.Struct, kw_only=True):
    """A JSON object, in which null is the same as no field, and an unknown field is refused.

    `neutral` has the fields that are not supported, each with its values that ask for nothing.
    `labels` are the fields that cannot change an answer, whatever their values.
    """

    neutral: ClassVar[Mapping[str, Sequence[object]]] = {}
    labels: ClassVar[Sequence[str]] = ()


_Fields = TypeVar("_Fields", bound=Fields)


def _check_size(size_bytes: int, max_bytes: int = MAX_TEXT_REQUEST_BYTES) -> None:
    if size_bytes > max_bytes:
        raise TooLargeError(
            f"expected a request of at most {max_bytes} bytes, got {size_bytes}; send less text"
        )


def hold_parsed(call: Call, size_bytes: int) -> None:
    """For a request of this size, as objects and then as tokens."""
    _check_size(size_bytes)
    call.hold(max(_PARSED_GROWTH * size_bytes, call.held_bytes))


def parse_object(
    text: Buffer, kind: Any = dict[str, Any], max_bytes: int = MAX_TEXT_REQUEST_BYTES
) -> Any:
    _check_size(len(text), max_bytes)
    try:
        return msgspec.json.decode(bytes(text).removeprefix(codecs.BOM_UTF8), type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"expected a JSON object in UTF-8: {error}") from None
    except RecursionError:
        raise InputError("expected a JSON object, got one that is nested too deeply") from None


def read_fields(
    kind: type[_Fields], given: Mapping[str, Any], path: str = "", *, strict: bool = True
) -> _Fields:
    """`path` leads to a nested object. Unless `strict`, a number or a flag may come as text."""
    known, values = _fields_of(kind), {}
    for name, value in steps(given.items()):
        if value is None or name in kind.labels:
            continue
        if name in known:
            values[name] = _convert(path + name, value, known[name].type, strict)
        elif _without_nulls(value) not in (neutral := kind.neutral.get(name, ())):
            choices = " or ".join(msgspec.json.encode(each).decode() for each in neutral)
            raise unsupported(path + name, "leave it out" + (choices and f", or send {choices}"))
    for name, field in known.items():
        if field.required and name not in values:
            raise missing(path + name)
    return kind(**values)


def missing(param: str) -> ParameterError:
    return ParameterError(f"{quoted(param)} is required", param, "missing_required_parameter")


def invalid(param: str, problem: str) -> ParameterError:
    return ParameterError(f"{quoted(param)}: {problem}", param, "invalid_value")


def unsupported(param: str, advice: str) -> ParameterError:
    message = f"{quoted(param)} is not supported as it was given; {advice}"
    return ParameterError(message, param, "unsupported_parameter")


def _without_nulls(value: object) -> object:
    return {k: x for k, x in value.items() if x is not None} if isinstance(value, dict) else value


@cache
def _fields_of(kind: type[Fields]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(kind)}


def _convert(param: str, value: object, kind: Any, strict: bool) -> object:
    try:
        return msgspec.convert(value, kind, strict=strict, str_keys=True)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$", f"`{param}").replace(" | null`", "`")
        raise invalid(param, problem[0].lower() + problem[1:]) from None
