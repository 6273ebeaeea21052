"""Between the tensors of ModelInfer's messages and arrays."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from npu.errors import InputError, quoted
from serving.errors import UnsupportedError
from serving.grpc_api.protocol import Fields, Message
from serving.tensors import TensorHeader, Tensors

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

# To ignore a parameter that starts like this would be to answer another question.
_UNSUPPORTED_PARAMETERS = ("sequence_", "shared_memory_", "classification")

# Requests are decoded on the event loop, and one message has room for millions of empty tensors.
_MAX_TENSORS = 4096


def decode_request(request: Message) -> tuple[Tensors, list[str] | None]:
    """The inputs, and the names of the outputs that are wanted, or None for all."""
    tensor_count = len(request.inputs) + len(request.outputs)
    if tensor_count > _MAX_TENSORS:
        raise InputError(f"expected at most {_MAX_TENSORS} tensors, got {tensor_count}")
    for part in (request, *request.inputs, *request.outputs):
        for key in part.parameters:
            if key.startswith(_UNSUPPORTED_PARAMETERS):
                raise UnsupportedError(f"parameter {quoted(key)} is not supported")
    inputs = decode_tensors(request.inputs, request.raw_input_contents)
    return inputs, [output.name for output in request.outputs] or None


def decode_tensors(entries: Sequence[Message], raw_contents: Sequence[bytes]) -> Tensors:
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
        elif entry.contents.ListFields():
            raise header.error("expected raw or typed contents, got both")
        else:
            tensors[header.name] = header.read_bytes(raw_contents[index])
    return tensors


def encode_tensors(tensors: Tensors) -> tuple[list[Fields], list[bytes]]:
    """Entries and their raw contents. Never typed values, which tritonclient cannot read."""
    entries = [vars(TensorHeader.of(name, tensor)) for name, tensor in tensors.items()]
    return entries, [tensor.tobytes() for tensor in tensors.values()]


def _decode_typed(header: TensorHeader, contents: Message) -> NDArray[Any]:
    expected = _CONTENTS_FIELDS.get(header.datatype)
    if expected is None:
        raise header.error(f"{header.datatype} can only be sent in raw_input_contents")
    for field, _ in contents.ListFields():
        if field.name != expected:
            raise header.error(f"expected {header.datatype} in {expected}, got {field.name}")
    return header.read_values(getattr(contents, expected))
