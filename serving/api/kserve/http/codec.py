"""Inference requests and responses as bodies: JSON, then the bytes of each binary tensor."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from npu.errors import InputError, quoted
from serving.api.compression import Growth
from serving.api.converter import steps
from serving.api.kserve.http import messages
from serving.api.kserve.http.json_data import read_data, write_data
from serving.api.kserve.parameters import (
    check_parameters,
    flag,
    infer_request,
    sequence_request,
)
from serving.api.kserve.strings import check_strings, read_raw
from serving.core.interface import TensorMetadata
from serving.core.request import InferRequest, SequenceRequest
from serving.core.request_limits import MAX_LISTED_VALUES, check_listed_values, check_tensor_count
from serving.core.tensors import ALL_DTYPES, BYTES, Buffer, TensorHeader, Tensors, raw_bytes

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_SIGNS_OF_STRINGS = re.compile(rb"BYTES|\\u")
_SIGNS_OF_A_SEQUENCE = re.compile(rb"sequence_id|\\u")
_SEARCHED_BYTES = 64 * 1024  # At a time, as a search holds the GIL.


@dataclass(frozen=True)
class ResponseFormat:
    """The response's id, and which of its outputs are binary rather than JSON."""

    id: str | None = None
    binary_by_default: bool = False
    binary_by_output: Mapping[str, bool] = field(default_factory=dict)

    def is_binary(self, output: str) -> bool:
        return self.binary_by_output.get(output, self.binary_by_default)


def json_length(header: str | None, body: Buffer) -> int:
    """How many bytes at the start of the body are JSON, by the value of `JSON_LENGTH_HEADER`."""
    if header is None:
        return len(body)
    if header.isascii() and header.isdigit() and len(header) < 20 and int(header) <= len(body):
        return int(header)
    raise InputError(f"{JSON_LENGTH_HEADER}: expected 0 to {len(body)}, got {quoted(header)}")


def decoding_bytes(json_bytes: int) -> int:
    """The most that decoding takes beside the body: copies of the text, and 8 bytes for `0,`."""
    return 3 * json_bytes + min(4 * json_bytes, 8 * MAX_LISTED_VALUES)


def may_have_strings(text: Buffer) -> bool:
    """Whether this JSON may give an input the datatype BYTES, which an escape could spell."""
    return _SIGNS_OF_STRINGS.search(text) is not None


def may_have_sequence(text: Buffer) -> bool:
    """Whether this JSON may have a sequence's id, whose key an escape could spell."""
    starts = steps(range(0, len(text), _SEARCHED_BYTES))
    return any(_SIGNS_OF_A_SEQUENCE.search(text, x, x + _SEARCHED_BYTES + 16) for x in starts)


def decode_sequence(text: Buffer) -> SequenceRequest | None:
    """Only that much of a request's JSON, for a daemon that forwards it."""
    return sequence_request(messages.parse(messages.Infer, text).parameters or {})


def decode_request(body: Buffer, json_bytes: int) -> tuple[InferRequest, ResponseFormat]:
    """Binary tensors are views of the body."""
    message = messages.parse(messages.Infer, body[:json_bytes])
    blobs = memoryview(body)[json_bytes:]
    check_tensor_count(len(message.inputs) + len(message.outputs or ()))
    inputs: Tensors = {}
    listed = 0
    headers = [TensorHeader(entry.name, entry.datatype, entry.shape) for entry in message.inputs]
    check_strings(headers)
    for entry, header in zip(message.inputs, headers, strict=True):
        listed += header.size if entry.has_data else 0
        check_listed_values(listed, "send the tensors as binary data")
        if entry.name in inputs:
            raise header.error("expected it once, got it twice")
        inputs[entry.name], blobs = _read_input(header, entry, blobs)
    if surplus := len(blobs):
        raise InputError(f"expected the body to end with its inputs, got {surplus} more bytes")

    parameters = message.parameters or {}
    outputs = [(each.name, each.parameters or {}) for each in message.outputs or ()]
    by_default = flag(parameters, "binary_data_output", default=False)
    by_output = {name: flag(own, "binary_data", default=by_default) for name, own in outputs}
    form = ResponseFormat(message.id, by_default, by_output)
    return infer_request(inputs, parameters, outputs), form


