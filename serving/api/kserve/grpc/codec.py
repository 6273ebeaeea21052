"""Between the tensors and parameters of gRPC messages and those of the core."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npu.errors import InputError
from npu.hardware.spec import MIB
from serving.api.converter import steps
from serving.api.kserve.grpc import wire
from serving.api.kserve.grpc.protocol import INFER, TENSOR_CONTENTS, Message, parse
from serving.api.kserve.parameters import Parameters, check_parameters, infer_request
from serving.api.kserve.responses import Fields
from serving.api.kserve.strings import check_strings, read_raw
from serving.core.request import InferRequest
from serving.core.request_limits import MAX_LISTED_VALUES, check_parameter_count, check_tensor_count
from serving.core.tensors import BYTES, Buffer, TensorHeader, Tensors, raw_bytes, string_bytes
from serving.errors import TooLargeError

_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    "INT8": "int_contents",
    "INT16": "int_contents",
    "INT32": "int_contents",
    "INT64": "int64_contents",
    "UINT8": "uint_contents",
    "UINT16": "uint_contents",
    "UINT32": "uint_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    BYTES: "bytes_contents",
}

# protobuf cannot write a message of 2 GiB, and the tensors are not all of it.
MAX_CONTENTS_BYTES = 2000 * MIB

_RAW_OUTPUT_CONTENTS = 6  # Of ModelInferResponse.
_INFER_RESPONSE = 2  # Of ModelStreamInferResponse.
# Clients written for decoupled models, which give several responses, wait for this mark.
_FINAL_MARKS = {
    x: INFER.response(parameters={"triton_final_response": {"bool_param": x}}).SerializeToString()
    for x in (False, True)
}

# An empty message, which is two bytes, takes this many times that once it is parsed.
_PARSED_GROWTH = 48
_NO_CONTENTS = wire.Split(b"")


def parse_request(data: bytes) -> tuple[Message, wire.Split]:
    """A ModelInferRequest, and the contents that were taken out of it."""
    split = wire.split(data)
    return parse(INFER.request, split.description), split


def decoding_bytes(split: wire.Split) -> int:
    """The most that a request takes beside its bytes. A typed value may grow from 1 byte to 8."""
    typed_bytes = sum(len(each) for contents in split.typed_contents.values() for each in contents)
    return _PARSED_GROWTH * len(split.description) + 8 * min(typed_bytes, MAX_LISTED_VALUES)


def decode_request(request: Message, split: wire.Split = _NO_CONTENTS) -> InferRequest:
    inputs, outputs = request.inputs, request.outputs
    check_tensor_count(len(inputs) + len(outputs))
    for entry in inputs:
        if parameters := entry.parameters:
            check_parameters(decode_parameters(parameters))
    tensors = decode_tensors(inputs, split.raw_contents or request.raw_input_contents, split)
    if not (outputs or request.parameters):
        return InferRequest(tensors)
    wanted = [(entry.name, decode_parameters(entry.parameters)) for entry in outputs]
    return infer_request(tensors, decode_parameters(request.parameters), wanted)


def decode_parameters(parameters: Mapping[str, Message]) -> Parameters:
    """Each parameter's value, in whichever field it came, or None if it has none."""
    if not parameters:
        return {}
    check_parameter_count(len(parameters))
    return {
        key: next((value for _, value in parameter.ListFields()), None)
        for key, parameter in parameters.items()
    }


