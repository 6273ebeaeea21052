"""Operators that sample an image at computed coordinates: grids, RoI pooling and DeformConv."""

from npu.compiler.frontend.common.algebra import contract
from npu.compiler.frontend.common.indices import counting
from npu.compiler.frontend.common.interpolation import (
    Taps,
    as_float,
    clamped,
    summed,
    taps_around,
    weighted_taps,
    zero_outside,
)
from npu.compiler.frontend.common.windows import window_layout
from npu.compiler.frontend.context import Context, operator
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType


def _item(b: Context, x: Node, axis: int, position: int) -> Node:
    return b.squeeze(b.slice(x, axis, position, 1), [axis])


@operator("AffineGrid")
def affine_grid(b: Context, theta: Node, size: Node) -> Node:
    """On the VME, since the MME's operands may be FP16, which is too coarse for coordinates."""
    batch, _, *space = b.lengths(size, "the size")
    rank, aligned = len(space), b.attribute("align_corners", 0)
    columns = b.reshape(theta, (batch, *(1,) * rank, rank, rank + 1))
    grid = _item(b, columns, rank + 2, rank)
    for axis, length in enumerate(space):
        places = b.add(b.mul(counting(b, length, theta.dtype, rank - axis), 2), 0 if aligned else 1)
        gaps = b.cast(b.sizes(dims.maximum(length - aligned, 1)), theta.dtype)
        column = _item(b, columns, rank + 2, rank - 1 - axis)
        grid = b.add(grid, b.mul(b.sub(b.div(places, gaps), 1), column))
    return grid


@operator("GridSample")
def grid_sample(b: Context, x: Node, grid: Node) -> Node:
    mode = b.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    padding = b.choice("padding_mode", "zeros", "border", "reflection")
    aligned, rank = bool(b.attribute("align_corners", 0)), x.rank - 2
    grid = b.reshape(grid, (x.shape[0], *grid.shape[1 : rank + 1], rank))
    axes = []
    for axis, length in enumerate(x.shape[2:]):
        unit = b.add(_item(b, grid, rank + 1, rank - 1 - axis), 1)
        span = b.mul(unit, b.cast(b.sizes(length - aligned), grid.dtype))
        at = b.mul(span if aligned else b.sub(span, 1), 0.5)
        if mode == "nearest":
            nearest = b.with_rank(b.cast(b.apply("round", at), DType.INT64), at.rank + 1)
            taps = Taps(nearest, b.with_rank(b.constant(1, at.dtype), nearest.rank))
        else:
            taps = taps_around(b, at, *((2, -0.75) if "cubic" in mode else (1, None)))
        if padding == "zeros":
            taps = zero_outside(b, taps, length)
        elif padding == "border":
            taps = Taps(clamped(b, taps.positions, length), taps.weights)
        else:
            taps = Taps(_reflected(b, taps.positions, length, aligned), taps.weights)
        axes.append(taps)
    image = b.move_axis(x, 1, -1)
    image = image if x.dtype.kind == "f" else b.cast(image, DType.FP64)
    y = summed(b, weighted_taps(b, image, counting(b, x.shape[0], DType.INT64, rank), axes))
    return b.move_axis(b.cast(y, x.dtype), -1, 1)


def _reflected(b: Context, positions: Node, length: Dim, aligned: bool) -> Node:
    """The mirrors stand on the outermost elements if `aligned`, and else just beyond them."""
    period = b.sizes(dims.maximum(2 * (length - aligned), 1))
    phase = b.call("Mod", positions, period)
    return b.apply("min", phase, b.sub(b.sub(period, 0 if aligned else 1), phase))


@operator("RoiAlign")
def roi_align(b: Context, x: Node, regions: Node, items: Node) -> Node:
    mappings = ("half_pixel", "output_half_pixel")[:: 1 if b.opset >= 16 else -1]
    is_centred = b.choice("coordinate_transformation_mode", *mappings) == "half_pixel"
    corners = b.mul(b.reshape(regions, (items.shape[0], 4)), b.attribute("spatial_scale", 1.0))
    corners = b.cast(b.sub(corners, 0.5 if is_centred else 0), DType.FP32)
    axes, counts = [], []
    # The places are (samples down, samples across, regions, bins down, bins across).
    for axis, name in enumerate(("output_height", "output_width")):
        length, bins = x.shape[2 + axis], b.attribute(name, 1)
        start, end = (
            b.reshape(b.slice(corners, 1, at - axis, 1), (items.shape[0], 1, 1)) for at in (1, 3)
        )
        extent = b.sub(end, start) if is_centred else b.apply("max", b.sub(end, start), 1)
        pitch = b.div(extent, bins)
        count = b.apply("max", b.apply("ceil", pitch), 0)
        if (most := b.attribute("sampling_ratio", 0)) > 0:
            count = b.constant(most, DType.FP32)
        else:
            largest = b.apply("max", b.reduce("max", count, [0]), 1)
            (most,) = b.lengths(b.cast(largest, DType.INT64), "the number of samples")
        samples = counting(b, most, DType.FP32, 4 - axis)
        at = b.add(start, b.mul(counting(b, bins, DType.FP32, 1 - axis), pitch))
        at = b.add(at, b.div(b.mul(b.add(samples, 0.5), pitch), b.apply("max", count, 1)))
        at = b.with_rank(at, 5)
        is_near = b.apply("and", b.apply("le", -1, at), b.apply("le", at, as_float(b, length)))
        is_taken = b.apply("lt", samples, count)
        positions, weights = taps_around(b, clamped(b, at, length), 1, None)
        weights = b.apply("select", b.apply("and", is_near, is_taken), weights, 0)
        axes.append(Taps(clamped(b, positions, length), weights))
        counts.append((count, is_taken))
    values = weighted_taps(b, b.move_axis(x, 1, -1), _batch_indices(b, items, x), axes)
    (down, taken_down), (across, taken_across) = counts
    total = b.mul(down, across)
    total = b.reshape(total, (*total.shape, 1))
    if b.choice("mode", "avg", "max") == "avg":
        y = b.div(b.reduce("add", values, (0, 1, 2)), b.cast(b.apply("max", total, 1), x.dtype))
    else:
        taken = b.apply("and", taken_down, taken_across)
        values = b.apply("select", b.reshape(taken, (*taken.shape, 1)), values, float("-inf"))
        y = b.apply("select", b.apply("eq", total, 0), 0, b.reduce("max", values, (0, 1, 2)))
    return b.move_axis(b.squeeze(y, (0, 1, 2)), -1, 1)


