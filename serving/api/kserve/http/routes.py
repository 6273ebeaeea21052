"""Each route: the data plane's method that it goes through, and its translation."""

import json
from functools import partial
from http import HTTPStatus

from aiohttp import hdrs, web

from serving.api import compression
from serving.api.converter import INLINE_COPY_BYTES, INLINE_TEXT_BYTES, INLINE_VALUES
from serving.api.http.adapter import Adapter, Respond, Route
from serving.api.http.call import HttpCall
from serving.api.http.response import respond
from serving.api.kserve import responses
from serving.api.kserve.http import codec, generate, messages
from serving.api.kserve.parameters import config_override, unloads_members
from serving.api.kserve.responses import Fields
from serving.core.request import InferRequest, SequenceRequest
from serving.core.request_limits import check_listed_values
from serving.core.tensors import Buffer, Tensors, copied_bytes, string_bytes
from serving.dataplane.local import LocalServer
from serving.dataplane.plane import DataPlane
from serving.models.model_control import ModelControl
from serving.models.served import ServedModel

_JSON_GROWTH = 6  # A control character in a string is written as `\u0001`.


class _Call(HttpCall):
    protocol_headers = (hdrs.ACCEPT_ENCODING.lower(), codec.JSON_LENGTH_HEADER.lower())
    reply_headers = (codec.JSON_LENGTH_HEADER,)


class _InferCall(_Call):
    async def peek_sequence(self) -> SequenceRequest | None:
        json_bytes = codec.json_length(self.header(codec.JSON_LENGTH_HEADER), self.body)
        text = memoryview(self.body)[:json_bytes]
        if not await self.convert(_is_long(text), codec.may_have_sequence, text):
            return None
        self.hold(len(self.body) + codec.decoding_bytes(json_bytes))
        return await self.convert(_is_long(text), codec.decode_sequence, text)


def _routes(plane: DataPlane) -> list[Route]:
    name = "{name:[^/]+}"  # aiohttp's own pattern leaves out braces, which a name may have.
    get: dict[str, Respond] = {
        "/v2": partial(plane.query, responses.server_metadata),
        "/v2/": partial(plane.query, responses.server_metadata),  # As the OpenAPI file spells it.
        "/v2/health/live": partial(plane.probe, responses.server_live),
        "/v2/health/ready": partial(plane.probe, _server_ready),
        "/v2/models/stats": partial(plane.query, responses.model_statistics),
    }
    post: dict[str, Respond] = {
        "/v2/repository/index": partial(plane.query, _index),
        f"/v2/repository/models/{name}/load": partial(plane.control, _load),
        f"/v2/repository/models/{name}/unload": partial(plane.control, _unload),
    }
    for model in (f"/v2/models/{name}", f"/v2/models/{name}/versions/{{version}}"):
        post[f"{model}/infer"] = partial(plane.infer, _infer)
        post[f"{model}/generate"] = partial(plane.infer, generate.generate)
        post[f"{model}/generate_stream"] = partial(plane.infer, generate.generate_stream)
        get[model] = partial(plane.query, _model_metadata)
        get[f"{model}/ready"] = partial(plane.probe, _model_ready)
        get[f"{model}/config"] = partial(plane.query, responses.model_config)
        get[f"{model}/stats"] = partial(plane.query, responses.model_statistics)
    return [
        Route(method, path, each, _InferCall if path.endswith("/infer") else _Call)
        for method, table in ((web.post, post), (web.get, get))  # Inference is matched first.
        for path, each in table.items()
    ]


ADAPTER = Adapter("", _routes, lambda failure: (failure.status, {"error": failure.message}))


async def _server_ready(server: LocalServer, _: HttpCall) -> web.Response:
    return _readiness(server.ready)


async def _model_metadata(server: LocalServer, call: HttpCall) -> responses.Fields:
    """Triton's gRPC message has no `properties`, so only HTTP shows a task."""
    fields = await responses.model_metadata(server, call)
    if task := server.loaded(call.model, call.version).task:
        shown = task.metadata.items()
        fields["properties"] = {k: x if isinstance(x, str) else json.dumps(x) for k, x in shown}
    return fields


