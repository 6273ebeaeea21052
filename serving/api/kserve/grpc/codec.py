"""Between the tensors and parameters of gRPC messages and those of the core."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from npu.errors import InputError
from npu.hardware.spec import MIB
from serving.api.kserve.grpc.protocol import INFER, Message, parse
from serving.api.kserve.grpc.wire import check_limits, split_raw_contents
from serving.api.kserve.parameters import Parameters, check_parameters, infer_request
from serving.api.kserve.responses import Fields
from serving.core.request import InferRequest
from serving.core.request_limits import check_parameter_count, check_tensor_count
from serving.core.tensors import DATATYPES, TensorHeader, Tensors, raw_bytes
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
}

# protobuf cannot write a message of 2 GiB, and the tensors are not all of it.
MAX_CONTENTS_BYTES = 2000 * MIB


def parse_request(data: bytes) -> tuple[Message, Sequence[memoryview]]:
    """A ModelInferRequest, and any raw contents that were taken out of it."""
    check_limits(data)
    rest, raw_contents = split_raw_contents(data)
    return parse(INFER.request, rest), raw_contents


def decode_request(request: Message, raw_contents: Sequence[memoryview] = ()) -> InferRequest:
    inputs, outputs = request.inputs, request.outputs
    check_tensor_count(len(inputs) + len(outputs))
    for entry in inputs:
        check_parameters(decode_parameters(entry.parameters))
    return infer_request(
        decode_tensors(inputs, raw_contents or request.raw_input_contents),
        decode_parameters(request.parameters),
        [(entry.name, decode_parameters(entry.parameters)) for entry in outputs],
    )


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
            raise header.error("expected it once, got it twice")
        if not raw_contents:
            tensors[header.name] = _decode_typed(header, entry.contents)
        elif entry.HasField("contents") and entry.contents.ListFields():
            raise header.error("expected raw or typed contents, got both")
        else:
            tensors[header.name] = header.read_bytes(raw_contents[index])
    return tensors


def encode_tensors(tensors: Tensors) -> tuple[list[Fields], list[bytes]]:
    """Entries and their raw contents. Never typed values, which tritonclient cannot read."""
    if (size_bytes := sum(each.nbytes for each in tensors.values())) > MAX_CONTENTS_BYTES:
        raise TooLargeError(
            f"a gRPC message holds at most {MAX_CONTENTS_BYTES} bytes of tensors, and these have "
            f"{size_bytes}; send a smaller batch, or ask for fewer outputs"
        )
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
