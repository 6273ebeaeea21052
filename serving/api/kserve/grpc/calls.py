"""Each unary call: the data plane's method that it goes through, and its translation."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from daemonkit.descriptors import Method
from npu.errors import quoted
from serving.api.kserve import responses
from serving.api.kserve.grpc.codec import (
    decode_parameters,
    decode_request,
    encode_tensors,
    parse_request,
)
from serving.api.kserve.grpc.protocol import INFER, Message, parse
from serving.api.kserve.parameters import config_override
from serving.api.kserve.responses import Fields
from serving.core.request_limits import SizeLimit
from serving.dataplane.call import Call
from serving.dataplane.local import LocalServer
from serving.dataplane.plane import DataPlane
from serving.errors import UnsupportedError
from serving.models.model_control import ModelControl
from serving.models.served import ServedModel
from serving.peers.links import GrpcLink, PeerReply


class GrpcCall(Call):
    """With no `method` it is the opening of a stream, which has only headers."""

    link = GrpcLink
    message: Message = None

    def __init__(self, context: Any, method: Method | None = None, body: bytes = b"") -> None:
        self._context, self._method, self.body = context, method, body

    @property
    def path(self) -> str:
        return self._method.path if self._method else ""

    def header(self, name: str) -> str | None:
        return dict(self._context.invocation_metadata() or ()).get(name)

    async def read(self, limit: SizeLimit) -> None:
        if len(self.body) > limit.max_bytes:
            raise limit.error(len(self.body))
        if self._method is INFER:
            self.message, self.raw_contents = parse_request(self.body)
            self.model, self.version = self.message.model_name, self.message.model_version
        elif self._method:
            self.message = message = parse(self._method.request, self.body)
            self.model = getattr(message, "name", "") or getattr(message, "model_name", "")
            self.version = getattr(message, "version", "")


Respond = Callable[[GrpcCall], Awaitable[Fields | PeerReply]]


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


async def model_infer(model: ServedModel, call: GrpcCall) -> Fields:
    outputs = await model.infer(decode_request(call.message, call.raw_contents))
    entries, raw_contents = encode_tensors(outputs)
    return {
        "model_name": model.name,
        "model_version": model.version,
        "id": call.message.id,
        "outputs": entries,
        "raw_output_contents": raw_contents,
    }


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
    await control.load(call.model, config_override(decode_parameters(call.message.parameters)))
    return {}


async def _unload(control: ModelControl, call: GrpcCall) -> Fields:
    _refuse_named_repository(call.message)
    await control.unload(call.model)
    return {}


def _refuse_named_repository(request: Message) -> None:
    if name := request.repository_name:
        raise UnsupportedError(f"expected an empty repository_name, got {quoted(name)}")
