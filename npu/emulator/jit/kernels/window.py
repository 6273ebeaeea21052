"""The native kernel for a reduction over small windows: a depthwise convolution, or a pool.

The loop kernel would load and widen each pixel and each weight for every use, and widening is the
costliest part. This one does several neighbouring windows at once, which share those loads.

Its axes are (..., pixels, window's height, window's width, channels). The last block of pixels, and
the last vector of channels, step back to end at the edge, so some results are stored twice.
Operands and parameters: as the loop kernel's. It declines sizes that do not fill a block.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from npu.emulator.jit.dispatcher import DECLINED
from npu.emulator.jit.kernels.expression import Expression, LoopForm, Pointers
from npu.emulator.jit.llvm import arithmetic
from npu.emulator.jit.llvm.code import Value
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.tile import Shape

_PIXELS, _HEIGHT, _WIDTH = -4, -3, -2
# Their sums, a line of weights and a few pixels fit sixteen registers.
_BLOCK_PIXELS = 7
# The code is unrolled, so this bounds its length and the time to compile it.
_MAX_BLOCK_STEPS = 500


class WindowForm(NamedTuple):
    loop: LoopForm
    height: int
    width: int
    pixels: int  # In a block.
    # For each input, by how many of its columns a window moves on, if that is a whole number.
    slides: tuple[int | None, ...]


def window_form(
    cpu: Target, loop: LoopForm, sizes: Shape, strides: Sequence[Sequence[int]]
) -> WindowForm | None:
    """None unless this kernel suits the expression."""
    reductions = [step for step in loop.steps if step.reduces]
    is_window = loop.in_row == (*[False] * (len(sizes) - 4), False, True, True, False)
    is_wide = loop.contiguous and dims.may_reach(sizes[-1], cpu.lanes)
    if not (is_window and is_wide and len(reductions) == 1):
        return None
    height, width = sizes[_HEIGHT], sizes[_WIDTH]
    if dims.symbols(height * width):
        return None
    varying = sum(loop.varies[loop.first_step :])
    steps = height * width * (varying + 1) + len(loop.steps) - varying
    pixels = min(_BLOCK_PIXELS, _MAX_BLOCK_STEPS // steps)
    if not dims.symbols(sizes[_PIXELS]):
        pixels = min(pixels, sizes[_PIXELS])
    if pixels < 2 or loop.operands[-1].varies_along_row:
        return None
    slides = tuple(_slide(each[_PIXELS], each[_WIDTH], width) for each in strides[:-1])
    return WindowForm(loop, height, width, pixels, slides)


def _slide(pixel_stride: int, column_stride: int, width: int) -> int | None:
    return next((n for n in range(width) if pixel_stride == n * column_stride), None)


@cached_kernel
def window_kernel(target: Target, form: WindowForm) -> MachineCode:
    return _Windows(target, form).compile()


class _Windows(Expression):
    def __init__(self, target: Target, form: WindowForm) -> None:
        super().__init__(target, form.loop, "window")
        self._window = form

    def compile(self) -> MachineCode:
        with self.code.when(
            (self.sizes[_PIXELS] < self._window.pixels) | (self.sizes[-1] < self.lanes)
        ):
            self.code.return_early(DECLINED)
        self._nest(0, self.pointers)
        return self.finish()

    def _nest(self, axis: int, pointers: Pointers) -> None:
        code, sizes, block = self.code, self.sizes, self._window.pixels
        if axis < len(sizes) + _PIXELS:
            with code.count(sizes[axis]) as index:
                self._nest(axis + 1, self.moved(pointers, axis, index))
            return
        with code.count(sizes[axis], block) as pixel, code.count(sizes[-1], self.lanes) as channel:
            pointers = self.moved(pointers, axis, pixel.intrinsic("smin", sizes[axis] - block))
            channel = channel.intrinsic("smin", sizes[-1] - self.lanes)
            self._block(self.along_lanes(pointers, channel))

    def _block(self, pointers: Pointers) -> None:
        form, window = self.form, self._window
        place, reduction = next(x for x in enumerate(form.steps, form.first_step) if x[1].reduces)
        (operand,), last = reduction.operands, len(form.varies) - 1
        totals: dict[int, Value] = {}
        term, factors = form.step(operand), None  # A sum of products is fused, as in the GEMM.
        if term and (reduction.function, term.function, term.dtype) == ("add", "mul", DType.FP32):
            factors = term.operands

        @cache
        def loaded(number: int, pixel: int, line: int, column: int) -> Value:
            strides = self.strides[number]
            offset = strides[_PIXELS] * pixel + strides[_HEIGHT] * line + strides[_WIDTH] * column
            return self.load(number, pointers[number] + offset)

        def find(pixel: int, line: int, column: int, number: int) -> Value | None:
            if number >= len(window.slides):
                return totals[pixel] if number == place else self.scalars.get(number)
            if (slide := window.slides[number]) is None:
                return loaded(number, pixel, line, column)
            if not form.operands[number].varies_along_row:
                return loaded(number, 0, 0, 0)
            return loaded(number, 0, line, column + pixel * slide)

        for line, pixel, column in product(
            *map(range, (window.height, window.pixels, window.width))
        ):
            values = self.evaluate(operand, partial(find, pixel, line, column))
            value = values[operand]
            if pixel in totals and factors:
                value = values[factors[0]].multiply_add(values[factors[1]], totals[pixel])
            elif pixel in totals:
                pair = [value, totals[pixel]]
                value = arithmetic.apply(reduction.function, reduction.dtype, pair)
            totals[pixel] = value
        for pixel in range(window.pixels):
            result = self.evaluate(last, partial(find, pixel, 0, 0))[last]
            self.store(result, pointers[-1] + self.strides[-1][_PIXELS] * pixel)
