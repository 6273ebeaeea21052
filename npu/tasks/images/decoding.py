"""Decodes a JPEG, PNG or WebP file with Pillow. It is for a process whose crash harms nothing."""

import binascii
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from npu.errors import InputError, plain
from npu.isa.dtypes import Array
from npu.tasks.images.headers import Header, corrupt, read_header

_READERS: dict[str, Callable[[io.BytesIO], Image.Image]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WEBP": WebPImagePlugin.WebPImageFile,
}
_MOST_PIXEL_BYTES = 4
_COPIED_PIXELS = 1 << 18  # At once. Pillow would make two more copies of a whole image.
_PADDING = 32  # Libraries round each side up to whole blocks.
_MAX_REASON_CHARACTERS = 100
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Colour(StrEnum):
    RGB = auto()
    CMYK = auto()
    INDEXED = auto()
    GREY_16 = auto()


# By Pillow's mode: the colours, and the mode in which they are copied out. As in transformers'
# `load_image`, alpha is left out.
_MODES = {
    "RGB": (Colour.RGB, "RGB"),
    "RGBA": (Colour.RGB, "RGB"),
    "CMYK": (Colour.CMYK, "CMYK"),
    "P": (Colour.INDEXED, "P"),
    "1": (Colour.INDEXED, "L"),
    "L": (Colour.INDEXED, "L"),
    "LA": (Colour.INDEXED, "L"),
    "I;16": (Colour.GREY_16, "I;16"),
}
_CHANNELS = {Colour.RGB: 3, Colour.CMYK: 4, Colour.INDEXED: 1, Colour.GREY_16: 1}


@dataclass(frozen=True)
class DecodedImage:
    """`pixels` are (rows, columns, channels) as stored, and `orientation` is EXIF's, from 1 to 8.

    `palette` is (256, 3), for indexed colours. That of a grey image has every grey. `transparent`
    is the RGB of a PNG's one transparent colour, if it has that in place of alpha.
    """

    pixels: Array
    colour: Colour
    palette: Array
    orientation: int
    transparent: Array | None


def decode_image(data: bytes, reserve: Callable[[int, int], None]) -> DecodedImage:
    """Of an animation, the first frame. `reserve` is told the bytes of the result, and the rest."""
    header = read_header(data)
    padded = (header.width + _PADDING) * (header.height + _PADDING)
    reserve(header.width * header.height * _MOST_PIXEL_BYTES, padded * header.pixel_bytes)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _decoded(_READERS[header.format](io.BytesIO(data)), header)
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises a dozen kinds for a bad file.
        raise corrupt(plain(str(error)[:_MAX_REASON_CHARACTERS])) from None


def decode_base64_image(text: bytes, reserve: Callable[[int, int], None]) -> DecodedImage:
    """In either alphabet, with or without line breaks and padding."""
    bare = text.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        data = binascii.a2b_base64(bare + b"=" * (-len(bare) % 4), strict_mode=True)
    except binascii.Error:
        raise InputError("expected an image in base64; the daemon reads no path or URL") from None
    del bare
    return decode_image(data, reserve)


def _decoded(image: Image.Image, header: Header) -> DecodedImage:
    if image.size != (header.width, header.height):
        raise ValueError("its headers give different sizes")
    image.load()
    tag = image.getexif().get(ExifTags.Base.Orientation)
    orientation = next((each for each in range(1, 9) if each == tag), 1)
    colour, mode = _MODES[image.mode]
    pixels = _pixels(image, colour, mode)
    return DecodedImage(pixels, colour, _palette(image), orientation, _transparent(image))


def _pixels(image: Image.Image, colour: Colour, mode: str) -> Array:
    (width, height), dtype = image.size, np.uint16 if colour is Colour.GREY_16 else np.uint8
    pixels = np.empty((height, width, _CHANNELS[colour]), dtype)
    for top in range(0, height, rows := _COPIED_PIXELS // width):
        part = image.crop((0, top, width, min(top + rows, height)))
        part = part.getchannel("L") if image.mode == "LA" else part
        copied = np.frombuffer(part.tobytes("raw", mode), dtype)
        pixels[top : top + rows] = copied.reshape(-1, *pixels.shape[1:])
    return pixels


def _palette(image: Image.Image) -> Array:
    if image.mode != "P":
        return np.arange(256, dtype=np.uint8).repeat(3).reshape(256, 3)
    listed = bytes(image.getpalette("RGB") or ())
    return np.frombuffer(listed.ljust(256 * 3, b"\0"), np.uint8).reshape(256, 3)


def _transparent(image: Image.Image) -> Array | None:
    """As Pillow has it once the image is RGB. Of 16-bit greys, it then honours only black."""
    key = image.crop((0, 0, 1, 1)).convert("RGB").info.get("transparency")
    return np.broadcast_to(key, 3).astype(np.uint8) if isinstance(key, tuple) or key == 0 else None
