"""A protocol as the server sees it: a table of routes, and a form for errors."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from serving.api.converter import Converter
from serving.api.http.call import HttpCall
from serving.api.http.connections import Connection
from serving.api.http.errors import Failure, failure_of
from serving.api.http.response import event, respond
from serving.dataplane.plane import DataPlane
from serving.peers.links import FORWARDED_HEADER, OUTCOME_HEADER, PeerReply, refusal_event

Json = Mapping[str, Any]
Respond = Callable[[HttpCall], Awaitable[web.StreamResponse | Json | PeerReply]]


class Route(NamedTuple):
    """`method` is `web.get` or `web.post`. `respond` is the data plane's, bound to a handler."""

    method: Callable[[str, Handler], web.RouteDef]
    path: str
    respond: Respond
    call: type[HttpCall]


@dataclass(frozen=True)
class Adapter:
    """`error_form` gives the status and body of a failure on any path that starts with `prefix`."""

    prefix: str | tuple[str, ...]
    routes: Callable[[DataPlane], Sequence[Route]]
    error_form: Callable[[Failure], tuple[int, Json]]

    def handlers(self, plane: DataPlane, converter: Converter) -> list[web.RouteDef]:
        return [
            each.method(each.path, self._handler(each, plane, converter))
            for each in self.routes(plane)
        ]

    def error_response(self, request: web.BaseRequest, error: Exception) -> web.Response:
        failure = failure_of(request, error)
        status, body = self.error_form(failure)
        headers = {**failure.headers}
        if failure.outcome and FORWARDED_HEADER in request.headers:
            headers[OUTCOME_HEADER], body = failure.outcome.value, _for_peer(failure)
        response = web.json_response(body, status=status, headers=headers)
        response.charset = None  # KServe's client drops the message if there is a charset.
        return response

    def _error_event(self, request: web.BaseRequest, error: Exception) -> bytes:
        failure = failure_of(request, error)
        if failure.outcome and FORWARDED_HEADER in request.headers:
            return refusal_event(failure.outcome, json.dumps(_for_peer(failure)).encode())
        return event(json.dumps(self.error_form(failure)[1]).encode())

    def _handler(self, route: Route, plane: DataPlane, converter: Converter) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            call = route.call(request, plane, converter)
            try:
                result = await route.respond(call)
            except BaseException as error:
                if call.sequence:
                    cast(Connection, request.protocol).carry_sequence(not call.sequence.start)
                if not (call.has_sent and isinstance(error, Exception)):
                    call.release()
                    raise
                call.events.ending = self._error_event(request, error)
                error.__traceback__ = None
                return call.events
            if call.has_sent:
                return call.events
            if call.sequence:
                cast(Connection, request.protocol).carry_sequence(not call.sequence.end)
            if isinstance(result, PeerReply):
                names = (hdrs.CONTENT_TYPE, hdrs.CONTENT_ENCODING, *call.reply_headers)
                headers = {name: result.headers[name] for name in names if name in result.headers}
                return respond(call, [result.body], headers, result.status)
            return result if isinstance(result, web.StreamResponse) else web.json_response(result)

        return handle


def _for_peer(failure: Failure) -> Json:
    """The daemon that forwarded the call raises it again, in every protocol."""
    return {"error": failure.message, "param": failure.param, "code": failure.code}
