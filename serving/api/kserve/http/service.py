"""The HTTP adapter: listens, turns errors into status codes, and stops without losing a reply."""

import ipaddress
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from http import HTTPStatus
from typing import cast

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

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
        application = web.Application(middlewares=[_middleware(plane, limits, checks_host)])
        application.add_routes(routes(plane, converter))
        runner = web.AppRunner(application, handler_cancellation=True)
        await runner.setup()
        listener = Listener(
            cast(web.Server, runner.server),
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


def _middleware(plane: DataPlane, limits: ConnectionLimits, checks_host: bool) -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = cast(Connection, request.protocol)
        connection.begin(request)
        response = await _errors_as_json(request, handler, checks_host)
        # By `Connection: close` on a reply, as closing when idle would race with the next request.
        is_old = limits.max_age_s and (plane.stopping or time.monotonic() >= connection.ends_s)
        if is_old or request.content.exception():
            response.force_close()
        return response

    return middleware


async def _errors_as_json(
    request: web.Request, handler: Handler, checks_host: bool
) -> web.StreamResponse:
    try:
        if not request.path.startswith("/v2/health/"):
            check_origin(request.headers)
            if checks_host:
                check_host(request.headers)
        return await handler(request)
    except NpuError as error:
        error.__traceback__ = None  # Its frames have the body, and may be in a reference cycle.
        return _refusal(request, outcome_of(error), str(error))
    except web.HTTPRequestTimeout as error:
        error.__traceback__ = None
        return _error(error.status, "the body came too slowly; see --read-timeout")
    except web.HTTPMethodNotAllowed as error:
        allowed = error.headers[hdrs.ALLOW]
        response = _error(error.status, f"expected the method {allowed}, got {request.method}")
        response.headers[hdrs.ALLOW] = allowed
        return response
    except web.HTTPNotFound as error:
        return _error(error.status, f"there is no route {quoted(request.path)}")
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        return _error(HTTPStatus.BAD_REQUEST, "expected a whole body, got a broken one")
    except Exception:
        _log.exception("%s %s failed", request.method, quoted(request.path))
        return _refusal(request, Outcome.INTERNAL_ERROR, "internal error; see the daemon's log")


def _refusal(request: web.Request, outcome: Outcome, message: str) -> web.Response:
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
