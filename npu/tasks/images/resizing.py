"""The card's programs for Pillow's antialiased resize, with the same bytes as a result.

An axis is resized by a banded matrix of fixed-point weights. Each block of outputs gathers the
pixels that it reads, and multiplies them by its own small matrix. A weight has three digits of a
byte each, so the sums are INT8 GEMMs, and exact.
"""

import math

from npu.compiler.frontend.common.indices import rows_at
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Contract, Input
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.tasks.images.geometry import SUPPORT
from npu.tasks.images.settings import Filter

BLOCK = 10  # Outputs.
TAP_GROUP = 16  # Weights are summed in two stages, so that no length needs another program.

_DIGITS, _FRACTION_BITS = 3, 22
_CUBIC = -0.5
_BLOCKS, _LINES, _LENGTH = map(dims.symbol, ("blocks", "lines", "length"))


def filter_graph(kind: Filter) -> Graph:
    """For each block: the `sources` that it reads on the stored axis, and its `weights`.

    `positions` are an axis's, or with the nearest filter the pixels that they copy. `taps` count
    from 0 through a block's span.
    """
    b, groups = Builder("resize filter"), dims.symbol("groups")
    inputs = (
        b.emit(Input("positions", DType.FP64, (_BLOCKS, BLOCK, 1, 1))),
        b.emit(Input("taps", DType.FP64, (groups, TAP_GROUP))),
        b.emit(Input("length", DType.FP64, (1,))),
        b.emit(Input("resized", DType.FP64, (1,))),
        b.emit(Input("is_backwards", DType.BOOL, (1,))),
    )
    positions, taps, length, resized, is_backwards = inputs
    if kind is Filter.NEAREST:
        firsts = b.apply("select", b.apply("lt", positions, 0), length, positions)
        sources = b.add(b.reduce("min", firsts, [1]), taps)
        weights = b.cast(b.apply("eq", sources, positions), DType.FP64)
    else:
        sources, weights = _weights(b, kind, positions, taps, length, resized)
    last = b.sub(length, 1)
    sources = b.apply("min", sources, last)
    sources = b.cast(b.apply("select", is_backwards, b.sub(last, sources), sources), DType.INT32)
    span = groups * TAP_GROUP
    digits = _digits(b, b.reshape(weights, (_BLOCKS, BLOCK, span)))
    return Graph(inputs, {"sources": b.reshape(sources, (_BLOCKS, span)), "weights": digits})


def _weights(
    b: Builder, kind: Filter, positions: Node, taps: Node, length: Node, resized: Node
) -> tuple[Node, Node]:
    scale = b.div(length, resized)
    stretch = b.apply("max", scale, 1)
    reach, centres = b.mul(stretch, SUPPORT[kind]), b.mul(b.add(positions, 0.5), scale)
    firsts = b.apply("max", b.apply("floor", b.add(b.sub(centres, reach), 0.5)), 0)
    ends = b.apply("min", b.apply("floor", b.add(b.add(centres, reach), 0.5)), length)
    sources = b.add(b.slice(firsts, 1, 0, 1), taps)
    distances = b.mul(b.add(b.sub(sources, centres), 0.5), b.div(1, stretch))
    is_read = b.apply("and", b.apply("le", firsts, sources), b.apply("lt", sources, ends))
    raw = b.apply("select", is_read, _kernel(b, kind, b.apply("abs", distances)), 0)
    weights = b.div(raw, b.reduce("add", b.reduce("add", raw, [3]), [2]))
    is_inside = b.apply("and", b.apply("le", 0, positions), b.apply("lt", positions, resized))
    return sources, b.apply("select", is_inside, weights, 0)


def _kernel(b: Builder, kind: Filter, x: Node) -> Node:
    if kind is Filter.BILINEAR:
        value = b.sub(1, x)
    elif kind is Filter.BICUBIC:
        near = b.add(b.mul(b.mul(b.sub(b.mul(x, _CUBIC + 2), _CUBIC + 3), x), x), 1)
        far = b.mul(b.sub(b.mul(b.add(b.mul(b.sub(x, 5), x), 8), x), 4), _CUBIC)
        value = b.apply("select", b.apply("lt", x, 1), near, far)
    else:
        value = b.mul(_sinc(b, x), _sinc(b, b.div(x, SUPPORT[kind])))
    return b.apply("select", b.apply("lt", x, SUPPORT[kind]), value, 0)


def _sinc(b: Builder, x: Node) -> Node:
    angle = b.mul(x, math.pi)
    return b.apply("select", b.apply("eq", x, 0), 1, b.div(b.apply("sin", angle), angle))


def _digits(b: Builder, weights: Node) -> Node:
    """Signed, with the lowest first: (blocks, BLOCK, span) -> (blocks, digits * BLOCK, span)."""
    half = b.apply("select", b.apply("lt", weights, 0), b.constant(-0.5, DType.FP64), 0.5)
    fixed = b.cast(b.add(b.mul(weights, 1 << _FRACTION_BITS), half), DType.INT32)
    biased = b.add(fixed, 0x808080)
    digits = (b.apply("and", b.apply("shr", biased, 8 * n), 255) for n in range(_DIGITS))
    return b.concat([b.cast(b.sub(each, 128), DType.INT8) for each in digits], 1)


def resize_graph(axis: int) -> Graph:
    """Resizes this axis of (rows, columns, 3), and puts it first: (blocks * BLOCK, lines, 3)."""
    b, span = Builder("resize"), dims.symbol("span")
    shape = (_LINES, _LENGTH, 3) if axis else (_LENGTH, _LINES, 3)
    inputs = (
        b.emit(Input("pixels", DType.UINT8, shape)),
        b.emit(Input("sources", DType.INT32, (_BLOCKS, span))),
        b.emit(Input("weights", DType.INT8, (_BLOCKS, _DIGITS * BLOCK, span))),
    )
    pixels, sources, weights = inputs
    table = b.reshape(b.move_axis(pixels, axis, 0), (_LENGTH, _LINES * 3))
    sums = b.emit(Contract(1), weights, rows_at(b, table, sources, from_end=False))
    total = b.constant(1 << (_FRACTION_BITS - 1), DType.INT32)
    for n in range(_DIGITS):
        total = b.add(total, b.mul(b.slice(sums, 1, n * BLOCK, BLOCK), 256**n))
    levels = b.apply("min", b.apply("max", b.apply("shr", total, _FRACTION_BITS), 0), 255)
    resized = b.reshape(b.cast(levels, DType.UINT8), (_BLOCKS * BLOCK, _LINES, 3))
    return Graph(inputs, {"pixels": resized})
