"""Convolution and pooling, in any number of dimensions.

Both work on sliding windows with the channels last, where vectors can run along them. The
transposes on either side cancel between layers (see `passes.sink_views`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npu.compiler.frontend.operator import Context, operator
from npu.compiler.frontend.ops.linear import contract
from npu.compiler.frontend.ops.positions import counting
from npu.compiler.frontend.ops.reductions import norm
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Window
from npu.isa import dims
from npu.isa.dims import Dim, Dims
from npu.isa.dtypes import DType
from npu.isa.functions import reduction_identity


class Layout(NamedTuple):
    """A node's strides, dilations and pads."""

    steps: list[int]
    gaps: list[int]
    pads: list[int]

    def places(self, space: Sequence[Dim], sizes: Sequence[Dim]) -> list[Dim]:
        """How many windows of these sizes fit along each axis."""
        pads = map(sum, zip(self.pads[: len(space)], self.pads[len(space) :], strict=True))
        axes = zip(space, pads, sizes, self.steps, self.gaps, strict=True)
        return [(n + pad - (size - 1) * gap - 1) // step + 1 for n, pad, size, step, gap in axes]


def window_layout(b: Context, rank: int) -> Layout:
    steps, gaps = (b.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = b.attribute("pads") or [0] * (2 * rank)
    if not 0 < rank == len(steps) == len(gaps) == len(pads) / 2 or min(steps + gaps) < 1:
        raise ValueError(f"its strides, dilations and pads do not suit {rank} dimensions")
    return Layout(steps, gaps, pads)


def auto_pad(b: Context) -> str:
    if b.attribute("auto_pad") == "":  # As some exporters spell the default.
        return "NOTSET"
    return b.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class _Geometry:
    window: Window
    before: Dims
    after: Dims
    overhang: Dims  # What ceil_mode adds beyond the padding.

    @property
    def window_axes(self) -> range:
        rank = len(self.before)
        return range(1 + rank, 1 + 2 * rank)

    def windows(self, b: Context, x: Node, padding: float, overhang: float) -> Node:
        """(batch, channels, space...) -> (batch, places..., window..., channels)."""
        x = b.move_axis(x, 1, -1)
        x = b.pad(x, (0, *self.before, 0), (0, *self.after, 0), b.constant(padding, x.dtype))
        x = b.pad(x, (0,) * x.rank, (0, *self.overhang, 0), b.constant(overhang, x.dtype))
        return b.emit(self.window, x)


def _geometry(b: Context, x: Node, sizes: Sequence[Dim], ceil_mode: bool = False) -> _Geometry:
    rank = x.rank - 2
    fixed_sizes = tuple(size for size in sizes if isinstance(size, int))
    steps, dilations, pads = window_layout(b, rank)
    mode = auto_pad(b)
    if len(fixed_sizes) != rank:
        raise ValueError(f"a window of {list(sizes)} does not suit {x.type}")

    axes: list[Dims] = []
    before: Dim
    after: Dim
    for axis, (length, step) in enumerate(zip(x.shape[2:], steps, strict=True)):
        reach = (fixed_sizes[axis] - 1) * dilations[axis] + 1
        before, after = (pads[axis], pads[rank + axis]) if mode == "NOTSET" else (0, 0)
        if mode.startswith("SAME"):
            total = dims.maximum((length - 1) // step * step + reach - length, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        overhang: Dim = 0
        if ceil_mode:
            padded = before + length + after
            # The last window may overhang, but must start before the padding at the end.
            last = dims.minimum((padded - reach + step - 1) // step, (before + length - 1) // step)
            overhang = dims.maximum(last * step + reach - padded, 0)
        axes.append((before, after, overhang))
    return _Geometry(Window(fixed_sizes, tuple(steps), tuple(dilations)), *zip(*axes, strict=True))


@operator("Conv")
def convolution(b: Context, x: Node, weights: Node, bias: Node | None = None) -> Node:
    b.ignore("kernel_shape")
    groups = b.attribute("group", 1)
    filters, depth, *sizes = weights.shape
    if dims.differ(x.shape[1], depth * groups) or filters // groups * groups != filters:
        raise ValueError(f"cannot convolve {x.type} with {weights.type} in {groups} groups")
    geometry = _geometry(b, x, sizes)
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


@operator("AveragePool", "LpPool")
def pool(b: Context, x: Node) -> Node:
    geometry = _geometry(b, x, b.required("kernel_shape"), b.attribute("ceil_mode", 0))
    windows, axes = geometry.windows(b, x, 0, 0), geometry.window_axes
    if b.op_type == "LpPool":
        y = norm(b, windows, axes, b.attribute("p", 2))
    else:
        ones = b.broadcast(b.constant(1, x.dtype), (1, 1, *x.shape[2:]))
        counts_padding = b.attribute("count_include_pad", 0)
        # ONNX's reference counts what overhangs too. Torch and ONNX Runtime do not, which settles
        # it for the windows that exporters write. Those are never dilated.
        if counts_padding and max(geometry.window.dilations) > 1 and any(geometry.overhang):
            raise ValueError(
                "runtimes disagree on the divisor of a dilated window that overhangs its padding; "
                "turn off ceil_mode or count_include_pad"
            )
        counted = geometry.windows(b, ones, counts_padding, 0)
        y = b.div(b.reduce("add", windows, axes), b.reduce("add", counted, axes))
    return b.move_axis(b.squeeze(y, axes), -1, 1)


@operator("MaxPool")
def max_pool(b: Context, x: Node) -> list[Node]:
    geometry = _geometry(b, x, b.required("kernel_shape"), b.attribute("ceil_mode", 0))
    axes, lowest = geometry.window_axes, reduction_identity("max", x.dtype).item()
    windows = geometry.windows(b, x, lowest, lowest)
    results = [b.reduce("max", windows, axes)]
    by_columns = b.attribute("storage_order", 0)
    if b.output_count > 1:
        batch, channels, *space = x.shape
        area, nowhere = dims.product(space), reduction_identity("min", DType.INT64).item()
        numbered = b.reshape(counting(b, area, DType.INT64), (1, 1, *space))
        places = geometry.windows(b, numbered, nowhere, nowhere)
        is_nan = b.apply("not", b.apply("eq", windows, windows))
        is_peak = b.apply("or", b.apply("eq", windows, results[0]), is_nan)
        first = b.reduce("min", b.apply("select", is_peak, places, nowhere), axes)
        planes = counting(b, batch * channels, DType.INT64)
        planes = b.reshape(planes, (batch, *(1,) * (first.rank - 2), channels))
        first = _by_columns(b, first, space) if by_columns else first
        results.append(b.add(first, b.mul(planes, b.sizes(area))))
    return [b.move_axis(b.squeeze(each, axes), -1, 1) for each in results]


def _by_columns(b: Context, place: Node, space: Sequence[Dim]) -> Node:
    """From a position in row-major order to the same in column-major order."""
    result = b.constant(0, DType.INT64)
    for length in map(b.sizes, reversed(space)):
        result = b.add(b.mul(result, length), b.apply("rem", place, length))
        place = b.div(place, length)
    return result


@operator("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(b: Context, x: Node) -> Node:
    axes = range(2, x.rank)
    if b.op_type == "GlobalLpPool":
        return norm(b, x, axes, b.attribute("p", 2))
    return b.mean(x, axes) if b.op_type == "GlobalAveragePool" else b.reduce("max", x, axes)
