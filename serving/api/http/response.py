"""Sends an answer from its parts, which are never joined if they are large, or as events."""

import asyncio
from collections.abc import Callable, Mapping
from typing import cast

from aiohttp import web
from aiohttp.http import StreamWriter

from serving.core.tensors import Buffer, slices
from serving.dataplane.call import Call
from serving.peers.links import EVENT_STREAM

_SLICE_BYTES = 256 * 1024

_EVENT_HEADERS = {
    "Content-Type": f"{EVENT_STREAM}; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx would hold the events back.
}


def respond(
    call: Call, parts: list[Buffer], headers: Mapping[str, str], status: int = 200
) -> web.StreamResponse:
    """Releases the call's memory once the answer has left, or at once if it is small."""
    if sum(map(len, parts)) > _SLICE_BYTES:
        return _LargeResponse(call, parts, headers, status)
    call.release()
    return web.Response(body=b"".join(parts), status=status, headers=headers)


class _LargeResponse(web.StreamResponse):
    def __init__(
        self, call: Call, parts: list[Buffer], headers: Mapping[str, str], status: int
    ) -> None:
        super().__init__(status=status, headers=headers)
        self._call, self._parts = call, parts
        self.content_length = sum(map(len, parts))

    async def write_eof(self, data: bytes = b"") -> None:
        try:
            for piece in slices(self._parts, _SLICE_BYTES):
                # A view that lingered in the transport would keep the whole tensor.
                await self.write(bytes(piece))
                await asyncio.sleep(0)  # A write to a fast reader never waits.
            await super().write_eof(data)
        finally:
            self._parts.clear()  # aiohttp keeps a response until the connection's next one.
            self._call.release()


def event(data: bytes) -> bytes:
    """A server-sent event. JSON, as we write it, has no line break."""
    return b"data: %b\n\n" % data


class EventStream(web.StreamResponse):
    """Its status goes with its first event. `ending` is sent last, and then `on_end` is called."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        super().__init__(headers=_EVENT_HEADERS)
        self.ending = b""
        self._on_end: Callable[[], None] | None = on_end

    async def send(self, request: web.BaseRequest, events: bytes) -> None:
        writer = cast(StreamWriter, await self.prepare(request))
        await writer.write(events, drain=False)

    async def write_eof(self, data: bytes = b"") -> None:
        try:
            await super().write_eof(self.ending + data)
        finally:
            if self._on_end:
                self._on_end()
            self._on_end = None  # aiohttp keeps a response until the connection's next one.
