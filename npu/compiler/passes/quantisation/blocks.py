"""Rounds a float matrix to codes of 4 or 8 bits, with an FP16 scale for each block of its depth.

The blocks take as many bytes as those of llama.cpp's Q4_0 and Q8_0.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from npu.compiler.ir.constants import lazy_ops
from npu.compiler.ir.constants.lazy import CHUNK_ELEMENTS, Box, Lazy, Tensor
from npu.compiler.ir.constants.narrow import Coded, Narrow, narrow
from npu.isa.dtypes import Array, DType
from npu.isa.encodings import CodeType

BLOCK = 32
_LEVELS = {CodeType.UINT4: (-8, 7), CodeType.INT8: (-127, 127)}
# The levels at which the search tries a block's largest weight. Q4_0 always puts it at -8.
_PEAK_LEVELS = (-8, -7.2, -7.6, -8.4, -8.8)


def quantised(matrix: Tensor, kind: CodeType) -> Narrow:
    """`matrix` is (depth, columns). The scales are found now, and the codes are lazy.

    Raises OverflowError if FP16 cannot hold a scale.
    """
    (depth, columns), (lowest, highest) = matrix.shape, _LEVELS[kind]
    zero = -lowest if kind is CodeType.UINT4 else 0
    scales = np.empty((-(-depth // BLOCK), columns), np.float16)
    for down, across in _chunks(matrix):
        blocks = _in_blocks(matrix[down, across])
        with np.errstate(all="ignore"):
            if kind is CodeType.UINT4:
                found = _least_squares_scales(blocks)
            else:
                found = np.abs(blocks).max(0) / highest
            scales[_numbers(down), across] = found
    if not np.isfinite(scales).all():
        raise OverflowError

    def compute(box: Box) -> Array:
        down, across = box
        numbers = _numbers(down)
        whole = slice(numbers.start * BLOCK, min(numbers.stop * BLOCK, depth))
        steps = _in_blocks(matrix[whole, across])
        steps *= _reciprocal(scales[numbers, across].astype(np.float32))
        levels = np.rint(steps, out=steps).clip(lowest, highest, out=steps).astype(np.int8)
        codes = (levels + zero).view(np.uint8).swapaxes(0, 1).reshape(-1, levels.shape[-1])
        return np.asarray(codes[down.start - whole.start : down.stop - whole.start])

    codes = Lazy(matrix.shape, np.dtype(np.uint8), matrix.strides, compute)
    scale = lazy_ops.converted(Lazy.of(scales), DType.FP32.numpy)
    return narrow(Coded(kind, codes, (BLOCK, 1), scale, zero, quantises_rows=True))


def _least_squares_scales(blocks: Array) -> Array:
    """Round each block in a few ways, fit a scale to each, and keep the one with least error."""
    high, low = blocks.max(0), blocks.min(0)
    peaks = np.where(high > -low, high, low)
    units = blocks * _reciprocal(peaks)
    levels = np.empty_like(units)
    best, most_explained = np.zeros_like(peaks), np.zeros_like(peaks)
    for peak_level in _PEAK_LEVELS:
        np.rint(np.multiply(units, peak_level, out=levels), out=levels)
        levels.clip(*_LEVELS[CodeType.UINT4], out=levels)
        products = np.einsum("ijk,ijk->jk", levels, units)
        fitted = products / np.einsum("ijk,ijk->jk", levels, levels)
        explained = fitted * products  # The error is the block's sum of squares, less this.
        best = np.where(explained > most_explained, fitted, best)
        most_explained = np.fmax(explained, most_explained)
    return np.asarray(best * peaks)


def _reciprocal(x: Array) -> Array:
    """Zero where it would overflow."""
    return np.asarray(1 / np.where(np.abs(x) < np.finfo(np.float32).tiny, np.inf, x))


def _chunks(matrix: Tensor) -> Iterator[tuple[slice, slice]]:
    """Boxes of whole blocks, in the order of its file."""
    depth, columns = matrix.shape
    is_by_column = abs(matrix.strides[0]) < abs(matrix.strides[1])
    width = max(CHUNK_ELEMENTS // depth, 1) if is_by_column else columns
    height = depth if is_by_column else BLOCK * max(CHUNK_ELEMENTS // (BLOCK * columns), 1)
    for top, left in itertools.product(range(0, depth, height), range(0, columns, width)):
        yield slice(top, min(top + height, depth)), slice(left, min(left + width, columns))


def _numbers(down: slice) -> slice:
    return slice(down.start // BLOCK, -(-down.stop // BLOCK))


def _in_blocks(part: Array) -> Array:
    """(depth, columns) -> (BLOCK, blocks, columns): a copy, in which NumPy reduces blocks fast."""
    if len(part) % BLOCK:
        part = np.pad(part, [(0, -len(part) % BLOCK), (0, 0)])
    return part.reshape(-1, BLOCK, part.shape[1]).swapaxes(0, 1).astype(np.float32, order="C")
