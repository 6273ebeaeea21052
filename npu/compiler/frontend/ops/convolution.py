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

# Zeros may make the filters this large, or else so many times larger.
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
    places = windows.shape[: 1 + len(sizes)]
    taps = b.transpose(weights, (*range(2, weights.rank), 1, 0))  # (window..., depth, filters)
    column = dims.product(sizes) * depth

    if groups == 1:
        y = contract(b, windows, b.reshape(taps, (column, filters)), 0, len(sizes) + 1)
    elif depth == 1 and filters == groups:
        # One channel for each filter would leave all of a panel but one column idle.
        products = b.mul(windows, b.reshape(taps, (*sizes, filters)))
        y = b.reshape(b.reduce("add", products, geometry.window_axes), (*places, filters))
    else:
        left = b.move_axis(b.reshape(windows, (*places, *sizes, groups, depth)), -2, 0)
        right = b.move_axis(b.reshape(taps, (column, groups, filters // groups)), 1, 0)
        y = contract(b, left, right, 1, len(sizes) + 1)
        y = b.reshape(b.move_axis(y, 0, -2), (*places, filters))
    return b.move_axis(b.add(y, bias) if bias else y, -1, 1)


@operator("ConvTranspose")
def transposed_convolution(b: Context, x: Node, weights: Node, bias: Node | None = None) -> Node:
    """A plain convolution with a filter for each phase of the stride, and then an interleaving.

    Output `m * stride + phase` takes tap `j * stride + phase` from input `m - j`, so no zeros are
    put between the inputs.
    """
    b.ignore("kernel_shape")
    rank, groups = x.rank - 2, b.attribute("group", 1)
    steps, gaps, pads = window_layout(b, rank)
    if weights.rank != x.rank or not all(isinstance(size, int) for size in weights.shape):
        raise ValueError(f"cannot convolve {x.type} with {weights.type}")
    channels, width, *sizes = fixed(weights.shape)
    reaches = [(size - 1) * gap + 1 for size, gap in zip(sizes, gaps, strict=True)]
    crops = _crops(b, x, reaches, steps, pads)
    for axis in range(rank):
        if steps[axis] > 1:
            weights, gaps[axis] = _dilated(b, weights, 2 + axis, gaps[axis], steps[axis]), 1
    taps = [size // step for size, step in zip(fixed(weights.shape)[2:], steps, strict=True)]
    pairs = [each for pair in zip(taps, steps, strict=True) for each in pair]
    weights = b.reshape(weights, (groups, channels // groups, width, *pairs))
    tap_axes, phase_axes = range(3, weights.rank, 2), range(4, weights.rank, 2)
    for axis in tap_axes:
        weights = b.reverse(weights, axis)
    weights = b.transpose(weights, (0, *phase_axes, 2, 1, *tap_axes))
    filters = (groups, *steps, width)
    weights = b.reshape(weights, (dims.product(filters), channels // groups, *taps))
    if bias:
        bias = b.broadcast(b.reshape(bias, (groups, *(1,) * rank, width)), filters)
        bias = b.reshape(bias, weights.shape[:1])

    x = b.move_axis(x, 1, -1)
    for axis, (start, size) in enumerate(crops):
        after = dims.maximum((start + size - 1) // steps[axis] + 1 - x.shape[1 + axis], 0)
        x = b.pad_axis(x, 1 + axis, (taps[axis] - 1) * gaps[axis], after, b.constant(0, x.dtype))
    y = b.call("Conv", b.move_axis(x, -1, 1), weights, bias, group=groups, dilations=gaps)
    batch, _, *places = y.shape
    y = b.reshape(b.move_axis(y, 1, -1), (batch, *places, *filters))
    interleaved = [each for axis in range(1, rank + 1) for each in (axis, axis + rank + 1)]
    y = b.transpose(y, (0, *interleaved, rank + 1, y.rank - 1))
    lengths = [count * step for count, step in zip(places, steps, strict=True)]
    y = b.reshape(y, (batch, *lengths, groups * width))
    for axis, (start, size) in enumerate(crops):
        y = b.slice(y, 1 + axis, start, size)
    return b.move_axis(y, -1, 1)


def _crops(
    b: Context, x: Node, reaches: list[int], steps: list[int], pads: list[int]
) -> list[tuple[Dim, Dim]]:
    """On each axis, where the result starts among all that the windows reach, and its length."""
    rank = len(steps)
    mode = auto_pad(b)
    extras, wanted = b.attribute("output_padding") or [0] * rank, b.attribute("output_shape")
    crops: list[tuple[Dim, Dim]] = []
    for axis, length in enumerate(x.shape[2:]):
        whole = (length - 1) * steps[axis] + reaches[axis] + extras[axis]
        if wanted or mode.startswith("SAME"):
            size = wanted[axis - rank] if wanted else length * steps[axis]
            excess = dims.maximum(whole - size, 0)
            crops.append((excess // 2 if mode == "SAME_UPPER" else excess - excess // 2, size))
        else:
            crops.append((pads[axis], whole - pads[axis] - pads[rank + axis]))
    return crops


def _dilated(b: Context, weights: Node, axis: int, gap: int, step: int) -> Node:
    """With its taps `gap` apart, and zeros up to a whole number of steps."""

    def extended(x: Node, axis: int, count: int) -> Node:
        # Not a broadcast, which would be too large to fold.
        zeros = np.zeros(fixed((*x.shape[:axis], count, *x.shape[axis + 1 :])), x.dtype.numpy)
        return b.concat([x, b.constant(zeros, x.dtype)], axis)

    shape = fixed(weights.shape)
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    spread = math.prod(before + after) * (size * gap + step)
    if spread > max(_MAX_SPREAD_WEIGHTS, _MAX_SPREAD * math.prod(shape)):
        raise ValueError(f"a stride of {step} and a dilation of {gap} make its filters too large")
    spaced = extended(b.reshape(weights, (*before, size, 1, *after)), axis + 1, gap - 1)
    reach = (size - 1) * gap + 1
    spaced = b.slice(b.reshape(spaced, (*before, size * gap, *after)), axis, 0, reach)
    return extended(spaced, axis, -reach % step)


@operator("Col2Im")
def columns_to_image(b: Context, x: Node, image_shape: Node, block_shape: Node) -> Node:
    """Axis by axis, each element of the image gathers what the taps of a window put on it."""
    space, sizes = b.lengths(image_shape, "the image"), b.lengths(block_shape, "the block")
    rank = len(space)
    steps, gaps, pads = layout = window_layout(b, rank)
    places = layout.places(space, sizes)
    batch, rows, _ = x.shape
    x = b.reshape(x, (batch, rows, dims.product(places)))
    x = b.reshape(x, (batch, rows // dims.product(sizes), *sizes, *places))
    for axis, (length, size, count) in enumerate(zip(space, sizes, places, strict=True)):
        # Each round takes away the first axis of the window, so this axis of places is at one spot.
        x = b.move_axis(b.move_axis(x, 2 + rank, 0), 3, 0)
        others = x.shape[2:]
        table = b.reshape(x, (size * count, *others))
        table = b.pad_axis(table, 0, 0, 1, b.constant(0, x.dtype))
        taps = counting(b, size, DType.INT64, 1)
        start = b.sub(b.add(counting(b, length, DType.INT64), pads[axis]), b.mul(taps, gaps[axis]))
        place = clamped(b, b.div(start, steps[axis]), count)
        is_hit = b.apply("eq", b.mul(place, steps[axis]), start)
        row = b.add(b.mul(taps, b.sizes(count)), place)
        row = b.apply("select", is_hit, row, b.sizes(size * count))
        x = b.move_axis(summed(b, rows_at(b, table, row)), 0, 1 + rank)
    return x
