"""Each route and the data plane's method that it goes through, and the form of an error."""

from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import hdrs, web

from serving.api.converter import INLINE_TEXT_BYTES
from serving.api.http.adapter import Adapter, Json, Route
from serving.api.http.call import HttpCall
from serving.api.http.errors import Failure
from serving.api.openai.audio import FormCall, transcribe
from serving.api.openai.chat import chat
from serving.api.openai.completions import complete
from serving.api.openai.models import describe_model, list_models
from serving.api.tasks.classify import classify
from serving.api.tasks.embeddings import embed
from serving.api.tasks.rerank import rerank
from serving.api.text.fields import Fields, parse_object, read_fields
from serving.core.request_limits import SizeLimit
from serving.dataplane.local import LocalServer
from serving.dataplane.plane import DataPlane
from serving.errors import Outcome

# The SDK sends a request again after any status from 500 up, and these could never succeed.
_NOT_RETRIED = (Outcome.UNSUPPORTED, Outcome.OUT_OF_MEMORY)
_RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank")
_CODES = {Outcome.UNKNOWN_MODEL: "model_not_found", Outcome.UNAUTHENTICATED: "invalid_api_key"}


class _Envelope(msgspec.Struct):
    """All that it takes to route a body. The other fields are skipped."""

    model: Any = None


class _Named(Fields):
    model: str


class _Call(HttpCall):
    """The model is named in the path of a GET, and in the JSON of a POST."""

    takes_hub_names = True

    async def read(self, limit: SizeLimit) -> None:
        await super().read(limit)
        if self._request.method == hdrs.METH_POST:
            is_long = len(self.body) > INLINE_TEXT_BYTES
            envelope = await self.convert(is_long, parse_object, self.body, _Envelope)
            self.model = read_fields(_Named, {"model": envelope.model}).model


def _routes(plane: DataPlane) -> list[Route]:
    route = partial(Route, call=_Call)
    form = partial(Route, web.post, call=FormCall)
    return [
        route(web.post, "/v1/chat/completions", partial(plane.infer, chat)),
        route(web.post, "/v1/completions", partial(plane.infer, complete)),
        route(web.post, "/v1/embeddings", partial(plane.infer, embed)),
        *(route(web.post, each, partial(plane.infer, rerank)) for each in _RERANK_PATHS),
        route(web.post, "/classify", partial(plane.infer, classify)),
        form("/v1/audio/transcriptions", partial(plane.infer, partial(transcribe, "transcribe"))),
        form("/v1/audio/translations", partial(plane.infer, partial(transcribe, "translate"))),
        route(web.get, "/v1/models", partial(plane.query, list_models)),
        route(web.get, "/v1/models/{name:.+}", partial(plane.query, describe_model)),
        route(web.get, "/health", partial(plane.probe, _health)),  # vLLM's tools wait for it.
    ]


async def _health(server: LocalServer, _: HttpCall) -> web.Response:
    return web.Response(status=HTTPStatus.OK if server.ready else HTTPStatus.SERVICE_UNAVAILABLE)


def _error_form(failure: Failure) -> tuple[int, Json]:
    status = HTTPStatus.BAD_REQUEST if failure.outcome in _NOT_RETRIED else failure.status
    is_ours = status >= HTTPStatus.INTERNAL_SERVER_ERROR
    error = {
        "message": failure.message,
        "type": "server_error" if is_ours else "invalid_request_error",
        "param": failure.param,
        "code": failure.code or (failure.outcome and _CODES.get(failure.outcome, failure.outcome)),
    }
    return status, {"error": error}


ADAPTER = Adapter(("/v1/", "/classify", *_RERANK_PATHS), _routes, _error_form)
