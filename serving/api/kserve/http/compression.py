"""Content codings. aiohttp's own would go on inflating a body that has already been refused."""

import zlib

from npu.errors import InputError, quoted
from serving.errors import UnsupportedError

# Each coding, and the `wbits` that selects it in zlib.
CODINGS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


def inflate(body: bytes, coding: str, max_bytes: int) -> bytes:
    """Stops at `max_bytes`, and then leaves the rest of the body unchecked."""
    if coding not in CODINGS:
        raise UnsupportedError(f"Content-Encoding: expected gzip or deflate, got {quoted(coding)}")
    inflater = zlib.decompressobj(CODINGS[coding])
    try:
        inflated = inflater.decompress(body, max_bytes)
    except zlib.error as error:
        raise InputError(f"expected a {coding} body: {error}") from None
    if len(inflated) < max_bytes and (not inflater.eof or inflater.unused_data):
        problem = "bytes after its end" if inflater.eof else "only its start"
        raise InputError(f"expected one whole {coding} stream, got {problem}")
    return inflated


def compress(body: bytes, coding: str) -> bytes:
    return zlib.compress(body, zlib.Z_BEST_SPEED, CODINGS[coding])
