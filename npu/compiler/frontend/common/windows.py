"""The geometry of sliding windows, which convolution and pooling share.

Windows have the channels last (NHWC), so that vectors run along them. The transposes on either side
cancel between layers (see `passes.sink_views`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npu.compiler.frontend.context import Context
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Window
from npu.isa import dims
from npu.isa.dims import Dim, Dims


class WindowLayout(NamedTuple):
    """A node's strides, dilations and pads."""

    strides: list[int]
    dilations: list[int]
    pads: list[int]

    def output_shape(self, space: Sequence[Dim], sizes: Sequence[Dim]) -> list[Dim]:
        """How many windows of these sizes fit along each axis."""
        pads = map(sum, zip(self.pads[: len(space)], self.pads[len(space) :], strict=True))
        axes = zip(space, pads, sizes, self.strides, self.dilations, strict=True)
        return [
            (n + pad - (size - 1) * dilation - 1) // stride + 1
            for n, pad, size, stride, dilation in axes
        ]


def window_layout(b: Context, rank: int) -> WindowLayout:
    strides, dilations = (b.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = b.attribute("pads") or [0] * (2 * rank)
    has_rank = 0 < rank == len(strides) == len(dilations) == len(pads) / 2
    if not has_rank or min(strides + dilations) < 1:
        raise ValueError(f"its strides, dilations and pads do not suit {rank} dimensions")
    return WindowLayout(strides, dilations, pads)


def auto_pad(b: Context) -> str:
    if b.attribute("auto_pad") == "":  # As some exporters spell the default.
        return "NOTSET"
    return b.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class WindowGeometry:
    window: Window
    before: Dims
    after: Dims
    overhang: Dims  # What ceil_mode adds beyond the padding.

    @property
    def window_axes(self) -> range:
        rank = len(self.before)
        return range(1 + rank, 1 + 2 * rank)

    def windows(self, b: Context, x: Node, padding: float, overhang: float) -> Node:
        """im2col: (batch, channels, space...) -> (batch, output..., window..., channels)."""
        x = b.move_axis(x, 1, -1)
        inner, outer = b.constant(padding, x.dtype), b.constant(overhang, x.dtype)
        for axis in reversed(range(len(self.before))):
            x = b.pad_axis(x, 1 + axis, self.before[axis], self.after[axis], inner)
        for axis in reversed(range(len(self.before))):
            x = b.pad_axis(x, 1 + axis, 0, self.overhang[axis], outer)
        return b.emit(self.window, x)


def window_geometry(
    b: Context, x: Node, sizes: Sequence[Dim], ceil_mode: bool = False
) -> WindowGeometry:
    rank = x.rank - 2
    fixed_sizes = tuple(size for size in sizes if isinstance(size, int))
    strides, dilations, pads = window_layout(b, rank)
    mode = auto_pad(b)
    if len(fixed_sizes) != rank:
        raise ValueError(f"a window of {list(sizes)} does not suit {x.type}")

    axes: list[Dims] = []
    before: Dim
    after: Dim
    for axis, (length, stride) in enumerate(zip(x.shape[2:], strides, strict=True)):
        extent = (fixed_sizes[axis] - 1) * dilations[axis] + 1
        before, after = (pads[axis], pads[rank + axis]) if mode == "NOTSET" else (0, 0)
        if mode.startswith("SAME"):
            total = dims.maximum((length - 1) // stride * stride + extent - length, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        overhang: Dim = 0
        if ceil_mode:
            padded = before + length + after
            # The last window may overhang, but must start before the padding at the end.
            last = dims.ceil_div(padded - extent, stride)
            last = dims.minimum(last, (before + length - 1) // stride)
            overhang = dims.maximum(last * stride + extent - padded, 0)
        axes.append((before, after, overhang))
    window = Window(fixed_sizes, tuple(strides), tuple(dilations))
    return WindowGeometry(window, *zip(*axes, strict=True))
