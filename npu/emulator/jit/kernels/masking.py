"""The native kernel that shortens a job of attention by the last keys, if masks hide them all.

It changes no result. The largest query and key bound every score, and a logit is monotonic in its
score, so each logit has bounds. A key is hidden from a row if its logit is certain to be so far
below one of the row's first that its exponential is zero. So nothing is hidden from a row that is
masked throughout. Zero times an infinity is NaN, so the values must be finite too.

Operands: the loop kernel's inputs, then the queries, the keys and the values.
Parameters: the loop kernel's; the depth, the values' columns, and the pitches of those three.
"""

from collections.abc import Callable
from typing import NamedTuple

from npu.emulator.jit.dispatcher import NOTE_SIZES
from npu.emulator.jit.kernels.expression import Expression, LoopForm, Pointers, first_lanes
from npu.emulator.jit.llvm import arithmetic
from npu.emulator.jit.llvm.code import Value
from npu.emulator.jit.llvm.conversions import cast
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import Pointer, words
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.isa.dtypes import DType
from npu.isa.instructions import PANEL

# With fewer rows, finding the bounds costs about as much as the products that it would save.
_LEAST_ROWS = 4
# The bound on a score is widened by this factor, for the rounding of its sum.
_SLACK = 1.125


class MaskingForm(NamedTuple):
    loop: LoopForm  # Of the softmax. Its last axis is the keys'.
    logits: int  # The number of that value.
    key_type: DType
    value_type: DType


@cached_kernel
def masking_kernel(target: Target, form: MaskingForm) -> MachineCode:
    return _Masking(target, form).compile()


class _Masking(Expression):
    def __init__(self, target: Target, form: MaskingForm) -> None:
        super().__init__(target, form.loop, "masking")
        self._masking, self._keys = form, self.sizes[-1]
        self._rows = self.code.word(1)
        for size in self.sizes[:-1]:
            self._rows *= size

    def compile(self) -> MachineCode:
        code, keys = self.code, self._keys
        with code.when((self._rows < _LEAST_ROWS) | (keys <= PANEL)):
            code.return_early(0)
        # Most jobs have nothing to skip, which their last row shows before any bound is known.
        last = self.pointers
        for axis, size in enumerate(self.sizes[:-1]):
            last = self.moved(last, axis, size - 1)
        zero = code.constant(0, DType.FP32, self.lanes)
        with code.when(self._visible(last, zero, keys - 1) >= keys):
            code.return_early(0)

        bound, visible = self._score_bound(), code.variable(PANEL)
        with code.when(~(bound < float("inf"))):
            code.return_early(0)
        self._each_row(
            0,
            self.pointers,
            lambda row: visible.set(self._visible(row, bound.splat(self.lanes), visible.get())),
        )
        words(code.arguments[2])[NOTE_SIZES] = visible.get()
        return code.finish(0)

    def _each_row(self, axis: int, pointers: Pointers, body: Callable[[Pointers], None]) -> None:
        if axis == len(self.sizes) - 1:
            body(pointers)
            return
        moves = self.code.word(0)  # A mask of padding is the same for all rows.
        for strides in self.strides[1:-1]:
            moves |= strides[axis]
        with self.code.count(self.sizes[axis].where(~moves.equals(0), 1)) as index:
            self._each_row(axis + 1, self.moved(pointers, axis, index), body)

    def _visible(self, row: Pointers, bound: Value, least: Value) -> Value:
        """How many keys the row needs, in steps of a vector from the end, or else `least`."""
        code, lanes = self.code, self.lanes
        lowest = arithmetic.apply("min", DType.FP32, self._logits(row, code.word(0), bound))
        anchor, end = arithmetic.reduce_lanes("max", lowest), code.variable(self._keys)
        with code.repeat() as loop:
            loop.leave_if(end.get() <= least)
            logits = self._logits(row, end.get() - lanes, bound)
            low, high = (each - anchor < arithmetic.EXP_VANISHES for each in logits)
            loop.leave_if(~(low & high).in_all_lanes())
            end.set(end.get() - lanes)
        return end.get().intrinsic("smax", least)

    def _logits(self, row: Pointers, key: Value, bound: Value) -> list[Value]:
        """Those of a vector of keys, at the two ends of the scores' range."""
        at, wanted = self.moved(row, len(self.sizes) - 1, key), self._masking.logits

        def at_score(score: Value) -> Value:
            def find(number: int) -> Value | None:
                if 0 < number < len(at) - 1:
                    return self.load(number, at[number])
                return self.scalars.get(number) if number else score

            return self.evaluate(wanted, find)[wanted]

        return [at_score(-bound), at_score(bound)]

    def _score_bound(self) -> Value:
        """NaN if any query, key or value is not finite."""
        form, keys = self._masking, self._keys
        depth, columns, *pitches = self.other_parameters.first(5)
        addresses = (self.addresses + (len(self.pointers) - 1)).first(3)
        types = DType.FP32, form.key_type, form.value_type
        shapes = (self._rows, depth), (depth, keys), (keys, columns)
        query, key, value = (
            self._largest_in(Pointer.to(dtype, address), *shape, pitch)
            for dtype, address, shape, pitch in zip(types, addresses, shapes, pitches, strict=True)
        )
        # The one is for scores that are rounded as FP16's subnormals.
        return query * key * cast(depth, DType.FP32) * _SLACK + 1.0 + value * 0.0

    def _largest_in(self, matrix: Pointer, rows: Value, columns: Value, pitch: Value) -> Value:
        """The largest magnitude. As bits, NaNs are the largest of all."""
        code, lanes = self.code, self.code.target.lanes
        largest = code.variable(code.constant(0, DType.INT32, lanes))

        def take(x: Value) -> None:
            bits = x.intrinsic("fabs").converted("bitcast", DType.INT32)
            largest.set(largest.get().intrinsic("smax", bits))

        whole = columns & -lanes
        with code.count(rows) as row:
            with code.count(whole, lanes) as column:
                take((matrix + row * pitch + column).load(lanes))
            with code.when(whole < columns):
                take(
                    (matrix + row * pitch + whole).load(lanes, first_lanes(columns - whole, lanes))
                )
        return (
            arithmetic.reduce_lanes("max", largest.get()).lane(0).converted("bitcast", DType.FP32)
        )
