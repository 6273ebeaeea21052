"""A transform of a known length, as contractions on the MME with MTE's transposes between them.

The MME transforms the columns of *slabs*, which are (slabs, points, parts, columns) and each fit an
NPC's L1. The parts are real and imaginary, or real alone. The order of a tensor's axes is spelt
with a letter for each, and `p` is always the parts.
"""

import math
from dataclasses import replace

import numpy as np

from npu.compiler.fourier import factors, tables
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Node, Op
from npu.compiler.ir.primitives import Concat, Constant, Contract, Elementwise, View, fixed
from npu.errors import InputError
from npu.isa.dtypes import Array, DType

# In FP16 every stage rounds and rescales, so it pays to have fewer.
_FP32_RADIX, _FP16_RADIX = 8, 32
# Where the parts are, among the axes of a batch and those of its points.
_INTERLEAVED, _PLANAR = "{}{}p", "{}p{}"
_DIGITS = "0123456789"
_EXPONENT_BITS = 0x7F800000
# What is stored stays under 2 to this power. FP16 ends just short of the next.
_TOP_EXPONENT = 15
# Its gain is still an FP32 number, and that gain's reciprocal a normal one.
_LEAST_PEAK = 2.0**-110


def transform(x: Node, inverse: bool, scale: float, half: bool, origin: str) -> Node:
    """(..., points, 1 or 2) -> (..., points, 2), times `scale`. With `half`, stages are FP16."""
    *outer, length, parts = fixed(x.shape)
    if length > factors.LONGEST:
        raise InputError(
            f"{origin}: a transform may have at most {factors.LONGEST:,} points, not {length:,}; "
            "cut the signal into frames"
        )
    b, sign = _Stages(origin, half), 1 if inverse else -1
    x = b.reshape(x, (math.prod(outer), length, parts))
    if factors.is_smooth(length):
        y = b.smooth(x, _INTERLEAVED, length, sign, scale)
    else:
        y = b.bluestein(x, sign, scale)
    return b.reshape(y, (*outer, length, 2))


