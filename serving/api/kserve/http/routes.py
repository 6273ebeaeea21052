"""What each route does: it turns a request into a call of the core."""

import asyncio
import io
from collections.abc import Callable
from concurrent.futures import Executor
from http import HTTPStatus
from typing import TypeVar, TypeVarTuple

from aiohttp import hdrs, web

from npu.errors import NpuError
from serving.api.kserve.http import codec, compression, messages
from serving.api.security import Security
from serving.core.data_plane import Core
from serving.core.request_limits import check_listed_values, size_limit, too_large
from serving.errors import outcome_of
from serving.peers.forwarder import Forwarder
from serving.peers.links import FORWARDED_HEADER, HttpLink, Request

# Below these, the work takes about as long as handing it to a thread.
_INLINE_TEXT_BYTES = 32 * 1024
_INLINE_VALUES = 2048

# The headers that go to another daemon with a request, and those that come back with its reply.
_PASSED_ON = (
    "authorization",
    "accept-encoding",
    codec.JSON_LENGTH_HEADER.lower(),
    FORWARDED_HEADER,
)
_PASSED_BACK = (hdrs.CONTENT_TYPE, hdrs.CONTENT_ENCODING, codec.JSON_LENGTH_HEADER)

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class Routes:
    """`worker` takes the conversions that are long enough to hold up other callers."""

    def __init__(
        self,
        core: Core,
        forwarder: Forwarder | None,
        security: Security,
        max_request_bytes: int,
        worker: Executor,
    ) -> None:
        self._core = core
        self._forwarder = forwarder
        self._security = security
        self._max_request_bytes = max_request_bytes
        self._worker = worker

    def table(self) -> list[web.RouteDef]:
        name = "{name:[^/]+}"  # aiohttp's own pattern leaves out braces, which a name may have.
        table = [
            web.get("/v2", self._server_metadata),
            web.get("/v2/", self._server_metadata),  # As the protocol's OpenAPI file spells it.
            web.get("/v2/health/live", self._live),
            web.get("/v2/health/ready", self._ready),
            web.get("/v2/models/stats", self._statistics),
            web.post("/v2/repository/index", self._index),
            web.post(f"/v2/repository/models/{name}/load", self._load),
            web.post(f"/v2/repository/models/{name}/unload", self._unload),
        ]
        for model in (f"/v2/models/{name}", f"/v2/models/{name}/versions/{{version}}"):
            table += [
                web.post(f"{model}/infer", self._infer),
                web.get(model, self._metadata),
                web.get(f"{model}/ready", self._model_ready),
                web.get(f"{model}/config", self._config),
                web.get(f"{model}/stats", self._statistics),
            ]
        return table

    async def _live(self, _: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def _ready(self, _: web.Request) -> web.Response:
        return _readiness(self._core.ready)

    async def _model_ready(self, request: web.Request) -> web.Response:
        if (forwarded := await self._forward(request)) is not None:
            return forwarded
        name, version = _model(request)
        return _readiness(self._core.model_ready(name, version), name=name)

    async def _server_metadata(self, request: web.Request) -> web.Response:
        self._authorize(request)
        return web.json_response(self._core.server_metadata())

    async def _metadata(self, request: web.Request) -> web.Response:
        self._authorize(request)
        if (forwarded := await self._forward(request)) is not None:
            return forwarded
        return web.json_response(await self._core.metadata(*_model(request)))

    async def _config(self, request: web.Request) -> web.Response:
        self._authorize(request)
        if (forwarded := await self._forward(request)) is not None:
            return forwarded
        return web.json_response(await self._core.config(*_model(request)))

    async def _statistics(self, request: web.Request) -> web.Response:
        self._authorize(request)
        if (forwarded := await self._forward(request)) is not None:
            return forwarded
        return web.json_response({"model_stats": self._core.statistics(*_model(request))})

    async def _index(self, request: web.Request) -> web.Response:
        self._authorize(request)
        body = await self._body(request)
        message = await self._convert(_is_long(body), messages.parse, messages.Index, body)
        return web.json_response(await self._core.index(message.ready))

    async def _load(self, request: web.Request) -> web.Response:
        self._authorize(request, control=True)
        body = await self._body(request)
        message = await self._convert(_is_long(body), messages.parse, messages.Load, body)
        await self._core.load(request.match_info["name"], message.parameters or {})
        return web.json_response({})

    async def _unload(self, request: web.Request) -> web.Response:
        self._authorize(request, control=True)
        await self._core.unload(request.match_info["name"])
        return web.json_response({})

    async def _infer(self, request: web.Request) -> web.Response:
        try:
            self._authorize(request)
            body = await self._body(request, is_inference=True)
        except NpuError as error:
            self._core.count_refusal(outcome_of(error))
            raise
        if self._forwarder and (forwarded := await self._forward(request, body)) is not None:
            return forwarded
        async with self._core.request(*_model(request)) as model:
            json_bytes = codec.json_length(request.headers.get(codec.JSON_LENGTH_HEADER), body)
            if body and not json_bytes:
                metadata = await self._core.metadata(model.name, model.version)
                inference, form = codec.decode_bare_request(body, metadata)
            else:
                inference, form = await self._convert(
                    json_bytes > _INLINE_TEXT_BYTES, codec.decode_request, body, json_bytes
                )
            del body  # The queue's limit in bytes counts only the tensors.
            outputs = await model.infer(inference)
            values = sum(each.size for name, each in outputs.items() if not form.is_binary(name))
            check_listed_values(values, 'ask for the outputs with "binary_data_output"')
            reply, headers = await self._convert(
                values > _INLINE_VALUES,
                codec.encode_response,
                model.name,
                model.version,
                outputs,
                form,
            )
            # Most HTTP libraries list several codings unasked, and floats hardly shrink. A caller
            # who names just one means it.
            coding = request.headers.get(hdrs.ACCEPT_ENCODING, "").lower()
            if coding in compression.CODINGS:
                reply = await self._convert(_is_long(reply), compression.compress, reply, coding)
                headers[hdrs.CONTENT_ENCODING] = coding
        return web.Response(body=reply, headers=headers)

    async def _forward(self, request: web.Request, body: bytes = b"") -> web.Response | None:
        """Another daemon's answer, if this one cannot run the model and that one can."""
        if self._forwarder is None or self._core.can_run(model := _model(request)[0]):
            return None
        headers = {name: request.headers[name] for name in _PASSED_ON if name in request.headers}
        is_inference = request.method == hdrs.METH_POST
        onward = Request(model, request.rel_url.raw_path, body, headers, is_inference)
        if (reply := await self._forwarder.forward(HttpLink, onward)) is None:
            return None
        described = {name: reply.headers[name] for name in _PASSED_BACK if name in reply.headers}
        return web.Response(body=reply.body, status=reply.status, headers=described)

    def _authorize(self, request: web.Request, *, control: bool = False) -> None:
        self._security.check(request.headers.get(hdrs.AUTHORIZATION), control=control)

    async def _body(self, request: web.Request, *, is_inference: bool = False) -> bytes:
        limit = size_limit(self._max_request_bytes, is_inference=is_inference)
        if (declared := request.content_length or 0) > limit:
            raise too_large(limit, declared, is_inference=is_inference)
        received = io.BytesIO()  # A list of chunks could take forty times their bytes.
        while chunk := await request.content.readany():
            received.write(chunk)
            if received.tell() > limit:
                raise too_large(limit, "more", is_inference=is_inference)
        body = received.getvalue()
        coding = request.headers.get(hdrs.CONTENT_ENCODING, "").lower()
        if coding not in ("", "identity"):
            body = await self._convert(True, compression.inflate, body, coding, limit + 1)
        if len(body) > limit:
            raise too_large(limit, "more once inflated", is_inference=is_inference)
        return body

    async def _convert(
        self, long: bool, convert: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        if not long:
            return convert(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._worker, convert, *arguments)


def _model(request: web.Request) -> tuple[str, str]:
    """The name and the version in the path. Either is empty where the path has none."""
    return request.match_info.get("name", ""), request.match_info.get("version", "")


def _is_long(text: bytes) -> bool:
    return len(text) > _INLINE_TEXT_BYTES


def _readiness(ready: bool, **fields: str) -> web.Response:
    status = HTTPStatus.OK if ready else HTTPStatus.SERVICE_UNAVAILABLE
    return web.json_response({**fields, "ready": ready}, status=status)
