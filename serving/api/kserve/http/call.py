"""An HTTP request as the data plane sees it."""

import io

from aiohttp import hdrs, web

from npu.memory_budget import SMALL_BYTES, MemoryBudget
from serving.api.converter import Converter
from serving.api.kserve.compression import inflate_body
from serving.api.kserve.http.codec import JSON_LENGTH_HEADER
from serving.core.request_limits import SizeLimit
from serving.dataplane.call import Call
from serving.peers.links import HttpLink


class HttpCall(Call):
    link = HttpLink
    protocol_headers = (hdrs.ACCEPT_ENCODING.lower(), JSON_LENGTH_HEADER.lower())

    def __init__(self, request: web.Request, transfers: MemoryBudget, converter: Converter) -> None:
        super().__init__(transfers)
        self._request, self.convert = request, converter.run
        self.model = request.match_info.get("name", "")
        self.version = request.match_info.get("version", "")

    @property
    def path(self) -> str:
        return self._request.rel_url.raw_path

    def header(self, name: str) -> str | None:
        return self._request.headers.get(name)

    async def read(self, limit: SizeLimit) -> None:
        request = self._request
        if request.method != hdrs.METH_POST:
            return
        if (declared := request.content_length or 0) > limit.max_bytes:
            raise limit.error(declared)
        if declared > SMALL_BYTES:  # Refuse it unread, but hold only the bytes that have come.
            self.hold(declared)
            self.hold(0)
        with io.BytesIO() as received:  # A list of chunks could take forty times their bytes.
            while chunk := await request.content.readany():
                if (size_bytes := received.tell() + len(chunk)) > limit.max_bytes:
                    raise limit.error("more")
                self.hold(size_bytes)
                received.write(chunk)
            self.body = received.getvalue()
        coding = request.headers.get(hdrs.CONTENT_ENCODING, "").lower()
        if coding not in ("", "identity"):
            await self.convert(True, inflate_body, self, coding, limit)
