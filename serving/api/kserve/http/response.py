"""Sends an answer from its parts, which are never joined if they are large."""

import asyncio
from collections.abc import Mapping

from aiohttp import web

from serving.core.tensors import Buffer, slices
from serving.dataplane.call import Call

_SLICE_BYTES = 256 * 1024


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