def decode_bare_request(
    body: Buffer, inputs: Collection[TensorMetadata]
) -> tuple[InferRequest, ResponseFormat]:
    """A body with no JSON is the model's only input, and its length gives the one free size."""
    if (count := len(inputs)) != 1:
        raise InputError(f"a body with no JSON needs a model with 1 input, and this has {count}")
    (sole,) = inputs
    shape = list(sole.shape)
    if sole.datatype == BYTES:  # As in Triton, it is one string, with no length before it.
        one = TensorHeader(sole.name, BYTES, tuple(map(abs, shape))).read_values([bytes(body)])
        return InferRequest({sole.name: one}), ResponseFormat(binary_by_default=True)
    if shape.count(-1) > 1 and shape[0] == -1:
        shape[0] = 1  # A batch of one.
    if shape.count(-1) > 1:
        raise InputError(f"a body with no JSON cannot give the sizes of {list(sole.shape)}")
    if -1 in shape:
        step_bytes = -math.prod(shape) * ALL_DTYPES[sole.datatype].itemsize
        shape[shape.index(-1)] = len(body) // max(step_bytes, 1)
    tensor = TensorHeader(sole.name, sole.datatype, tuple(shape)).read_bytes(body)
    return InferRequest({sole.name: tensor}), ResponseFormat(binary_by_default=True)


def encode_response(
    name: str, version: str, outputs: Tensors, form: ResponseFormat, grow: Growth
) -> tuple[list[Buffer], dict[str, str]]:
    """The parts of the body, and the headers that describe it. `grow` is told of the text."""
    message = {"model_name": name, "model_version": version}
    opening = msgspec.json.encode(message if form.id is None else {"id": form.id, **message})
    text: list[Buffer] = [opening[:-1], b',"outputs":[']
    blobs, data_bytes = [], 0
    for index, (output, tensor) in enumerate(outputs.items()):
        entry = _output_start(output, tensor.dtype, tensor.shape)
        text.append(b"," + entry if index else entry)
        if form.is_binary(output):
            blobs.append(raw_bytes(tensor))
            text.append(b',"parameters":{"binary_data_size":%d}}' % len(blobs[-1]))
            continue
        text.append(b',"data":')
        for piece in write_data(tensor):
            grow(data_bytes := data_bytes + len(piece))
            text.append(piece)
        text.append(b"}")
    text.append(b"]}")
    if not blobs:
        return text, {"Content-Type": "application/json"}
    length = str(sum(map(len, text)))
    if not data_bytes:  # Or each of its scraps would be a packet, before large tensors.
        text = [b"".join(text)]
    return text + blobs, {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: length}


@lru_cache(maxsize=1024)
def _output_start(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return msgspec.json.encode(vars(TensorHeader.of_layout(name, dtype, shape)))[:-1]


def _read_input(
    header: TensorHeader, entry: messages.Input, blobs: memoryview
) -> tuple[NDArray[Any], memoryview]:
    """The tensor, and the binary data that is left for later ones."""
    parameters = entry.parameters or {}
    size = parameters.get("binary_data_size")
    if len(parameters) > (size is not None):
        check_parameters(parameters)
    if (size is None) != entry.has_data:
        received = "neither" if size is None else "both"
        raise header.error(f'expected "data" or "binary_data_size", got {received}')
    if size is None:
        return read_data(header, bytes(entry.data)), blobs
    if type(size) is not int or not 0 <= size < 2**63:
        raise header.error(f'expected a count as "binary_data_size", got {quoted(size)}')
    if len(blobs) < size:
        raise header.error(f"expected {size} bytes after the JSON, got {len(blobs)}")
    return read_raw(header, blobs[:size]), blobs[size:]
