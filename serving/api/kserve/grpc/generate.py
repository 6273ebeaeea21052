"""A language model's request in a stream, which gets a response for each part of its text."""

from typing import Any

import numpy as np

from npu.errors import InputError, quoted
from serving.api.converter import INLINE_TEXT_BYTES
from serving.api.kserve import generation
from serving.api.kserve.generation import OUTPUT_DATATYPES, TEXT_INPUT, Inputs, Outputs
from serving.api.kserve.grpc import codec
from serving.api.kserve.grpc.call import GrpcCall
from serving.api.text.fields import hold_parsed
from serving.core.tensors import ALL_DTYPES, BYTES
from serving.engines.generation.generator import Generator
from serving.models.served import ServedModel

# tritonclient's `enable_empty_final_response`.
_EMPTY_FINAL = "triton_enable_empty_final_response"


async def generate(model: ServedModel, generator: Generator, call: GrpcCall) -> None:
    hold_parsed(call, len(call.body))
    inputs, names, ends_empty = await call.convert(len(call.body) > INLINE_TEXT_BYTES, _read, call)
    call.forget_request()

    async def send(outputs: Outputs, is_final: bool) -> None:
        tensors = {name: _tensor(name, outputs[name]) for name in names if outputs}
        parts = codec.encode_response(model.name, model.version, call.id, tensors)
        await call.send(b"".join(codec.in_stream(parts, is_final)))

    await generation.generate(
        generator, call, inputs, lambda outputs, is_last: send(outputs, is_last and not ends_empty)
    )
    if ends_empty:
        await send({}, is_final=True)


def _read(call: GrpcCall) -> tuple[Inputs, list[str], bool]:
    """The inputs, the outputs to give, and whether an empty response must follow the last."""
    request = codec.decode_request(call.message, call.split)
    parameters = dict(codec.decode_parameters(call.message.parameters))
    ends_empty = bool(parameters.pop(_EMPTY_FINAL, False))
    given = {name: _value(name, tensor) for name, tensor in request.inputs.items()}
    if TEXT_INPUT not in given:
        raise InputError(f"missing input {quoted(TEXT_INPUT)}: this is a language model")
    inputs = generation.read_inputs(generation.merged(given, "parameters", parameters))
    for name, classes in request.outputs.items():
        if name not in OUTPUT_DATATYPES or classes:
            known = ", ".join(map(quoted, OUTPUT_DATATYPES))
            raise InputError(f"output {quoted(name)}: the model gives {known}, and no classes")
    names = [name for name in request.outputs or inputs.output_names if name in inputs.output_names]
    return inputs, names, ends_empty


def _value(name: str, tensor: Any) -> object:
    if tensor.size != 1:
        raise InputError(f"input {quoted(name)}: expected one element, got {tensor.size}")
    try:
        return value.decode() if isinstance(value := tensor.item(), bytes) else value
    except UnicodeDecodeError as error:
        raise InputError(f"input {quoted(name)}: expected UTF-8: {error}") from None


def _tensor(name: str, value: str | float) -> Any:
    datatype = OUTPUT_DATATYPES[name]
    return np.array([str(value).encode() if datatype == BYTES else value], ALL_DTYPES[datatype])