def _batch_indices(b: Context, items: Node, x: Node) -> Node:
    """Each region's image. A negative one goes beyond the batch, where the gather catches it."""
    items = b.reshape(b.cast(items, DType.INT64), (1, 1, dims.product(items.shape), 1, 1))
    is_item = b.apply("eq", items, clamped(b, items, x.shape[0]))
    return b.apply("select", is_item, items, b.sizes(x.shape[0]))


@operator("MaxRoiPool")
def roi_pool(b: Context, x: Node, regions: Node) -> Node:
    """The places are RoiAlign's. A bin smaller than the largest repeats its last element."""
    regions = b.reshape(regions, (regions.shape[0], 1, 1, 5))
    scaled = b.mul(regions, b.attribute("spatial_scale", 1.0))
    away = b.apply("floor", b.add(b.apply("abs", scaled), 0.5))  # Halves round away from zero.
    corners = b.apply("select", b.apply("lt", scaled, 0), b.apply("neg", away), away)
    axes, is_empty = [], b.constant(False, DType.BOOL)
    pooled_shape = b.required("pooled_shape")
    for axis, (length, bins) in enumerate(zip(x.shape[2:], pooled_shape, strict=True)):
        start, end = (_item(b, corners, 3, at - axis) for at in (2, 4))
        pitch = b.div(b.apply("max", b.add(b.sub(end, start), 1), 1), bins)
        numbers = counting(b, bins, regions.dtype, 1 - axis)
        first = b.apply("floor", b.mul(numbers, pitch))
        edges = first, b.apply("ceil", b.mul(b.add(numbers, 1), pitch))
        low, high = (clamped(b, b.cast(b.add(start, e), DType.INT64), length + 1) for e in edges)
        widest = b.apply("max", b.reduce("max", b.sub(high, low), range(3)), 1)
        (most,) = b.lengths(widest, "the size of a bin")
        at = b.apply("min", b.add(low, counting(b, most, DType.INT64, 4 - axis)), b.sub(high, 1))
        positions = b.with_rank(clamped(b, at, length), 6)
        axes.append(Taps(positions, b.with_rank(b.constant(1, x.dtype), 6)))
        is_empty = b.apply("or", is_empty, b.apply("le", high, low))
    items = _batch_indices(b, _item(b, regions, 3, 0), x)
    values = weighted_taps(b, b.move_axis(x, 1, -1), items, axes)
    peaks = b.move_axis(b.squeeze(b.reduce("max", values, range(3)), range(3)), -1, 0)
    return b.move_axis(b.apply("select", is_empty, 0, peaks), 0, 1)


@operator("DeformConv")
def deformable_convolution(
    b: Context,
    x: Node,
    weights: Node,
    offsets: Node,
    bias: Node | None = None,
    mask: Node | None = None,
) -> Node:
    b.ignore("kernel_shape")
    (batch, channels, *space), (filters, depth, *sizes) = x.shape, weights.shape
    rank, groups = len(space), b.attribute("group", 1)
    offset_groups = b.attribute("offset_group", 1)
    strides, dilations, pads = layout = window_layout(b, rank)
    places = layout.output_shape(space, sizes)
    # Each offset group of channels is sampled as a batch item of its own.
    items, window = batch * offset_groups, dims.product(sizes)
    image = b.move_axis(b.reshape(x, (items, channels // offset_groups, *space)), 1, -1)
    offsets = b.reshape(offsets, (items, *sizes, rank, *places))
    axes = []
    for axis, length in enumerate(space):
        taps = b.mul(counting(b, sizes[axis], x.dtype, 2 * rank - 1 - axis), dilations[axis])
        starts = b.mul(counting(b, places[axis], x.dtype, rank - 1 - axis), strides[axis])
        at = b.add(b.add(taps, b.sub(starts, pads[axis])), _item(b, offsets, 1 + rank, axis))
        axes.append(zero_outside(b, taps_around(b, at, 1, None), length))
    values = summed(b, weighted_taps(b, image, counting(b, items, DType.INT64, 2 * rank), axes))
    if mask:
        values = b.mul(values, b.reshape(mask, (items, *sizes, *places, 1)))
    count = dims.product(places)
    values = b.reshape(values, (batch, offset_groups, window, count, channels // offset_groups))
    values = b.reshape(b.transpose(values, (0, 3, 1, 4, 2)), (batch, count, groups, depth * window))
    right = b.move_axis(b.reshape(weights, (groups, filters // groups, depth * window)), 1, 2)
    y = b.move_axis(contract(b, b.move_axis(values, 2, 0), right, 1), 0, 2)
    y = b.reshape(y, (batch, *places, filters))
    return b.move_axis(b.add(y, bias) if bias else y, -1, 1)
