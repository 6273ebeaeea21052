"""What the VME's native kernels have in common: their forms, arguments, steps and stores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from npu.emulator.jit.dispatcher import NOTE_CLIPPED
from npu.emulator.jit.llvm import arithmetic
from npu.emulator.jit.llvm.code import Code, Operand, Value
from npu.emulator.jit.llvm.conversions import cast
from npu.emulator.jit.llvm.pointers import Pointer, words
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.isa.dtypes import DType
from npu.isa.instructions import Step, ends_in_saturate, varies_along_row
from npu.isa.status import Status

# Adding this to the bits of magnitudes keeps finite ones in order, and makes the others negative.
_PAST_INFINITY = 1 << 23
_ROUNDS_TO_FP16_INFINITY = 0x477FF000  # The bits of 65520.

Pointers = tuple[Pointer, ...]


@dataclass(frozen=True)
class OperandForm:
    dtype: DType
    varies_along_row: bool
    varies_along_last_axis: bool

    @classmethod
    def of(cls, dtype: DType, strides: Sequence[int], in_row: Sequence[bool]) -> "OperandForm":
        return cls(dtype, any(compress(strides, in_row)), strides[-1] != 0)


@dataclass(frozen=True)
class LoopForm:
    """All that a loop kernel is specialised on. Sizes, strides and scalars come at run time.

    Values are numbered as in a `Vector`. The last operand is the target.
    """

    operands: tuple[OperandForm, ...]
    scalars: tuple[DType, ...]
    steps: tuple[Step, ...]
    in_row: tuple[bool, ...]  # For each axis.
    contiguous: bool  # Every stride on the last axis is zero or one, so vectors can run along it.
    interleaved: int = 1  # How many vectors it computes side by side, as one.

    @property
    def first_step(self) -> int:
        return len(self.operands) - 1 + len(self.scalars)

    def step(self, number: int) -> Step | None:
        return self.steps[number - self.first_step] if number >= self.first_step else None

    @cached_property
    def varies(self) -> list[bool]:
        """For each value, whether it does along a row."""
        leaves = [each.varies_along_row for each in self.operands[:-1]]
        return varies_along_row(leaves + [False] * len(self.scalars), self.steps)

    @cached_property
    def kept(self) -> list[int]:
        """The values that one pass over a row leaves for a later one, as a softmax's exponentials.

        Each has a row of FP32 in scratch.
        """
        if not self.contiguous or self.in_row != (*[False] * (len(self.in_row) - 1), True):
            return []
        roots = [step.operands[0] for step in self.steps if step.reduces]
        computed_in: dict[int, int] = {}
        kept = set()
        for turn, root in enumerate([*roots, len(self.varies) - 1]):
            pending = [root]
            while pending:
                number = pending.pop()
                step = self.step(number)
                if step is None or not self.varies[number] or computed_in.get(number) == turn:
                    continue
                if number in computed_in and step.dtype is DType.FP32:
                    kept.add(number)
                else:
                    computed_in[number] = turn
                    pending += step.operands
        return sorted(kept)


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask of so many."""
    numbers = count.code.constant(list(range(lanes)), DType.INT32, lanes)
    return numbers < cast(count, DType.INT32).splat(lanes)


class Expression:
    """A native kernel under construction. A subclass adds the loops."""

    def __init__(self, target: Target, form: LoopForm, name: str) -> None:
        self.form = form
        self.code = code = Code(target, name, 3)
        self.lanes = target.lanes * form.interleaved if form.contiguous else 1
        self.addresses, parameters = words(code.arguments[0]), words(code.arguments[1])
        rank, count = len(form.in_row), len(form.operands)
        self.pointers = tuple(
            Pointer.to(each.dtype, self.addresses[i]) for i, each in enumerate(form.operands)
        )
        self.sizes = parameters.first(rank)
        self.strides = [(parameters + rank * (1 + i)).first(rank) for i in range(count)]
        scalars = parameters + rank * (1 + count)
        self.other_parameters = scalars + len(form.scalars)
        self.scalars = {
            count - 1 + i: Pointer.to(dtype, (scalars + i).address).load().splat(self.lanes)
            for i, dtype in enumerate(form.scalars)
        }
        self._largest = code.variable(code.constant(0, DType.INT32, self.lanes))
        self._clipped = code.variable(code.constant(0, DType.INT32, self.lanes))
        # A last step that saturates is left to `store`, which knows the lanes that count.
        self._saturates = ends_in_saturate(form.steps)

    def finish(self) -> MachineCode:
        if self._saturates:
            notes = words(self.code.arguments[2])
            clipped = arithmetic.reduce_lanes("add", self._clipped.get()).lane(0)
            notes[NOTE_CLIPPED] = notes[NOTE_CLIPPED] + cast(clipped, DType.INT64)
        largest = arithmetic.reduce_lanes("max", self._largest.get()).lane(0)
        overflowed = largest >= _ROUNDS_TO_FP16_INFINITY + _PAST_INFINITY
        return self.code.finish(cast(overflowed, DType.INT64) * int(Status.OVERFLOW))

    def moved(self, pointers: Pointers, axis: int, index: Operand) -> Pointers:
        pairs = zip(pointers, self.strides, strict=True)
        return tuple(pointer + strides[axis] * index for pointer, strides in pairs)

    def along_lanes(self, pointers: Pointers, index: Value) -> Pointers:
        pairs = zip(pointers, self.form.operands, strict=True)
        return tuple(each + index if form.varies_along_last_axis else each for each, form in pairs)

    def evaluate(self, wanted: int, find: Callable[[int], Value | None]) -> dict[int, Value]:
        """That value, and those that went into it. It computes what `find` does not give."""
        values: dict[int, Value] = {}

        def value(number: int) -> Value:
            if number not in values:
                values[number] = find(number) or computed(number)
            return values[number]

        def computed(number: int) -> Value:
            function, dtype, operands, _ = self.form.steps[number - self.form.first_step]
            if self._saturates and number == len(self.form.varies) - 1:
                return value(operands[0])
            return arithmetic.apply(function, dtype, [*map(value, operands)])

        value(wanted)
        return values

    def load(self, number: int, pointer: Pointer, mask: Value | None = None) -> Value:
        if self.form.operands[number].varies_along_last_axis:
            return pointer.load(self.lanes, mask)
        return pointer.load().splat(self.lanes)

    def store(self, value: Value, pointer: Pointer, mask: Value | None = None) -> None:
        if self._saturates:
            self._count_clipping(value, pointer.dtype, mask)
            value = cast(value, pointer.dtype)
        if self.form.operands[-1].varies_along_last_axis:
            pointer.store(value, mask)
        else:
            pointer.store(value.lane(0))
        if pointer.dtype is DType.FP16:
            size = value.intrinsic("fabs").converted("bitcast", DType.INT32) + _PAST_INFINITY
            size = size if mask is None else size.where(mask, 0)
            self._largest.set(self._largest.get().intrinsic("smax", size))

    def _count_clipping(self, value: Value, dtype: DType, mask: Value | None) -> None:
        limits = np.iinfo(dtype.numpy)
        if not self.form.operands[-1].varies_along_last_axis:
            mask = first_lanes(self.code.word(1), self.lanes)
        is_clipped = (value < limits.min) | (value > limits.max)
        is_clipped = is_clipped if mask is None else is_clipped & mask
        self._clipped.set(self._clipped.get() + cast(is_clipped, DType.INT32))
