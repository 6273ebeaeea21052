"""Each route and the data plane's method that it goes through, and the form of an error."""

from functools import partial
from http import HTTPStatus

from aiohttp import web

from serving.api.http.adapter import Adapter, Json, Route
from serving.api.http.call import HttpCall
from serving.api.http.errors import Failure
from serving.api.openai.audio import transcribe
from serving.api.openai.chat import chat
from serving.api.openai.completions import complete
from serving.api.openai.models import describe_model, list_models
from serving.api.tasks.classify import classify
from serving.api.tasks.embeddings import embed
from serving.api.tasks.rerank import rerank
from serving.api.text.calls import FormCall, FormOrJsonCall, JsonCall
from serving.dataplane.local import LocalServer
from serving.dataplane.plane import DataPlane
from serving.errors import Outcome

# The SDK sends a request again after any status from 500 up, and these could never succeed.
_NOT_RETRIED = (Outcome.UNSUPPORTED, Outcome.OUT_OF_MEMORY)
_RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank")
_CODES = {Outcome.UNKNOWN_MODEL: "model_not_found", Outcome.UNAUTHENTICATED: "invalid_api_key"}


def _routes(plane: DataPlane) -> list[Route]:
    route = partial(Route, call=JsonCall)
    form = partial(Route, web.post, call=FormCall)
    return [
        route(web.post, "/v1/chat/completions", partial(plane.infer, chat)),
        route(web.post, "/v1/completions", partial(plane.infer, complete)),
        route(web.post, "/v1/embeddings", partial(plane.infer, embed)),
        *(route(web.post, each, partial(plane.infer, rerank)) for each in _RERANK_PATHS),
        Route(web.post, "/classify", partial(plane.infer, classify), FormOrJsonCall),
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
