"""Winograd convolution, for windows three wide with stride one: half the multiplications.

This is Winograd's F(4, 3), at the points 0, 1, -1, 2, -2 and infinity, along an image's lines:

    4 outputs = OUTPUT ((INPUT 6 pixels) * (WEIGHT 3 taps))

Summed over the channels, each of the six products is a matrix product. It is one-dimensional since
an instruction often has a single line of the window. Its rounding error is a few times that of the
plain FP32 sum and leaks between windows, so it is only for `approximate` products of FP16 operands.
An infinity or a NaN would spread to other pixels too: with one, the plain product is made.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from npu.emulator.jit.calls.call import Call, Location, Work, after
from npu.emulator.jit.calls.products import gemm_work
from npu.emulator.jit.calls.scratch import PrivateMemory
from npu.emulator.jit.kernels.matmul import Sizes
from npu.emulator.jit.kernels.winograd import Matrix, WinogradForm, winograd_kernel
from npu.emulator.jit.llvm.target import MAX_LANES, Target
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.instructions import PANEL, Matmul
from npu.isa.tile import Shape, Tile

_INPUT: Matrix = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
# The weights' matrix has fractions. They are left to the outputs' here, so that this one is exact.
_WEIGHT: Matrix = ((1, 0, 0), (1, 1, 1), (1, -1, 1), (1, 2, 4), (1, -2, 4), (0, 0, 1))
_OUTPUT: Matrix = (
    (1 / 4, -1 / 6, -1 / 6, 1 / 24, 1 / 24, 0),
    (0, -1 / 6, 1 / 6, 1 / 12, -1 / 12, 0),
    (0, -1 / 6, -1 / 6, 1 / 6, 1 / 6, 0),
    (0, -1 / 6, 1 / 6, 1 / 3, -1 / 3, 1),
)
TAPS, _PIXELS, _POINTS = 3, 4, 6
_FLOAT_BYTES = DType.FP32.size_bytes
# In multiply-adds of a panel's width: transforming three taps, and the results of one group.
_WEIGHT_COST, _OUTPUT_COST = 14, 16
# The share of the plain product's cost below which this one is chosen.
_WORTHWHILE = 0.8


class Lines(NamedTuple):
    """A left operand seen as (lines..., pixels, lines of the window, 3 taps, channels)."""

    shape: Shape  # Of the lines.
    strides: tuple[int, ...]
    pixels: int
    pixel_stride: int
    height: int
    height_stride: int
    channels: int

    @property
    def groups(self) -> int:
        """Of four pixels, in a line."""
        return (self.pixels + _PIXELS - 1) // _PIXELS

    @property
    def rows(self) -> int:
        return math.prod(self.shape) * self.groups

    @property
    def depth(self) -> int:
        return self.height * self.channels

    @property
    def transformed_bytes(self) -> int:
        return _POINTS * self.rows * self.depth * _FLOAT_BYTES


def has_lines(left: Tile) -> bool:
    """Whether its last three axes are a window of three taps, which the axis before them slides."""
    (taps, channels), (pixel, _, tap, channel) = left.shape[-2:], left.strides[-4:]
    is_whole = dims.quotient(channels, MAX_LANES) is not None
    return (taps, channel) == (TAPS, 1) and is_whole and tap == pixel and dims.typical(tap) > 0


def lines_in(left: Tile) -> Lines:
    *outer, pixels, height, _, channels = left.shape
    *strides, pixel_stride, height_stride, _, _ = left.strides
    return Lines(
        tuple(outer), tuple(strides), pixels, pixel_stride, height, height_stride, channels
    )


def lines_of(matmul: Matmul, left: Tile, right: Tile) -> Lines | None:
    """None unless this method can do the product, and in less time."""
    is_allowed = matmul.approximate and left.dtype is right.dtype is DType.FP16
    if not is_allowed or len(left.shape) < 4 or right.shape[0] > 1:
        return None
    if not has_lines(left) or matmul.depth != math.prod(left.shape[-3:]):
        return None
    lines = lines_in(left)
    cost = lines.depth * (_POINTS * lines.rows + _WEIGHT_COST) + lines.rows * _OUTPUT_COST
    is_forward = min(right.strides[2], matmul.target.strides[1]) > 0
    is_faster = cost < _WORTHWHILE * matmul.target.shape[1] * matmul.depth
    return lines if is_forward and is_faster else None


@lru_cache(maxsize=1024)
def input_work(cpu: Target, lines: Lines) -> Work:
    """From the left operand to (points, lines..., groups, height, channels)."""
    depth, step, line = lines.depth, lines.pixel_stride, lines.groups * lines.depth
    outer = [line * math.prod(lines.shape[axis + 1 :]) for axis in range(len(lines.shape))]
    sizes = (*lines.shape, lines.height, lines.groups, lines.channels)
    last = (lines.pixels + TAPS - 2) * step
    source = (*lines.strides, lines.height_stride, _PIXELS * step, step, last)
    point = lines.rows * depth
    target = (*outer, lines.channels, depth, point, _POINTS * point)
    form = WinogradForm(_INPUT, DType.FP16, len(sizes), wants_finite=True)
    return Work(winograd_kernel(cpu, form), (*sizes, *source, *target))


def calls(
    cpu: Target,
    lines: Lines,
    matmul: Matmul,
    right: Tile,
    locations: Sequence[Location],
    scratch: PrivateMemory,
) -> Iterator[Call]:
    """`locations`: the transformed input, the right operand, the target, the last prefetch."""
    rows, depth, channels = lines.rows, lines.depth, lines.channels
    _, panel_stride, tap, _ = right.strides
    point, row = depth * PANEL, matmul.target.strides[1]
    weights = scratch.private(_POINTS * point * _FLOAT_BYTES)
    products = scratch.private(_POINTS * rows * PANEL * _FLOAT_BYTES)

    kernel = winograd_kernel(cpu, WinogradForm(_WEIGHT, DType.FP16, 3))
    source = (TAPS * channels * tap, tap, channels * tap, TAPS * channels * tap)
    target = (channels * PANEL, PANEL, point, _POINTS * point)
    prepare = Work(kernel, (lines.height, channels, PANEL, *source, *target))

    strides = (point, 0, PANEL), (rows * PANEL, PANEL)
    sizes = Sizes(_POINTS, rows, depth, PANEL, *strides, depth * _FLOAT_BYTES)
    ahead_bytes = TAPS * point * DType.FP16.size_bytes // _POINTS
    multiply = gemm_work(cpu, DType.FP32, DType.FP32, sizes, ahead_bytes)

    kernel = winograd_kernel(cpu, WinogradForm(_OUTPUT, DType.FP32, 3, matmul.accumulate))
    source = (lines.groups * PANEL, PANEL, rows * PANEL, _POINTS * rows * PANEL)
    target = (lines.pixels * row, _PIXELS * row, row, (lines.pixels - 1) * row)
    finish = Work(kernel, (math.prod(lines.shape), lines.groups, PANEL, *source, *target))

    panel_bytes = panel_stride * DType.FP16.size_bytes
    panels = [after(locations[1], number * panel_bytes) for number in range(right.shape[1])]
    for number, (panel, ahead) in enumerate(zip(panels, [*panels[1:], locations[3]], strict=True)):
        yield Call(prepare, (panel, weights))
        yield Call(multiply, (locations[0], weights, products, ahead, weights))
        yield Call(finish, (products, after(locations[2], number * PANEL * _FLOAT_BYTES)))