async def _model_ready(server: LocalServer, call: HttpCall) -> web.Response:
    return _readiness(server.model_ready(call.model, call.version), name=call.model)


async def _index(server: LocalServer, call: HttpCall) -> web.Response:
    message = await call.convert(_is_long(call.body), messages.parse, messages.Index, call.body)
    return web.json_response(list(map(responses.index_entry, await server.index(message.ready))))


async def _load(control: ModelControl, call: HttpCall) -> Fields:
    message = await call.convert(_is_long(call.body), messages.parse, messages.Load, call.body)
    await control.load(call.model, config_override(message.parameters or {}))
    return {}


async def _unload(control: ModelControl, call: HttpCall) -> Fields:
    message = await call.convert(_is_long(call.body), messages.parse, messages.Load, call.body)
    await control.unload(call.model, unloads_members(message.parameters or {}))
    return {}


async def _infer(model: ServedModel, call: HttpCall) -> web.StreamResponse:
    request, form = await _decode(model, call)
    call.join(request.sequence)
    outputs = await model.infer(request)
    del request
    return await _encode(model, call, outputs, form)


async def _decode(model: ServedModel, call: HttpCall) -> tuple[InferRequest, codec.ResponseFormat]:
    """The call lets go of its body, but holds the memory of the tensors until they have run."""
    body, call.body = call.body, b""
    json_bytes = codec.json_length(call.header(codec.JSON_LENGTH_HEADER), body)
    is_long = json_bytes > INLINE_TEXT_BYTES or len(body) > INLINE_COPY_BYTES
    if not is_long and len(body) > INLINE_TEXT_BYTES:  # Strings are read one by one.
        is_long = codec.may_have_strings(body[:json_bytes])
    call.hold(len(body) + codec.decoding_bytes(json_bytes))
    if body and not json_bytes:
        inputs = model.interface.inputs.values()
        request, form = await call.convert(is_long, codec.decode_bare_request, body, inputs)
    else:
        request, form = await call.convert(is_long, codec.decode_request, body, json_bytes)
    if call.held_bytes:
        call.hold((len(body) if json_bytes < len(body) else 0) + copied_bytes(request.inputs))
    return request, form


async def _encode(
    model: ServedModel, call: HttpCall, outputs: Tensors, form: codec.ResponseFormat
) -> web.StreamResponse:
    listed = output_bytes = binary_bytes = copy_bytes = 0
    for name, tensor in outputs.items():
        output_bytes += tensor.nbytes
        if form.is_binary(name):
            binary_bytes += tensor.nbytes
            copy_bytes += string_bytes(tensor)
        else:
            listed += tensor.size
            copy_bytes += _JSON_GROWTH * string_bytes(tensor)
    check_listed_values(listed, 'ask for the outputs with "binary_data_output"')

    def hold(text_bytes: int) -> None:
        call.hold(output_bytes + copy_bytes + text_bytes, output_bytes, "the answer")

    hold(0)
    is_long = listed > INLINE_VALUES or copy_bytes > _JSON_GROWTH * INLINE_TEXT_BYTES
    parts, headers = await call.convert(
        is_long, codec.encode_response, model.name, model.version, outputs, form, hold
    )
    # Most HTTP libraries list several codings unasked, and Go's names gzip alone. Binary tensors
    # hardly shrink, so they are compressed only for a caller who must have meant it.
    coding = (call.header(hdrs.ACCEPT_ENCODING) or "").lower()
    if coding == "deflate" or (coding == "gzip" and not binary_bytes):
        size_bytes = sum(map(len, parts))
        parts = await call.convert(
            size_bytes > INLINE_TEXT_BYTES,
            compression.compress,
            parts,
            coding,
            lambda more_bytes: hold(size_bytes - binary_bytes + more_bytes),
        )
        headers[hdrs.CONTENT_ENCODING] = coding
    return respond(call, parts, headers)


def _is_long(text: Buffer) -> bool:
    return len(text) > INLINE_TEXT_BYTES


def _readiness(ready: bool, **fields: str) -> web.Response:
    status = HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE
    return web.json_response({**fields, "ready": ready}, status=status)
