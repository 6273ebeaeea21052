"""The HTTP server: listens, hands each request to an adapter, and stops without losing a reply."""

import ipaddress
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from daemonkit.address import Address
from serving.api.converter import Converter
from serving.api.http.adapter import Adapter
from serving.api.http.connections import Connection, Listener
from serving.core.connection_limits import ConnectionLimits
from serving.dataplane.plane import DataPlane
from serving.security.credentials import Credentials
from serving.security.origins import check_host, check_origin

# Slow readers are cut off when the daemon has this long left.
_STOP_MARGIN_S = 0.4

_Route = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_log = logging.getLogger(__name__)


@asynccontextmanager
async def serve_http(
    adapters: Sequence[Adapter],
    plane: DataPlane,
    address: Address,
    credentials: Credentials,
    limits: ConnectionLimits,
) -> AsyncIterator[Address]:
    """Listen during the block, at the address that is yielded. The last adapter has no prefix."""
    _log.addFilter(_is_our_fault)
    # Elsewhere, any name may be the daemon's. A token or a certificate stops DNS rebinding anyway.
    checks_host = credentials.is_open and ipaddress.ip_address(address.host).is_loopback
    with closing(Converter("http-codec")) as converter:
        application = web.Application()
        for adapter in adapters:
            application.add_routes(adapter.handlers(plane, converter))
        runner = web.AppRunner(application, handler_cancellation=True)
        await runner.setup()
        # As a middleware, this would cost every request a second one of aiohttp's own.
        server = cast(web.Server, runner.server)
        server.request_handler = partial(
            _handle, server.request_handler, adapters, plane, checks_host
        )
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
    route: _Route,
    adapters: Sequence[Adapter],
    plane: DataPlane,
    checks_host: bool,
    request: web.BaseRequest,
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
        adapter = next(each for each in adapters if request.raw_path.startswith(each.prefix))
        response = adapter.error_response(request, error)
        error.__traceback__ = None  # Its frames have the body, and may be in a reference cycle.
        if request.content.exception():
            response.force_close()
    if not response.prepared:
        connection.close_if_expired(response, plane.stopping)
    return response


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for bytes that are not HTTP, so any caller could fill the log."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
