"""An HTTP request as the data plane sees it."""

import ctypes
from functools import cached_property
from typing import ClassVar, cast

from aiohttp import hdrs, web

from npu.errors import RunCancelledError
from npu.memory_budget import SMALL_BYTES
from serving.api.compression import inflate_body
from serving.api.converter import Converter
from serving.api.http.connections import Connection
from serving.api.http.response import EventStream
from serving.core.request_limits import SizeLimit
from serving.core.tensors import Buffer
from serving.dataplane.call import Call
from serving.dataplane.plane import DataPlane
from serving.peers.links import HttpLink

# With no source it is a plain `malloc`, which takes memory only as it is written. A buffer that
# grew would leave holes in the heap, and numpy would ask for huge pages.
_new_bytearray = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)


class HttpCall(Call):
    link = HttpLink
    reply_headers: ClassVar[tuple[str, ...]] = ()  # The protocol's own, in a peer's reply.

    def __init__(self, request: web.Request, plane: DataPlane, converter: Converter) -> None:
        super().__init__(plane.transfers)
        self._request, self._plane, self.convert = request, plane, converter.run
        self.model = request.match_info.get("name", "")
        self.version = request.match_info.get("version", "")

    @property
    def client_address(self) -> str:
        return str(self._request.get_extra_info("peername"))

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
        self.body = await self._receive(declared or limit.max_bytes, limit)
        coding = request.headers.get(hdrs.CONTENT_ENCODING, "").lower()
        if coding not in ("", "identity"):
            await self.convert(True, inflate_body, self, coding, limit)

    @cached_property
    def events(self) -> EventStream:
        """The response, if the call is answered with `send`."""
        return EventStream(self.release)

    async def send(self, part: bytes) -> None:
        """`part` is whole server-sent events."""
        request = self._request
        if (transport := request.transport) is None or transport.is_closing():
            raise RunCancelledError("the caller has left")
        self.hold_answer(transport.get_write_buffer_size() + len(part))
        if not self.has_sent:
            cast(Connection, request.protocol).close_if_expired(self.events, self._plane.stopping)
            self.has_sent = True
        await self.events.send(request, part)

    async def _receive(self, max_bytes: int, limit: SizeLimit) -> Buffer:
        content, size_bytes = self._request.content, 0
        chunk = await content.readany()
        if content.at_eof() and len(chunk) <= max_bytes:
            self.hold(len(chunk))
            return chunk
        body = memoryview(_new_bytearray(None, max_bytes))
        while chunk:
            start, size_bytes = size_bytes, size_bytes + len(chunk)
            if size_bytes > max_bytes:
                raise limit.error("more")
            self.hold(size_bytes)
            body[start:size_bytes], chunk = chunk, b""  # Or a stalled upload would keep it too.
            chunk = await content.readany()
        return body[:size_bytes].toreadonly()
