"""Each unary call: the data plane's method that it goes through, and its translation."""

from collections.abc import Awaitable, Callable
from functools import partial

from npu.errors import quoted
from serving.api.converter import INLINE_COPY_BYTES, INLINE_TEXT_BYTES, joined
from serving.api.kserve import responses
from serving.api.kserve.grpc import codec
from serving.api.kserve.grpc.call import GrpcCall
from serving.api.kserve.grpc.generate import generate
from serving.api.kserve.grpc.protocol import Message
from serving.api.kserve.parameters import config_override, unloads_members
from serving.api.kserve.responses import Fields
from serving.core.tensors import BYTES, Buffer, copied_bytes, string_bytes
from serving.dataplane.local import LocalServer
from serving.dataplane.plane import DataPlane
from serving.errors import UnsupportedError
from serving.models.model_control import ModelControl
from serving.models.served import ServedModel
from serving.peers.links import PeerReply

# Fields are made into the method's response.
Respond = Callable[[GrpcCall], Awaitable[Fields | bytes | PeerReply]]

_SENT_COPIES = 2  # gRPC copies a message to send it, and keeps both until it has left.


def unary_calls(plane: DataPlane) -> dict[str, Respond]:
    return {
        "ServerLive": partial(plane.probe, responses.server_live),
        "ServerReady": partial(plane.probe, _server_ready),
        "ModelReady": partial(plane.probe, _model_ready),
        "ServerMetadata": partial(plane.query, responses.server_metadata),
        "ModelMetadata": partial(plane.query, responses.model_metadata),
        "ModelConfig": partial(plane.query, _model_config),
        "ModelStatistics": partial(plane.query, responses.model_statistics),
        "RepositoryIndex": partial(plane.query, _index),
        "ModelInfer": partial(plane.infer, model_infer),
        "RepositoryModelLoad": partial(plane.control, _load),
        "RepositoryModelUnload": partial(plane.control, _unload),
    }


async def model_infer(model: ServedModel, call: GrpcCall) -> bytes:
    if model.generator and call.is_streamed:
        await generate(model, model.generator, call)
        return b""
    is_long = call.is_long or len(call.body) > INLINE_COPY_BYTES
    if len(call.body) > INLINE_TEXT_BYTES:  # Strings are read one by one.
        is_long |= any(each.datatype == BYTES for each in call.message.inputs)
    request = await call.convert(is_long, codec.decode_request, call.message, call.split)
    if is_long:
        body_bytes = len(call.body) if call.split.raw_contents else 0
        call.hold(body_bytes + copied_bytes(request.inputs))
    call.forget_request()
    call.join(request.sequence)
    outputs = await model.infer(request)
    text_bytes = sum(map(string_bytes, outputs.values()))
    if is_long := text_bytes > INLINE_TEXT_BYTES:  # Unlike numbers, strings are copied.
        call.hold(max(call.held_bytes, text_bytes), what="the answer")
    parts = await call.convert(
        is_long, codec.encode_response, model.name, model.version, call.id, outputs
    )
    del request, outputs
    return await as_message(call, parts, are_outputs=True)


async def as_message(call: GrpcCall, parts: list[Buffer], are_outputs: bool = False) -> bytes:
    """Joins a response's parts, and empties the list, so that there are never three copies."""
    if call.is_streamed:
        parts[:] = codec.in_stream(parts)
    size_bytes = sum(map(len, parts))
    held_bytes = max(_SENT_COPIES * size_bytes, call.least_bytes)
    if size_bytes <= INLINE_COPY_BYTES:
        call.hold(held_bytes, what="the answer")
        return b"".join(parts)
    call.hold(held_bytes, size_bytes * are_outputs, "the answer, with gRPC's copy of it,")
    message = await call.convert(True, joined, parts)
    parts.clear()
    call.hold(held_bytes, what="the answer, with gRPC's copy of it,")
    return message


async def _server_ready(server: LocalServer, _: GrpcCall) -> Fields:
    return {"ready": server.ready}


async def _model_ready(server: LocalServer, call: GrpcCall) -> Fields:
    return {"ready": server.model_ready(call.model, call.version)}


async def _model_config(server: LocalServer, call: GrpcCall) -> Fields:
    return {"config": await responses.model_config(server, call)}


async def _index(server: LocalServer, call: GrpcCall) -> Fields:
    _refuse_named_repository(call.message)
    return {"models": list(map(responses.index_entry, await server.index(call.message.ready)))}


async def _load(control: ModelControl, call: GrpcCall) -> Fields:
    _refuse_named_repository(call.message)
    await control.load(
        call.model, config_override(codec.decode_parameters(call.message.parameters))
    )
    return {}


async def _unload(control: ModelControl, call: GrpcCall) -> Fields:
    _refuse_named_repository(call.message)
    parameters = codec.decode_parameters(call.message.parameters)
    await control.unload(call.model, unloads_members(parameters))
    return {}


def _refuse_named_repository(request: Message) -> None:
    if name := request.repository_name:
        raise UnsupportedError(f"expected an empty repository_name, got {quoted(name)}")
