"""Checks an image file's structure and limits, before any library sees it or a pixel is decoded."""

import re
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from npu.errors import InputError

MAX_PIXELS = 1 << 26
MAX_SIDE = 1 << 15
# Each scan of a JPEG is a pass over the whole image, and may take only a few bytes of the file.
MAX_SCANS, MAX_SCANNED_PIXELS = 256, 1 << 30
# Pillow reads these one by one in Python, and inflates up to a MiB for each compressed one.
MAX_SEGMENTS, MAX_COMPRESSED_CHUNKS = 1 << 16, 256

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # By colour type.
_INFLATED_AT_ONCE = 4096  # Bytes of the file, which grow at most about a thousand times.
_JPEG_MARKER = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")
_JPEG_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_JPEG_HUFFMAN, _JPEG_SEQUENTIAL = (0xC0, 0xC1, 0xC2), (0xC0, 0xC1)
_JPEG_SCAN, _JPEG_END = 0xDA, 0xD9
_MAX_STRAY_BYTES = 1 << 16
_IMAGE_BYTES = 4  # Of one pixel, in Pillow.


class Header(NamedTuple):
    """`pixel_bytes` is the most that the library holds for each pixel while it decodes."""

    format: str
    width: int
    height: int
    pixel_bytes: int


def read_header(data: bytes) -> Header:
    """The format is told from the content. Raises InputError."""
    try:
        if data.startswith(b"\xff\xd8\xff"):
            return _jpeg(data)
        if data.startswith(_PNG):
            return _png(data)
        if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
            return _webp(data)
    except struct.error:
        raise corrupt("it is truncated") from None
    got = f"a file that starts with {data[:12]!r}" if data else "an empty file"
    raise InputError(f"expected a JPEG, PNG or WebP image, got {got}")


def corrupt(reason: str) -> InputError:
    return InputError(f"the image is corrupt: {reason}")


def _check_size(width: int, height: int) -> None:
    if not (width and height):
        raise corrupt(f"its header gives a size of {width}x{height}")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InputError(
            f"expected an image of at most {MAX_PIXELS} pixels, and {MAX_SIDE} on a side, "
            f"got {width}x{height}"
        )


def _too_short(width: int, height: int) -> InputError:
    return corrupt(f"it has too little data for the {width}x{height} pixels in its header")


def _too_many(what: str, limit: int) -> InputError:
    return InputError(f"expected an image with at most {limit} {what}, got more")


def _jpeg(data: bytes) -> Header:
    segments = list(_jpeg_segments(data))
    frames = [(kind, start) for kind, start in segments if kind in _JPEG_FRAMES]
    scans = [start for kind, start in segments if kind == _JPEG_SCAN]
    if len(frames) != 1 or not scans:
        raise corrupt("it has no frame of pixels, or several")
    kind, start = frames[0]
    height, width, components = struct.unpack_from(">xHHB", data, start)
    _check_size(width, height)
    if len(scans) > (most := min(MAX_SCANS, MAX_SCANNED_PIXELS // (width * height))):
        raise _too_many(f"progressive scans of {width}x{height} pixels", most)
    # libjpeg would make up what is missing. Each block of 8x8 takes one bit at least.
    if kind in _JPEG_HUFFMAN and 8 * (segments[-1][1] - scans[0]) < width * height // 64:
        raise _too_short(width, height)
    keeps_coefficients = len(scans) > 1 or kind not in _JPEG_SEQUENTIAL
    is_interleaved = struct.unpack_from("B", data, scans[0]) == (components,)
    more_bytes = 2 * min(components, 4) * (keeps_coefficients or not is_interleaved)
    return Header("JPEG", width, height, _IMAGE_BYTES + more_bytes)


def _jpeg_segments(data: bytes) -> Iterator[tuple[int, int]]:
    """Each one's marker, and where its contents start. The last is the end of the image."""
    position, stray_bytes, has_scan = 2, 0, False
    for _ in range(MAX_SEGMENTS):
        if not (marker := _JPEG_MARKER.search(data, position)):
            raise corrupt("it is truncated")
        stray_bytes += 0 if has_scan else marker.start() - position
        if stray_bytes > _MAX_STRAY_BYTES:
            raise corrupt("it has data between its headers")
        yield (kind := marker[1][0]), marker.end() + 2
        if kind == _JPEG_END:
            return
        has_scan |= kind == _JPEG_SCAN
        position = marker.end() + struct.unpack_from(">H", data, marker.end())[0]
    raise _too_many("segments", MAX_SEGMENTS)


def _png(data: bytes) -> Header:
    first, width, height, depth, colour = struct.unpack_from(">4x4sIIBB", data, len(_PNG))
    if first != b"IHDR" or colour not in _PNG_CHANNELS:
        raise corrupt("it has no valid header")
    _check_size(width, height)
    chunks = list(_png_chunks(memoryview(data)))
    kinds = [kind for kind, _ in chunks]
    if kinds.count(b"IHDR") > 1:
        raise corrupt("it has several headers")
    if sum(map(kinds.count, (b"iCCP", b"iTXt", b"zTXt"))) > MAX_COMPRESSED_CHUNKS:
        raise _too_many("compressed chunks of text", MAX_COMPRESSED_CHUNKS)
    # Pillow would leave the missing rows black. An interlaced image takes a little more.
    least_bytes = height * (1 + -(-width * depth * _PNG_CHANNELS[colour] // 8))
    if not _inflates_to([body for kind, body in chunks if kind == b"IDAT"], least_bytes):
        raise _too_short(width, height)
    return Header("PNG", width, height, _IMAGE_BYTES * (3 if b"acTL" in kinds else 1))


def _png_chunks(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    position = len(_PNG)
    for _ in range(MAX_SEGMENTS):
        length, kind = struct.unpack_from(">I4s", data, position)
        if kind == b"IEND":
            return
        end = position + 8 + length
        (checksum,) = struct.unpack_from(">I", data, end)
        if kind == b"IDAT" and zlib.crc32(data[position + 4 : end]) != checksum:
            raise corrupt("its pixels do not match their checksum")
        yield kind, data[position + 8 : end]
        position = end + 4
    raise _too_many("chunks", MAX_SEGMENTS)


def _inflates_to(parts: list[memoryview], least_bytes: int) -> bool:
    stream = zlib.decompressobj()
    for part in parts:
        for start in range(0, len(part), _INFLATED_AT_ONCE):
            try:
                least_bytes -= len(stream.decompress(part[start : start + _INFLATED_AT_ONCE]))
            except zlib.error:
                raise corrupt("its pixels cannot be decompressed") from None
            if least_bytes <= 0 or stream.eof:
                return least_bytes <= 0
    return False


def _webp(data: bytes) -> Header:
    size_bytes, kind, start = struct.unpack_from("<4xI4x4s4x10s", data)
    if size_bytes + 8 > len(data):
        raise corrupt("it is truncated")
    if kind == b"VP8X":
        width, height = (1 + int.from_bytes(start[at : at + 3], "little") for at in (4, 7))
    elif kind == b"VP8L":
        bits = int.from_bytes(start[1:5], "little")
        width, height = 1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF)
    elif kind == b"VP8 ":
        width, height = (side & 0x3FFF for side in struct.unpack("<6xHH", start))
    else:
        raise corrupt("it has no valid header")
    _check_size(width, height)
    # Beside the image: two canvases, the frame as bytes, and a lossless decoder's own.
    return Header("WEBP", width, height, 5 * _IMAGE_BYTES)
