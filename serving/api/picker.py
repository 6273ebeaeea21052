"""`/metrics` on the HTTP port, which is the only one that the Gateway API's picker scrapes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from aiohttp import hdrs, web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from serving.api.http.adapter import Adapter, Route
from serving.api.http.call import HttpCall
from serving.dataplane.local import LocalServer
from serving.dataplane.plane import DataPlane

_PATH = "/metrics"


def with_picker_page(adapter: Adapter, page: Callable[[], bytes]) -> Adapter:
    """Like a probe, the page needs no token: the picker has none to send."""

    async def answer(_server: LocalServer, _call: HttpCall) -> web.Response:
        return web.Response(body=page(), headers={hdrs.CONTENT_TYPE: CONTENT_TYPE_PLAIN_0_0_4})

    def routes(plane: DataPlane) -> list[Route]:
        own = Route(web.get, _PATH, partial(plane.probe, answer), HttpCall)
        return [*adapter.routes(plane), own]

    return replace(adapter, routes=routes)