def decode_tensors(
    entries: Sequence[Message], raw_contents: Sequence[Buffer], split: wire.Split = _NO_CONTENTS
) -> Tensors:
    """Either every tensor has raw contents, or each carries its own typed values."""
    if raw_contents and len(raw_contents) != len(entries):
        raise InputError(
            f"expected raw contents for each of {len(entries)} inputs, got {len(raw_contents)}"
        )
    tensors = {}
    headers = [TensorHeader(entry.name, entry.datatype, tuple(entry.shape)) for entry in entries]
    check_strings(headers)
    for index, (entry, header) in enumerate(zip(entries, headers, strict=True)):
        if header.name in tensors:
            raise header.error("expected it once, got it twice")
        typed = split.typed_contents.get(index)
        if typed and not raw_contents:
            chunks = (parse(TENSOR_CONTENTS, each) for each in steps(wire.typed_chunks(typed)))
            tensors[header.name] = _decode_chunks(header, chunks)
        elif not raw_contents:
            tensors[header.name] = header.read_values(_values(header, entry.contents))
        elif typed or (entry.HasField("contents") and entry.contents.ListFields()):
            raise header.error("expected raw or typed contents, got both")
        else:
            tensors[header.name] = read_raw(header, raw_contents[index])
    return tensors


def encode_tensors(tensors: Tensors) -> tuple[list[Fields], list[bytes]]:
    """Entries and their raw contents, for a request."""
    _check_size(tensors)
    entries = [vars(TensorHeader.of(name, tensor)) for name, tensor in tensors.items()]
    return entries, [bytes(raw_bytes(tensor)) for tensor in tensors.values()]


def encode_response(name: str, version: str, request_id: str, outputs: Tensors) -> list[Buffer]:
    """The parts of a ModelInferResponse. Large tensors are among them as they are.

    Never typed values, which tritonclient cannot read.
    """
    _check_size(outputs)
    parts: list[Buffer] = [_response_start(name, version)]
    if request_id:
        parts.append(INFER.response(id=request_id).SerializeToString())
    for output, tensor in outputs.items():
        contents = raw_bytes(tensor)
        parts += _output_start(output, tensor.dtype, tensor.shape, len(contents)), contents
    return parts


@lru_cache(maxsize=1024)
def _response_start(name: str, version: str) -> bytes:
    start: bytes = INFER.response(model_name=name, model_version=version).SerializeToString()
    return start


@lru_cache(maxsize=1024)
def _output_start(name: str, dtype: np.dtype[Any], shape: tuple[int, ...], size: int) -> bytes:
    """An output's entry and the start of its contents. Repeated fields may be interleaved."""
    entry = vars(TensorHeader.of_layout(name, dtype, shape))
    start: bytes = INFER.response(outputs=[entry]).SerializeToString()
    return start + wire.field_header(_RAW_OUTPUT_CONTENTS, size)


def _check_size(tensors: Tensors) -> None:
    size_bytes = sum(each.nbytes + string_bytes(each) for each in tensors.values())
    if size_bytes > MAX_CONTENTS_BYTES:
        raise TooLargeError(
            f"a gRPC message holds at most {MAX_CONTENTS_BYTES} bytes of tensors, and these have "
            f"{size_bytes}; send a smaller batch, or ask for fewer outputs"
        )


def in_stream(response: list[Buffer], is_final: bool = True) -> list[Buffer]:
    """The parts of the ModelStreamInferResponse that holds a ModelInferResponse."""
    parts = [*response, _FINAL_MARKS[is_final]]
    return [wire.field_header(_INFER_RESPONSE, sum(map(len, parts))), *parts]


def _decode_chunks(header: TensorHeader, chunks: Iterable[Message]) -> NDArray[Any]:
    tensor, received = np.empty(min(header.size, MAX_LISTED_VALUES), header.dtype), 0
    for chunk in chunks:
        values = _values(header, chunk)
        start, received = received, received + len(values)
        if received <= tensor.size:
            part = TensorHeader(header.name, header.datatype, (len(values),))
            tensor[start:received] = part.read_values(values)
    header.expect(header.size, received, "values")
    return tensor.reshape(header.shape)


def _values(header: TensorHeader, contents: Message) -> Sequence[Any]:
    expected = _CONTENTS_FIELDS.get(header.datatype)
    if expected is None:
        raise header.error(f"{header.datatype} can only be sent in raw_input_contents")
    for field, _ in contents.ListFields():
        if field.name != expected:
            raise header.error(f"expected {header.datatype} in {expected}, got {field.name}")
    values: Sequence[Any] = getattr(contents, expected)
    return values
