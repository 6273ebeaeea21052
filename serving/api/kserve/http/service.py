"""The HTTP adapter: listens, turns errors into status codes, and stops without losing a reply."""

import ipaddress
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from http import HTTPStatus
from typing import cast

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from daemonkit.address import Address
from npu.errors import NpuError, quoted
from serving.api.converter import Converter
from serving.api.kserve.http.connections import Connection, Listener
from serving.api.kserve.http.routes import routes
from serving.core.connection_limits import ConnectionLimits
from serving.dataplane.plane import DataPlane
from serving.errors import Outcome, outcome_of
from serving.peers.links import FORWARDED_HEADER, OUTCOME_HEADER
from serving.security.credentials import Credentials
from serving.security.origins import check_host, check_origin

STATUS_CODES: dict[Outcome, int] = {
    Outcome.OK: 200,
    Outcome.INVALID_INPUT: 400,
    Outcome.BAD_MODEL: 400,
    Outcome.UNAUTHENTICATED: 401,
    Outcome.FORBIDDEN: 403,
    Outcome.UNKNOWN_MODEL: 404,
    Outcome.TOO_LARGE: 413,
    Outcome.CANCELLED: 499,  # As proxies log it: the caller is no longer there to read it.
    Outcome.INTERNAL_ERROR: 500,
    Outcome.UNSUPPORTED: 501,
    Outcome.QUEUE_FULL: 503,
    Outcome.QUEUE_TIMEOUT: 503,
    Outcome.MEMORY_FULL: 503,
    Outcome.MODEL_UNAVAILABLE: 503,
    Outcome.SHUTTING_DOWN: 503,
    Outcome.DEVICE_ERROR: 503,
    Outcome.OUT_OF_MEMORY: 507,
}

# Slow readers are cut off when the daemon has this long left.
_STOP_MARGIN_S = 0.4

# An error may quote a name of any length.
_MAX_ERROR_CHARACTERS = 2000

_Route = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_log = logging.getLogger(__name__)


@asynccontextmanager
async def serve_http(
    plane: DataPlane, address: Address, credentials: Credentials, limits: ConnectionLimits
) -> AsyncIterator[Address]:
    """Listen during the block, at the address that is yielded."""
    _log.addFilter(_is_our_fault)
    # Elsewhere, any name may be the daemon's. A token or a certificate stops DNS rebinding anyway.
    checks_host = credentials.is_open and ipaddress.ip_address(address.host).is_loopback
    with closing(Converter("http-codec")) as converter:
        application = web.Application()
        application.add_routes(routes(plane, converter))
        runner = web.AppRunner(application, handler_cancellation=True)
        await runner.setup()
        # As a middleware, this would cost every request a second one of aiohttp's own.
        server = cast(web.Server, runner.server)
        server.request_handler = partial(_handle, server.request_handler, plane, checks_host)
        listener = Listener(
            server,
            address,
            credentials.ssl_context(),
            limits,
            access_log=None,
            logger=_log,
            auto_decompress=False,
        )
        try:
            yield listener.address
        finally:
            await listener.close(plane.time_left_s - _STOP_MARGIN_S)


async def _handle(
    route: _Route, plane: DataPlane, checks_host: bool, request: web.BaseRequest
) -> web.StreamResponse:
    connection = cast(Connection, request.protocol)
    connection.begin(request)
    try:
        if not request.raw_path.startswith("/v2/health/"):
            check_origin(headers := request.headers)
            if checks_host:
                check_host(headers)
        response = await route(request)
    except Exception as error:
        response = _failure(request, error)
        error.__traceback__ = None  # Its frames have the body, and may be in a reference cycle.
    # By `Connection: close` on a reply, as closing when idle would race with the next request.
    if connection.ends_s and (plane.stopping or time.monotonic() >= connection.ends_s):
        response.force_close()
    return response


def _failure(request: web.BaseRequest, error: Exception) -> web.Response:
    match error:
        case NpuError():
            response = _refusal(request, outcome_of(error), str(error))
        case web.HTTPMethodNotAllowed():
            allowed = error.headers[hdrs.ALLOW]
            response = _error(error.status, f"expected the method {allowed}, got {request.method}")
            response.headers[hdrs.ALLOW] = allowed
        case web.HTTPNotFound():
            response = _error(error.status, f"there is no route {quoted(request.path)}")
        case web.HTTPException():
            response = _error(error.status, error.text or error.reason)
        case web.RequestPayloadError() | HttpProcessingError() | ConnectionError():
            response = _error(HTTPStatus.BAD_REQUEST, "expected a whole body, got a broken one")
        case _:
            _log.error("%s %s failed", request.method, quoted(request.path), exc_info=error)
            message = "internal error; see the daemon's log"
            response = _refusal(request, Outcome.INTERNAL_ERROR, message)
    if request.content.exception():
        response.force_close()
    return response


def _refusal(request: web.BaseRequest, outcome: Outcome, message: str) -> web.Response:
    response = _error(STATUS_CODES[outcome], message)
    if FORWARDED_HEADER in request.headers:
        response.headers[OUTCOME_HEADER] = outcome.value
    return response


def _error(status: int, message: str) -> web.Response:
    if len(message) > _MAX_ERROR_CHARACTERS:
        message = message[:_MAX_ERROR_CHARACTERS] + "..."
    response = web.json_response({"error": message}, status=status)
    response.charset = None  # KServe's client drops the message if the content type has a charset.
    if status == HTTPStatus.UNAUTHORIZED:
        response.headers[hdrs.WWW_AUTHENTICATE] = "Bearer"
    return response


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for bytes that are not HTTP, so any caller could fill the log."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
