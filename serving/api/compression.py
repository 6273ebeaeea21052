"""Content codings. aiohttp and gRPC would inflate a body before there is memory for it."""

import io
import zlib
from collections.abc import Callable, Iterable

from npu.errors import InputError, quoted
from serving.api.converter import steps
from serving.core.request_limits import SizeLimit
from serving.core.tensors import Buffer, slices
from serving.dataplane.call import Call
from serving.errors import UnsupportedError

# Each coding, and the `wbits` that selects it in zlib.
CODINGS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}

_STEP_BYTES = 256 * 1024

# Is told how many bytes a result has so far, and raises if they are too many.
Growth = Callable[[int], None]


def inflate_body(call: Call, coding: str, limit: SizeLimit) -> None:
    """Replace the call's body with what it inflates to."""
    compressed = call.body

    def grow(size_bytes: int) -> None:
        if size_bytes > limit.max_bytes:
            raise limit.error("more once inflated")
        call.hold(len(compressed) + size_bytes)

    inflated = inflate(compressed, coding, grow)
    call.hold(len(inflated))
    call.body = inflated


def inflate(body: Buffer, coding: str, grow: Growth) -> bytes:
    if coding not in CODINGS:
        raise UnsupportedError(f"Content-Encoding: expected gzip or deflate, got {quoted(coding)}")
    inflater, inflated = zlib.decompressobj(CODINGS[coding]), io.BytesIO()
    try:
        for piece in steps(slices([body], _STEP_BYTES)):
            while result := inflater.decompress(piece, _STEP_BYTES):
                grow(inflated.tell() + len(result))
                inflated.write(result)
                piece = b"" if inflater.eof else inflater.unconsumed_tail
            if inflater.unused_data:
                raise InputError(f"expected one whole {coding} stream, got bytes after its end")
    except zlib.error as error:
        raise InputError(f"expected a {coding} body: {error}") from None
    if not inflater.eof:
        raise InputError(f"expected one whole {coding} stream, got only its start")
    return inflated.getvalue()


def compress(parts: Iterable[Buffer], coding: str, grow: Growth) -> list[Buffer]:
    deflater = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=CODINGS[coding])
    compressed, size_bytes = [], 0
    for piece in steps(slices(parts, _STEP_BYTES)):
        compressed.append(deflater.compress(piece))
        grow(size_bytes := size_bytes + len(compressed[-1]))
    return [*compressed, deflater.flush()]
