"""Writes the JSON of an answer that has an entry for each input."""

from collections.abc import Iterable, Sequence

import msgspec
from aiohttp import hdrs, web

from npu.tokenising.batches import Tokens
from serving.api.converter import INLINE_VALUES, steps
from serving.api.http.adapter import Json
from serving.api.http.call import HttpCall
from serving.api.http.response import respond
from serving.api.text.fields import invalid
from serving.core.tensors import Buffer

MAX_ANSWER_VALUES = 2**22
# A number as FP32, and then as text.
_VALUE_BYTES = 32


def hold_values(call: HttpCall, inputs: int, width: int, param: str) -> None:
    """Before any work is done for an answer with this many numbers for each input."""
    if inputs * width > MAX_ANSWER_VALUES:
        most = MAX_ANSWER_VALUES // width
        raise invalid(param, f"at most {most} inputs of {width} numbers each, got {inputs}")
    call.hold(call.held_bytes + inputs * width * _VALUE_BYTES, what="the answer")


def usage(tokens: Sequence[Tokens]) -> Json:
    count = sum(len(each.ids) for each in tokens)
    return {"prompt_tokens": count, "total_tokens": count}


async def listing(
    call: HttpCall, fields: Json, key: str, entries: Iterable[Json], values: int
) -> web.StreamResponse:
    """`fields`, with `entries` as a list under `key`. `values` says how long it takes to write."""

    def parts() -> list[Buffer]:
        written: list[Buffer] = [msgspec.json.encode({**fields, key: []}).removesuffix(b"]}")]
        for number, each in enumerate(steps(entries)):
            written.append(b"," * bool(number) + msgspec.json.encode(each))
        return [*written, b"]}"]

    body = await call.convert(values > INLINE_VALUES, parts)
    return respond(call, body, {hdrs.CONTENT_TYPE: "application/json"})
