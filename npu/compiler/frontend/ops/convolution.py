"""Convolutions in any number of dimensions. Each becomes im2col and a GEMM."""

import math

import numpy as np

from npu.compiler.frontend.common.algebra import contract
from npu.compiler.frontend.common.indices import counting, rows_at
from npu.compiler.frontend.common.interpolation import clamped, summed
from npu.compiler.frontend.common.windows import auto_pad, window_geometry, window_layout
from npu.compiler.frontend.context import Context, operator
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import fixed
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType

# Zero-stuffing may grow the filters to this many weights, or else by this factor.
_MAX_SPREAD_WEIGHTS, _MAX_SPREAD = 1 << 25, 8


@operator("Conv")
def convolution(b: Context, x: Node, weights: Node, bias: Node | None = None) -> Node:
    b.ignore("kernel_shape")
    groups = b.attribute("group", 1)
    filters, depth, *sizes = weights.shape
    if dims.differ(x.shape[1], depth * groups) or filters // groups * groups != filters:
        raise ValueError(f"cannot convolve {x.type} with {weights.type} in {groups} groups")
    geometry = window_geometry(b, x, sizes)
    windows = geometry.windows(b, x, 0, 0)
    windows = b.reshape(windows, (*windows.shape[:-1], depth * groups))
    output_shape = windows.shape[: 1 + len(sizes)]
    taps = b.transpose(weights, (*range(2, weights.rank), 1, 0))  # (window..., depth, filters)
    column = dims.product(sizes) * depth

    if groups == 1:
        y = contract(b, windows, b.reshape(taps, (column, filters)), 0, len(sizes) + 1)
    elif depth == 1 and filters == groups:
        # Depthwise: as a GEMM, it would use only one column of each panel.
        products = b.mul(windows, b.reshape(taps, (*sizes, filters)))
        y = b.reshape(b.reduce("add", products, geometry.window_axes), (*output_shape, filters))
    else:
        left = b.move_axis(b.reshape(windows, (*output_shape, *sizes, groups, depth)), -2, 0)
        right = b.move_axis(b.reshape(taps, (column, groups, filters // groups)), 1, 0)
        y = contract(b, left, right, 1, len(sizes) + 1)
        y = b.reshape(b.move_axis(y, 0, -2), (*output_shape, filters))
    return b.move_axis(b.add(y, bias) if bias else y, -1, 1)


@operator("ConvTranspose")
def transposed_convolution(b: Context, x: Node, weights: Node, bias: Node | None = None) -> Node:
    """A sub-pixel convolution: a filter for each phase of the stride, and then an interleaving.

    Output `m * stride + phase` takes tap `j * stride + phase` from input `m - j`, so no zeros are
    put between the inputs.
    """
    b.ignore("kernel_shape")
    rank, groups = x.rank - 2, b.attribute("group", 1)
    strides, dilations, pads = window_layout(b, rank)
    if weights.rank != x.rank or not all(isinstance(size, int) for size in weights.shape):
        raise ValueError(f"cannot convolve {x.type} with {weights.type}")
    channels, width, *sizes = fixed(weights.shape)
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
    crops = _crops(b, x, extents, strides, pads)
    for axis in range(rank):
        if strides[axis] > 1:
            weights = _dilated(b, weights, 2 + axis, dilations[axis], strides[axis])
            dilations[axis] = 1
    taps = [size // stride for size, stride in zip(fixed(weights.shape)[2:], strides, strict=True)]
    pairs = [each for pair in zip(taps, strides, strict=True) for each in pair]
    weights = b.reshape(weights, (groups, channels // groups, width, *pairs))
    tap_axes, phase_axes = range(3, weights.rank, 2), range(4, weights.rank, 2)
    for axis in tap_axes:
        weights = b.reverse(weights, axis)
    weights = b.transpose(weights, (0, *phase_axes, 2, 1, *tap_axes))
    filters = (groups, *strides, width)
    weights = b.reshape(weights, (dims.product(filters), channels // groups, *taps))
    if bias:
        bias = b.broadcast(b.reshape(bias, (groups, *(1,) * rank, width)), filters)
        bias = b.reshape(bias, weights.shape[:1])

    x = b.move_axis(x, 1, -1)
    for axis, (start, size) in enumerate(crops):
        after = dims.maximum((start + size - 1) // strides[axis] + 1 - x.shape[1 + axis], 0)
        before = (taps[axis] - 1) * dilations[axis]
        x = b.pad_axis(x, 1 + axis, before, after, b.constant(0, x.dtype))
    y = b.call("Conv", b.move_axis(x, -1, 1), weights, bias, group=groups, dilations=dilations)
    batch, _, *output_shape = y.shape
    y = b.reshape(b.move_axis(y, 1, -1), (batch, *output_shape, *filters))
    interleaved = [each for axis in range(1, rank + 1) for each in (axis, axis + rank + 1)]
    y = b.transpose(y, (0, *interleaved, rank + 1, y.rank - 1))
    lengths = [count * stride for count, stride in zip(output_shape, strides, strict=True)]
    y = b.reshape(y, (batch, *lengths, groups * width))
    for axis, (start, size) in enumerate(crops):
        y = b.slice(y, 1 + axis, start, size)
    return b.move_axis(y, -1, 1)


def _crops(
    b: Context, x: Node, extents: list[int], strides: list[int], pads: list[int]
) -> list[tuple[Dim, Dim]]:
    """On each axis, the start and the length of the result within the uncropped output."""
    rank = len(strides)
    mode = auto_pad(b)
    extras, wanted = b.attribute("output_padding") or [0] * rank, b.attribute("output_shape")
    crops: list[tuple[Dim, Dim]] = []
    for axis, length in enumerate(x.shape[2:]):
        whole = (length - 1) * strides[axis] + extents[axis] + extras[axis]
        if wanted or mode.startswith("SAME"):
            size = wanted[axis - rank] if wanted else length * strides[axis]
            excess = dims.maximum(whole - size, 0)
            crops.append((excess // 2 if mode == "SAME_UPPER" else excess - excess // 2, size))
        else:
            crops.append((pads[axis], whole - pads[axis] - pads[rank + axis]))
    return crops


def _dilated(b: Context, weights: Node, axis: int, dilation: int, stride: int) -> Node:
    """The filter with its taps `dilation` apart, zero-padded to a multiple of the stride."""

    def extended(x: Node, axis: int, count: int) -> Node:
        # Not a broadcast, which would be too large to fold.
        zeros = np.zeros(fixed((*x.shape[:axis], count, *x.shape[axis + 1 :])), x.dtype.numpy)
        return b.concat([x, b.constant(zeros, x.dtype)], axis)

    shape = fixed(weights.shape)
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    spread = math.prod(before + after) * (size * dilation + stride)
    if spread > max(_MAX_SPREAD_WEIGHTS, _MAX_SPREAD * math.prod(shape)):
        raise ValueError(
            f"a stride of {stride} and a dilation of {dilation} make its filters too large"
        )
    spaced = extended(b.reshape(weights, (*before, size, 1, *after)), axis + 1, dilation - 1)
    extent = (size - 1) * dilation + 1
    spaced = b.slice(b.reshape(spaced, (*before, size * dilation, *after)), axis, 0, extent)
    return extended(spaced, axis, -extent % stride)


@operator("Col2Im")
def columns_to_image(b: Context, x: Node, image_shape: Node, block_shape: Node) -> Node:
    """Axis by axis, each element of the image gathers what the taps of a window put on it."""
    space, sizes = b.lengths(image_shape, "the image"), b.lengths(block_shape, "the block")
    rank = len(space)
    strides, dilations, pads = layout = window_layout(b, rank)
    output_shape = layout.output_shape(space, sizes)
    batch, rows, _ = x.shape
    x = b.reshape(x, (batch, rows, dims.product(output_shape)))
    x = b.reshape(x, (batch, rows // dims.product(sizes), *sizes, *output_shape))
    for axis, (length, size, count) in enumerate(zip(space, sizes, output_shape, strict=True)):
        # Each round removes the window's first axis, so the next output axis is at 2 + rank.
        x = b.move_axis(b.move_axis(x, 2 + rank, 0), 3, 0)
        others = x.shape[2:]
        table = b.reshape(x, (size * count, *others))
        table = b.pad_axis(table, 0, 0, 1, b.constant(0, x.dtype))
        taps = counting(b, size, DType.INT64, 1)
        padded = b.add(counting(b, length, DType.INT64), pads[axis])
        start = b.sub(padded, b.mul(taps, dilations[axis]))
        place = clamped(b, b.div(start, strides[axis]), count)
        is_hit = b.apply("eq", b.mul(place, strides[axis]), start)
        row = b.add(b.mul(taps, b.sizes(count)), place)
        row = b.apply("select", is_hit, row, b.sizes(size * count))
        x = b.move_axis(summed(b, rows_at(b, table, row)), 0, 1 + rank)
    return x