class _Stages(Builder):
    def __init__(self, origin: str, half: bool) -> None:
        super().__init__(origin)
        self._half = half

    def emit(self, op: Op, *inputs: Node) -> Node:
        """Nothing is folded, so a table is stored once however it is viewed."""
        moves_halves = isinstance(op, View | Concat) and any(each.half for each in inputs)
        return Node.make(op, inputs, self.origin, moves_halves)

    def bluestein(self, x: Node, sign: int, scale: float) -> Node:
        """Any length, as a convolution with a chirp: two transforms of a longer, smooth one."""
        batch, length, _ = fixed(x.shape)
        padded, chirp = factors.smooth_length(2 * length - 1), tables.chirp(length, sign)
        x = self._permuted_on_read(x, "bnp", "bpn", b=batch, n=length)
        x = self._complex_multiply(x, chirp)
        x = self.smooth(self._padded(x, 2, padded), _PLANAR, padded, -1, 1)
        x = self._complex_multiply(x, tables.chirp_filter(length, padded, sign))
        x = self.slice(self.smooth(x, _PLANAR, padded, 1, scale), 2, 0, length)
        x = self._complex_multiply(x, chirp)
        return self._permuted_on_write(x, "bpn", "bnp", b=batch, n=length)

    def smooth(self, x: Node, layout: str, length: int, sign: int, scale: float) -> Node:
        """A batch of sequences whose length has only small factors."""
        batch, (rows, columns) = fixed(x.shape)[0], factors.four_step_shape(length)
        shape = (2, length) if layout == _PLANAR else (length, 2)
        if columns > 1:
            y = self._four_steps(x, layout, rows, columns, sign, scale)
            return self.reshape(y, (batch, *shape))
        # Each sequence is a column.
        width, order = factors.batch_width(length, batch), layout.format("sw", "n")
        sizes = {"s": (batch + width - 1) // width, "w": width, "n": length}
        x = self._permuted_on_read(self._padded(x, 0, sizes["s"] * width), order, "snpw", **sizes)
        y = self._digit_reversed(self._transform_columns(self._slabs(x, 1), sign, scale))
        y = self._permuted_on_write(y, "snpw", order, **sizes)
        return self.slice(self.reshape(y, (sizes["s"] * width, *shape)), 0, 0, batch)

    def _four_steps(
        self, x: Node, layout: str, rows: int, columns: int, sign: int, scale: float
    ) -> Node:
        """Transform each matrix's columns, twiddle, transpose, and transform its columns again.

        A matrix's rows are `R` slabs of `r`, and its columns `C` slabs of `c`. The first move and
        the last follow the sequences' own order, since those are in DDR.
        """
        c, r = factors.slab_width(rows, columns), factors.slab_width(columns, rows)
        sizes = {"b": fixed(x.shape)[0], "R": rows // r, "r": r, "C": columns // c, "c": c}
        x = self._permuted_on_write(x, layout.format("b", "RrCc"), "bCRrpc", **sizes)
        x = self._transform_columns(self._slabs(x, 2), sign, 1)
        radices = fixed(x.shape)[1:-2]
        twiddles = tables.twiddles(radices, columns, sign).reshape(*radices, -1, c)
        x = self.reshape(x, (sizes["b"], sizes["C"], *radices, 2, c))
        x = self._digit_reversed(self._complex_multiply(x, np.moveaxis(twiddles, -2, 0)), first=2)
        x = self._permuted_on_read(x, "bCRrpc", "bRCcpr", **sizes)
        x = self._transform_columns(self._slabs(x, 2), sign, scale)
        digits = _DIGITS[: x.rank - 3]
        del sizes["C"], sizes["c"]
        sizes.update(zip(digits, fixed(x.shape)[1:-2], strict=True))
        target = layout.format("b", f"{digits[::-1]}Rr")
        return self._permuted_on_read(x, f"bR{digits}pr", target, **sizes)

    def _digit_reversed(self, x: Node, first: int = 1) -> Node:
        """Merge the axes of a frequency's digits, from `first` on, into one in natural order."""
        shape, last = fixed(x.shape), x.rank - 3
        x = self.transpose(x, (*range(first), *range(last, first - 1, -1), last + 1, last + 2))
        return self.reshape(x, (*shape[:first], math.prod(shape[first:-2]), *shape[-2:]))

    def _slabs(self, x: Node, rank: int) -> Node:
        """Merge `rank` axes of slabs, and the axes of points, and put the parts between them."""
        shape = fixed(x.shape)
        merged = (math.prod(shape[:rank]), shape[-2], math.prod(shape[rank:-2]), shape[-1])
        return self.reshape(self.move_axis(x, -2, rank), merged)

    def _transform_columns(self, x: Node, sign: int, scale: float) -> Node:
        """(slabs, parts, points, columns) -> (slabs, digits..., 2, columns)

        Each stage trades the first digit of a point's number for a digit of its frequency.
        The data is the right operand, so each frequency so far has a matrix with its own twiddles,
        and a stage's result lies just as the next one reads it. The least significant digit of
        the frequency comes first, and whatever moves the result next reverses them.
        """
        slabs, parts, length, width = fixed(x.shape)
        radices = factors.radices(length, _FP16_RADIX if self._half else _FP32_RADIX)
        scaling, frequencies = _Scaling(self, slabs, width), np.zeros((), np.int64)
        operand, growth = x, 1
        for number, radix in enumerate(radices, 1):
            if self._half:
                x = scaling.stored(x, operand, growth)
            batch = (slabs, *frequencies.shape)
            matrices = tables.stage_matrices(frequencies, radix, sign)[..., :parts, :]
            if number == len(radices) and not self._half:  # That saves a pass.
                matrices, scale = matrices * scale, 1
            data = matrices.astype(np.float16 if self._half else np.float32)
            left = self.emit(Constant(data.reshape(*batch[1:], radix, 2, -1), DType.FP32))
            frequencies = tables.next_frequencies(frequencies, radix)
            operand = self.reshape(x, (*batch, parts * radix, length // frequencies.size * width))
            x = self.emit(Contract(len(batch)), self.broadcast(left, (slabs, *left.shape)), operand)
            parts, growth = 2, 2 * radix
        x = scaling.restored(x if scale == 1 else self.mul(x, scale))
        return self.reshape(x, (slabs, *radices, 2, width))

    def _complex_multiply(self, z: Node, table: Array) -> Node:
        """(..., parts, columns) times a complex table, element by element."""
        axis = z.rank - 2
        pairs = self.constant(np.stack([table.real, table.imag], -2), DType.FP32)
        product = self.mul(self.slice(z, axis, 0, 1), pairs)
        if z.shape[axis] == 1:
            return product
        turned = self.mul(self.slice(z, axis, 1, 1), self.constant([[-1], [1]], DType.FP32))
        return self.add(product, self.mul(turned, self.reverse(pairs, pairs.rank - 2)))

    def _permuted_on_read(self, x: Node, source: str, target: str, **sizes: int) -> Node:
        """Transpose and then copy, so that the copy is tiled in the `target` order."""
        x = self.transpose(self._with_axes(x, source, sizes), [*map(source.index, target)])
        return self._copied(x)

    def _permuted_on_write(self, x: Node, source: str, target: str, **sizes: int) -> Node:
        """Copy and then transpose, so that the copy is tiled in the `source` order."""
        x = self._copied(self._with_axes(x, source, sizes))
        return self.transpose(x, [*map(source.index, target)])

    def _with_axes(self, x: Node, axes: str, sizes: dict[str, int]) -> Node:
        parts = math.prod(fixed(x.shape)) // math.prod(sizes.values())
        return self.reshape(x, [sizes.get(axis, parts) for axis in axes])

    def _copied(self, x: Node) -> Node:
        """A cast to its own type, which the tiler gives to MTE."""
        return Node.make(Elementwise("cast", x.dtype), (x,), self.origin, x.half)

    def _padded(self, x: Node, axis: int, size: int) -> Node:
        return self.pad_axis(x, axis, 0, size - x.shape[axis], self.constant(0, DType.FP32))


class _Scaling:
    """Block floating point, which keeps FP16 tensors in range: an exponent for each column.

    A tensor's first axis is the slabs, and its last is whole rows of `width` columns.
    Each step's result is multiplied by a power of two before it is stored as FP16. That comes from
    the largest element of the step's operand, so nothing can overflow and little is lost to
    underflow. `_unit` is the accumulated scale: the value that a stored 1 stands for.
    """

    def __init__(self, b: Builder, slabs: int, width: int) -> None:
        self._b, self._slabs, self._width = b, slabs, width
        self._unit: Node | None = None

    def stored(self, result: Node, operand: Node, growth: int) -> Node:
        """`result` is at most `growth` times `operand`."""
        b, rows = self._b, math.prod(fixed(operand.shape)[1:]) // self._width
        columns = b.reshape(operand, (self._slabs, rows, self._width))
        peak = b.apply("max", b.reduce("max", b.apply("abs", columns), [1]), _LEAST_PEAK)
        power = b.bitcast(b.apply("and", b.bitcast(peak, DType.INT32), _EXPONENT_BITS), DType.FP32)
        step = b.mul(power, 2.0 ** ((growth - 1).bit_length() + 1 - _TOP_EXPONENT))
        self._unit = step if self._unit is None else b.mul(self._unit, step)
        return replace(b.mul(result, self._spread(b.div(1, step), result)), half=True)

    def restored(self, x: Node) -> Node:
        """The values that `x` stands for, in FP32."""
        return x if self._unit is None else self._b.mul(x, self._spread(self._unit, x))

    def _spread(self, factors: Node, x: Node) -> Node:
        """The factor of each column, shaped to broadcast to `x`."""
        last = fixed(x.shape)[-1]
        wide = self._b.broadcast(factors, (self._slabs, last // self._width, self._width))
        return self._b.reshape(wide, (self._slabs, *[1] * (x.rank - 2), last))
