"""The HTTP adapter: listens, turns errors into status codes, and stops without losing a reply."""

import asyncio
import logging
import random
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from weakref import WeakKeyDictionary

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from daemonkit.address import Address
from npu.errors import NpuError, quoted
from serving.api.kserve.http.routes import routes
from serving.core.connection_limits import ConnectionLimits
from serving.dataplane.plane import DataPlane
from serving.errors import Outcome, outcome_of
from serving.peers.links import FORWARDED_HEADER, OUTCOME_HEADER
from serving.security.credentials import Credentials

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

# How long a slow client has to read its answer, once the daemon stops.
_SEND_GRACE_S = 10
_SEND_POLL_S = 0.01

# A burst of new connections should be refused by the queue, at once, and not dropped by the kernel.
_BACKLOG = 1024

# An error may quote a name of any length.
_MAX_ERROR_CHARACTERS = 2000

_log = logging.getLogger(__name__)


@asynccontextmanager
async def serve_http(
    plane: DataPlane, address: Address, credentials: Credentials, limits: ConnectionLimits
) -> AsyncIterator[Address]:
    """Listen during the block, at the address that is yielded."""
    _log.addFilter(_is_our_fault)
    # One thread, as more would only contend for the GIL, with each other and the event loop.
    with ThreadPoolExecutor(1, "http-codec") as worker:
        application = web.Application(middlewares=[_errors_as_json])
        if limits.max_age_s:
            application.middlewares.insert(0, _close_old_connections(plane, limits.max_age_s))
        application.add_routes(routes(plane, worker))
        runner = web.AppRunner(
            application,
            access_log=None,
            logger=_log,
            auto_decompress=False,
            handler_cancellation=True,
            shutdown_timeout=_SEND_GRACE_S,
        )
        await runner.setup()
        try:
            tls = credentials.ssl_context()
            site = web.TCPSite(
                runner, address.host, address.port, ssl_context=tls, backlog=_BACKLOG
            )
            await site.start()
            yield Address(address.host, runner.addresses[0][1])
        finally:
            await _stop(runner)


async def _stop(runner: web.AppRunner) -> None:
    """aiohttp is done when it has buffered each reply. Only a closed socket has sent it all."""
    connections = runner.server.connections if runner.server else []
    sockets = [each.transport.get_extra_info("socket") for each in connections if each.transport]
    with suppress(TimeoutError):
        async with asyncio.timeout(_SEND_GRACE_S):
            await runner.cleanup()
            while any(each and each.fileno() >= 0 for each in sockets):
                await asyncio.sleep(_SEND_POLL_S)


def _close_old_connections(plane: DataPlane, max_age_s: float) -> Middleware:
    """By `Connection: close` on a reply, as closing when idle would race with the next request."""
    ends_s: WeakKeyDictionary[asyncio.Task[None], float] = WeakKeyDictionary()

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (end_s := ends_s.get(connection := request.task)) is None:
            # Connections that were made together should not all come back together.
            end_s = ends_s[connection] = time.monotonic() + max_age_s * random.uniform(0.9, 1.1)
        response = await handler(request)
        if plane.stopping or time.monotonic() >= end_s:
            response.force_close()
        return response

    return middleware


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except NpuError as error:
        return _refusal(request, outcome_of(error), str(error))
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
