"""An HTTP request as the data plane sees it."""

import asyncio
import io
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar, TypeVarTuple

from aiohttp import hdrs, web

from serving.api.kserve.http import compression
from serving.api.kserve.http.codec import JSON_LENGTH_HEADER
from serving.core.request_limits import SizeLimit
from serving.dataplane.call import Call
from serving.peers.links import HttpLink

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class HttpCall(Call):
    """`worker` takes the conversions that are long enough to hold up other callers."""

    link = HttpLink
    protocol_headers = (hdrs.ACCEPT_ENCODING.lower(), JSON_LENGTH_HEADER.lower())

    def __init__(self, request: web.Request, worker: Executor) -> None:
        self._request, self._worker = request, worker
        self.model = request.match_info.get("name", "")
        self.version = request.match_info.get("version", "")

    @property
    def path(self) -> str:
        return self._request.rel_url.raw_path

    def header(self, name: str) -> str | None:
        return self._request.headers.get(name)

    async def read(self, limit: SizeLimit) -> None:
        request, max_bytes = self._request, limit.max_bytes
        if request.method != hdrs.METH_POST:
            return
        if (declared := request.content_length or 0) > max_bytes:
            raise limit.error(declared)
        received = io.BytesIO()  # A list of chunks could take forty times their bytes.
        while chunk := await request.content.readany():
            received.write(chunk)
            if received.tell() > max_bytes:
                raise limit.error("more")
        body = received.getvalue()
        coding = request.headers.get(hdrs.CONTENT_ENCODING, "").lower()
        if coding not in ("", "identity"):
            body = await self.convert(True, compression.inflate, body, coding, max_bytes + 1)
        if len(body) > max_bytes:
            raise limit.error("more once inflated")
        self.body = body

    async def convert(
        self, is_long: bool, convert: Callable[[*_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        if not is_long:
            return convert(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._worker, convert, *arguments)
