"""Each route: the data plane's method that it goes through, and its translation."""

from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from functools import partial
from http import HTTPStatus

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from serving.api.kserve import responses
from serving.api.kserve.http import codec, compression, messages
from serving.api.kserve.http.call import HttpCall
from serving.api.kserve.parameters import config_override
from serving.api.kserve.responses import Fields
from serving.core.request_limits import check_listed_values
from serving.dataplane.local import LocalServer
from serving.dataplane.plane import DataPlane
from serving.models.model_control import ModelControl
from serving.models.served import ServedModel
from serving.peers.links import PeerReply

# Below these, the work takes about as long as handing it to a thread.
_INLINE_TEXT_BYTES = 32 * 1024
_INLINE_VALUES = 2048

# The headers that come back with a peer's reply.
_PASSED_BACK = (hdrs.CONTENT_TYPE, hdrs.CONTENT_ENCODING, codec.JSON_LENGTH_HEADER)

# Fields are sent as JSON.
_Respond = Callable[[HttpCall], Awaitable[web.Response | Fields | PeerReply]]


def routes(plane: DataPlane, worker: Executor) -> list[web.RouteDef]:
    name = "{name:[^/]+}"  # aiohttp's own pattern leaves out braces, which a name may have.
    get: dict[str, _Respond] = {
        "/v2": partial(plane.query, responses.server_metadata),
        "/v2/": partial(plane.query, responses.server_metadata),  # As the OpenAPI file spells it.
        "/v2/health/live": partial(plane.probe, responses.server_live),
        "/v2/health/ready": partial(plane.probe, _server_ready),
        "/v2/models/stats": partial(plane.query, responses.model_statistics),
    }
    post: dict[str, _Respond] = {
        "/v2/repository/index": partial(plane.query, _index),
        f"/v2/repository/models/{name}/load": partial(plane.control, _load),
        f"/v2/repository/models/{name}/unload": partial(plane.control, _unload),
    }
    for model in (f"/v2/models/{name}", f"/v2/models/{name}/versions/{{version}}"):
        post[f"{model}/infer"] = partial(plane.infer, _infer)
        get[model] = partial(plane.query, responses.model_metadata)
        get[f"{model}/ready"] = partial(plane.probe, _model_ready)
        get[f"{model}/config"] = partial(plane.query, responses.model_config)
        get[f"{model}/stats"] = partial(plane.query, responses.model_statistics)
    return [
        route(path, _handler(respond, worker))
        for route, table in ((web.post, post), (web.get, get))  # Inference is matched first.
        for path, respond in table.items()
    ]


def _handler(respond: _Respond, worker: Executor) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        result = await respond(HttpCall(request, worker))
        if isinstance(result, PeerReply):
            headers = {x: result.headers[x] for x in _PASSED_BACK if x in result.headers}
            return web.Response(body=result.body, status=result.status, headers=headers)
        return result if isinstance(result, web.Response) else web.json_response(result)

    return handle


async def _server_ready(server: LocalServer, _: HttpCall) -> web.Response:
    return _readiness(server.ready)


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
    await control.unload(call.model)
    return {}


async def _infer(model: ServedModel, call: HttpCall) -> web.Response:
    json_bytes = codec.json_length(call.header(codec.JSON_LENGTH_HEADER), call.body)
    if call.body and not json_bytes:
        request, form = codec.decode_bare_request(call.body, model.interface.inputs.values())
    else:
        is_long = json_bytes > _INLINE_TEXT_BYTES
        request, form = await call.convert(is_long, codec.decode_request, call.body, json_bytes)
    call.body = b""  # The queue's limit in bytes counts only the tensors.
    outputs = await model.infer(request)
    values = sum(each.size for name, each in outputs.items() if not form.is_binary(name))
    check_listed_values(values, 'ask for the outputs with "binary_data_output"')
    body, headers = await call.convert(
        values > _INLINE_VALUES, codec.encode_response, model.name, model.version, outputs, form
    )
    # Most HTTP libraries list several codings unasked, and floats hardly shrink. A caller who names
    # just one means it.
    coding = (call.header(hdrs.ACCEPT_ENCODING) or "").lower()
    if coding in compression.CODINGS:
        body = await call.convert(_is_long(body), compression.compress, body, coding)
        headers[hdrs.CONTENT_ENCODING] = coding
    return web.Response(body=body, headers=headers)


def _is_long(text: bytes) -> bool:
    return len(text) > _INLINE_TEXT_BYTES


def _readiness(ready: bool, **fields: str) -> web.Response:
    status = HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE
    return web.json_response({**fields, "ready": ready}, status=status)
