"""Between the tensors and parameters of gRPC messages and those of the core."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from npu.errors import InputError
from serving.grpc_api.protocol import CALLS, Fields, Message, parse
from serving.grpc_api.wire import split_raw_contents
from serving.request import InferRequest, Parameters, refuse_unsupported
from serving.tensors import DATATYPES, TensorHeader, Tensors, raw_bytes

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
}

# Requests are decoded on the event loop, and one message has room for millions of either.
_MAX_TENSORS = 4096
_MAX_PARAMETERS = 128


class InferMessage(NamedTuple):
    """A ModelInferRequest, and any raw contents that were taken out of it."""

    fields: Message
    raw_contents: Sequence[memoryview]

    @classmethod
    def parse(cls, data: bytes) -> "InferMessage":
        rest, raw_contents = split_raw_contents(data)
        return cls(parse(CALLS["ModelInfer"].request, rest), raw_contents)


def decode_request(request: Message, raw_contents: Sequence[memoryview] = ()) -> InferRequest:
    inputs, outputs = request.inputs, request.outputs
    tensor_count = len(inputs) + len(outputs)
    if tensor_count > _MAX_TENSORS:
        raise InputError(f"expected at most {_MAX_TENSORS} tensors, got {tensor_count}")
    for entry in inputs:
        refuse_unsupported(decode_parameters(entry.parameters))
    return InferRequest.of(
        decode_tensors(inputs, raw_contents or request.raw_input_contents),
        decode_parameters(request.parameters),
        [(entry.name, decode_parameters(entry.parameters)) for entry in outputs],
    )


def decode_parameters(parameters: Mapping[str, Message]) -> Parameters:
    """Each parameter's value, in whichever field it came, or None if it has none."""
    if not parameters:
        return {}
    if len(parameters) > _MAX_PARAMETERS:
        raise InputError(f"expected at most {_MAX_PARAMETERS} parameters, got {len(parameters)}")
    return {
        key: next((value for _, value in parameter.ListFields()), None)
        for key, parameter in parameters.items()
    }


def decode_tensors(
    entries: Sequence[Message], raw_contents: Sequence[bytes | memoryview]
) -> Tensors:
    """Either every tensor has raw contents, or each carries its own typed values."""
    if raw_contents and len(raw_contents) != len(entries):
        raise InputError(
            f"expected raw contents for each of {len(entries)} inputs, got {len(raw_contents)}"
        )
    tensors = {}
    for index, entry in enumerate(entries):
        header = TensorHeader(entry.name, entry.datatype, tuple(entry.shape))
        if header.name in tensors:
            raise header.error("given twice")
        if not raw_contents:
            tensors[header.name] = _decode_typed(header, entry.contents)
        elif entry.HasField("contents") and entry.contents.ListFields():
            raise header.error("expected raw or typed contents, got both")
        else:
            tensors[header.name] = header.read_bytes(raw_contents[index])
    return tensors


def encode_tensors(tensors: Tensors) -> tuple[list[Fields], list[bytes]]:
    """Entries and their raw contents. Never typed values, which tritonclient cannot read."""
    entries = [vars(TensorHeader.of(name, tensor)) for name, tensor in tensors.items()]
    return entries, [raw_bytes(tensor) for tensor in tensors.values()]


def _decode_typed(header: TensorHeader, contents: Message) -> NDArray[Any]:
    expected = _CONTENTS_FIELDS.get(DATATYPES[header.dtype])
    if expected is None:
        raise header.error(f"{header.datatype} can only be sent in raw_input_contents")
    for field, _ in contents.ListFields():
        if field.name != expected:
            raise header.error(f"expected {header.datatype} in {expected}, got {field.name}")
    return header.read_values(getattr(contents, expected))
