"""The card's programs for colours: from a file's to RGB, and from RGB to a model's numbers."""

from npu.compiler.frontend.common.indices import counting, rows_at
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Input
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.tasks.images.decoding import Colour
from npu.tasks.images.settings import ImageSettings

_ROWS, _COLUMNS = dims.symbol("rows"), dims.symbol("columns")


def rgb_graph(colour: Colour) -> Graph:
    """As Pillow's `convert("RGB")`, which clips 16 bits of grey and does not scale them."""
    b = Builder(f"{colour} to RGB")
    dtype = DType.UINT16 if colour is Colour.GREY_16 else DType.UINT8
    pixels = b.emit(Input("pixels", dtype, (_ROWS, _COLUMNS, 4 if colour is Colour.CMYK else 1)))
    if colour is Colour.CMYK:
        return Graph((pixels,), {"pixels": _from_cmyk(b, b.cast(pixels, DType.INT32))})
    palette = b.emit(Input("palette", DType.UINT8, (256, 3)))
    indices = b.apply("min", b.cast(b.squeeze(pixels, [2]), DType.INT32), 255)
    return Graph((pixels, palette), {"pixels": rows_at(b, palette, indices, from_end=False)})


def _from_cmyk(b: Builder, inks: Node) -> Node:
    """light - round(ink * light / 255), where the light is what black leaves."""
    light = b.sub(255, b.slice(inks, 2, 3, 1))
    product = b.add(b.mul(b.slice(inks, 2, 0, 3), light), 128)
    absorbed = b.apply("shr", b.add(product, b.apply("shr", product, 8)), 8)
    return b.cast(b.sub(light, absorbed), DType.UINT8)


def whiten_graph() -> Graph:
    """Makes the `transparent` colour white."""
    b = Builder("whiten")
    pixels = b.emit(Input("pixels", DType.UINT8, (_ROWS, _COLUMNS, 3)))
    transparent = b.emit(Input("transparent", DType.UINT8, (3,)))
    is_transparent = b.reduce("min", b.apply("eq", pixels, transparent), [2])
    return Graph((pixels, transparent), {"pixels": b.apply("select", is_transparent, 255, pixels)})


def normalise_graph(settings: ImageSettings, dtype: DType) -> Graph:
    """(count, 3) bytes to (3, height, width). `strides` step through them by row and by column."""
    b, (height, width) = Builder("normalise"), settings.crop
    pixels = b.emit(Input("pixels", DType.UINT8, (dims.symbol("count"), 3)))
    strides = b.emit(Input("strides", DType.INT32, (2,)))
    rows = b.mul(counting(b, height, DType.INT32, 1), b.slice(strides, 0, 0, 1))
    places = b.add(rows, b.mul(counting(b, width, DType.INT32), b.slice(strides, 0, 1, 1)))
    planes = b.transpose(rows_at(b, pixels, places, from_end=False), (2, 0, 1))
    scaled = b.cast(b.mul(b.cast(planes, DType.FP64), settings.scale), DType.FP32)
    mean, std = (
        b.reshape(b.constant(each, DType.FP32), (3, 1, 1)) for each in (settings.mean, settings.std)
    )
    values = b.div(b.sub(scaled, mean), std)
    return Graph((pixels, strides), {"pixel_values": b.cast(values, dtype)})
