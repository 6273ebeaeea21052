"""Narrow constants: FP32 tensors that remember the codes of 2 to 16 bits that they are made of.

To every pass, such a constant is a lazy tensor like another, and arithmetic on it folds to plain
floats. Views keep the codes, so that a product or a gather can have them stored as they are.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from npu.compiler.ir.constants import lazy_ops
from npu.compiler.ir.constants.lazy import Box, Lazy, Tensor, chunks, sample
from npu.isa.dtypes import Array, DType
from npu.isa.encodings import CodeType, levels_of
from npu.isa.tile import Shape, dense_strides

_FP32, _BYTE = np.dtype(np.float32), np.dtype(np.uint8)
# By `ml_dtypes`' name: the code type with the same bits, and the scale that makes it the same.
_FLOATS = {
    "bfloat16": (CodeType.BF16, 1),
    "float8_e4m3fn": (CodeType.E4M3, 1),
    "float8_e4m3fnuz": (CodeType.E4M3, 0.5),
    "float8_e5m2": (CodeType.E5M2, 1),
    "float8_e5m2fnuz": (CodeType.E5M2, 0.5),
    "float4_e2m1fn": (CodeType.E2M1, 1),
}
# The narrowest first, each with the range of its values, and what is added to make their levels.
_INTEGERS = (
    (CodeType.UINT2, range(4), 0),
    (CodeType.UINT2, range(-2, 2), 2),
    (CodeType.UINT4, range(16), 0),
    (CodeType.UINT4, range(-8, 8), 8),
)


class Coded(NamedTuple):
    """(level(codes) - zero) * scale. `codes` has an element for each code.

    `scale` and `zero` are FP32, with an element for each box of `blocks`, or else are one number.
    `quantises_rows` allows a product with this tensor to round its other operand to INT8.
    """

    kind: CodeType
    codes: Tensor
    blocks: Shape
    scale: Tensor | float = 1
    zero: Tensor | float = 0
    quantises_rows: bool = False

    @property
    def grid(self) -> Shape:
        """The shape of its parameters."""
        return tuple(-(-n // block) for n, block in zip(self.codes.shape, self.blocks, strict=True))

    def spread(self, parameter: Tensor | float, box: Sequence[range]) -> Array:
        """A parameter at these positions of the codes. Axes along which it is constant are 1."""
        if isinstance(parameter, int | float):
            return np.full((1,) * len(box), parameter, _FP32)
        pairs = list(zip(box, self.blocks, strict=True))
        values = parameter[tuple(slice(x[0] // n, x[-1] // n + 1) for x, n in pairs)]
        for axis, (own, block) in enumerate(pairs):
            if values.shape[axis] > 1 and own.step != block:
                numbers = np.arange(own.start, own.stop, own.step) // block
                values = values.take(numbers - numbers[0], axis)
        return np.asarray(values)

    def viewed(self, codes: Tensor, blocks: Shape, view: Callable[[Tensor], Tensor]) -> "Narrow":
        """With these codes and blocks, and `view` applied to the parameters."""
        scale, zero = (x if isinstance(x, int | float) else view(x) for x in self[3:5])
        return narrow(self._replace(codes=codes, blocks=blocks, scale=scale, zero=zero))


@dataclass(eq=False)
class Narrow(Lazy):
    coded: Coded = field(kw_only=True)


def narrow(x: Coded) -> Narrow:
    def compute(box: Box) -> Array:
        ranges = [range(each.start, each.stop) for each in box]
        with np.errstate(all="ignore"):
            centred = levels_of(x.kind)[x.codes[box]] - x.spread(x.zero, ranges)
            return np.asarray(centred * x.spread(x.scale, ranges))

    depth = 1 + (x.codes.depth if isinstance(x.codes, Lazy) else 0)
    return Narrow(x.codes.shape, _FP32, x.codes.strides, compute, depth, coded=x)


def narrow_floats(x: Tensor) -> Tensor:
    """The FP32 tensor for one whose type is a BF16, FP8 or FP4 of `ml_dtypes`."""
    if not isinstance(x, Lazy) or x.dtype.name not in _FLOATS:
        return lazy_ops.converted(x, _FP32)
    kind, scale = _FLOATS[x.dtype.name]
    carrier = kind.carrier.numpy
    codes = lazy_ops.mapped(lambda each: each.view(carrier), carrier, x)
    if kind.bits == 8:  # The formats disagree on which codes are NaN or infinite.
        values = np.arange(256, dtype=carrier).view(x.dtype).astype(_FP32)
        with np.errstate(invalid="ignore"):
            differs = values != levels_of(kind) * scale
        if any(differs[each].any() for each in chunks(codes)):
            return lazy_ops.converted(x, _FP32)
    return narrow(Coded(kind, codes, x.shape, scale))


def coded_values(values: Tensor) -> Coded | None:
    """Bytes in the fewest bits that hold them, or the codes of narrow floats that have no scale."""
    if isinstance(values, Narrow):
        is_plain = all(isinstance(each, int | float) for each in values.coded[3:5])
        return values.coded if is_plain else None
    if values.dtype.kind not in "iu" or values.dtype.itemsize > 1 or not values.size:
        return None
    fitting = list(_INTEGERS)
    for each in chunks(values):
        low, high = int(each.min()), int(each.max())
        if not (fitting := [x for x in fitting if low in x[1] and high in x[1]]):
            break
    kind, _, offset = fitting[0] if fitting else (CodeType.INT8, 0, -128 * (values.dtype == _BYTE))
    codes = lazy_ops.mapped(lambda x: x.view(_BYTE) + np.uint8(offset % 256), _BYTE, values)
    return Coded(kind, codes, values.shape, zero=offset)


def scaled(x: Coded, blocks: Shape, scale: Tensor, zero: Tensor | float = 0) -> Narrow:
    """(x - zero) * scale, for an `x` whose own parameters are numbers.

    The parameters broadcast to an element for each box of `blocks`.
    """
    grid, own_scale, own_zero = x._replace(blocks=blocks).grid, x.scale, x.zero
    assert isinstance(own_scale, int | float)
    assert isinstance(own_zero, int | float)

    def adjusted(given: Tensor | float, change: Callable[[Any], Any]) -> Tensor | float:
        if isinstance(given, int | float):
            return float(change(given))
        first = sample(given).flat[0]
        if all((each == first).all() for each in chunks(given)):
            return float(change(np.float32(first)))
        full = np.broadcast_to(np.float32(0), grid)
        return lazy_ops.mapped(lambda a, b: change(a.astype(_FP32) + b), _FP32, given, full)

    new_scale = adjusted(scale, lambda each: each * own_scale)
    new_zero = adjusted(zero, lambda each: each / own_scale + own_zero)
    return narrow(x._replace(blocks=blocks, scale=new_scale, zero=new_zero))


def narrowest(parameter: Tensor | float, *types: DType) -> DType:
    """The first of these types that holds all its values, or else FP32."""
    values = np.array([parameter], _FP32) if isinstance(parameter, int | float) else parameter

    def holds(dtype: DType) -> bool:
        with np.errstate(all="ignore"):
            return all(np.array_equal(x.astype(dtype.numpy), x) for x in chunks(values))

    return next(filter(holds, types), DType.FP32)


def transposed(x: Coded, order: Sequence[int]) -> Narrow:
    codes, blocks = lazy_ops.transposed(x.codes, order), tuple(x.blocks[axis] for axis in order)
    return x.viewed(codes, blocks, lambda each: lazy_ops.transposed(each, order))


def sliced(x: Coded, axis: int, positions: range) -> Narrow | None:
    """None if it would start inside a block."""
    block, count = x.blocks[axis], len(positions)
    if x.grid[axis] == 1:
        block, numbers = count, range(1)
    elif block == 1:
        numbers = positions
    elif positions.step == 1 and positions.start % block == 0:
        numbers = range(positions.start // block, positions[-1] // block + 1)
    else:
        return None
    blocks = (*x.blocks[:axis], block, *x.blocks[axis + 1 :])
    codes = lazy_ops.sliced(x.codes, axis, positions)
    return x.viewed(codes, blocks, lambda each: lazy_ops.sliced(each, axis, numbers))


def reshaped(x: Coded, shape: Shape) -> Narrow | None:
    """None unless the elements that share parameters are still boxes."""
    if (blocks := _blocks_after(x, shape)) is None:
        return None
    codes = lazy_ops.reshaped(x.codes, shape)
    grid = x._replace(codes=codes, blocks=blocks).grid
    if math.prod(grid) != math.prod(x.grid):
        return None
    return x.viewed(codes, blocks, lambda each: lazy_ops.reshaped(each, grid))


def _blocks_after(x: Coded, shape: Shape) -> Shape | None:
    old = x.codes.shape
    if [n for n in old if n > 1] == [n for n in shape if n > 1]:
        kept = (block for block, n in zip(x.blocks, old, strict=True) if n > 1)
        return tuple(next(kept) if n > 1 else 1 for n in shape)
    # The ranges of strides over which the parameters vary, in the flattened tensor.
    spans: list[tuple[int, int]] = []
    for size, block, stride in zip(old, x.blocks, dense_strides(old), strict=True):
        if block < size:
            if size % block:
                return None
            high = spans.pop()[1] if spans and spans[-1][0] == stride * size else stride * size
            spans.append((stride * block, high))
    blocks = []
    for size, stride in zip(shape, dense_strides(shape), strict=True):
        end = stride * size
        met = [(max(low, stride), high) for low, high in spans if low < end and stride < high]
        if not met or size == 1:
            blocks.append(size)
            continue
        (low, high), *others = met
        if others or low % stride or end % low or high % end:
            return None
        blocks.append(low // stride)
    return tuple(blocks)
