"""The native kernel for the VME and for copies: an expression inside a nest of loops.

Operands: the inputs, the target, then scratch for the form's kept rows, padded to whole vectors.
Parameters: the size of each axis; each operand's stride on each axis; the scalars.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from npu.emulator.jit.kernels.expression import Expression, LoopForm, first_lanes
from npu.emulator.jit.llvm import arithmetic
from npu.emulator.jit.llvm.code import Value
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import Pointer
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.isa.dtypes import DType
from npu.isa.functions import reduction_identity
from npu.isa.instructions import Step

# A sum of floats is made in blocks of so many terms. One long chain would gather rounding errors.
_BLOCK_TERMS = 128


@dataclass(frozen=True)
class _Position:
    """Where each operand stands at one point of the nest, and which lanes are real there."""

    pointers: tuple[Pointer, ...]
    mask: Value | None = None
    column: Value | None = None


@cached_kernel
def loop_kernel(target: Target, form: LoopForm) -> MachineCode:
    return _LoopNest(target, form, "loop").compile()


class _LoopNest(Expression):
    def compile(self) -> MachineCode:
        in_row = self.form.in_row
        self._row_axes = [axis for axis in range(len(in_row)) if in_row[axis]]
        self._in_scratch: set[int] = set()
        other_axes = [axis for axis in range(len(in_row)) if not in_row[axis]]
        self._nest(other_axes, _Position(self.pointers), self._row)
        return self.finish()

    def _nest(self, axes: Sequence[int], at: _Position, body: Callable[[_Position], None]) -> None:
        if not axes:
            body(at)
            return
        code, axis, lanes = self.code, axes[0], self.lanes
        size = self.sizes[axis]
        if axis < len(self.sizes) - 1 or lanes == 1:
            with code.count(size) as index:
                moved = replace(at, pointers=self.moved(at.pointers, axis, index))
                self._nest(axes[1:], moved, body)
            return
        whole = size & -lanes
        with code.count(whole, lanes) as index:
            body(_Position(self.along_lanes(at.pointers, index), None, index))
        with code.when(whole < size):
            mask = first_lanes(size - whole, lanes)
            body(_Position(self.along_lanes(at.pointers, whole), mask, whole))

    def _row(self, at: _Position) -> None:
        """One pass over the row for each reduction, and one more if the whole row is stored."""
        known = dict(self.scalars)
        for number, varies in enumerate(self.form.varies):
            if (step := self.form.step(number)) and step.reduces:
                known[number] = self._reduce(step, at, known)
            elif not varies:
                known[number] = self._values(number, at, known)[number]
        last = len(self.form.varies) - 1

        def store(here: _Position) -> None:
            self.store(self._values(last, here, known)[last], here.pointers[-1], here.mask)

        self._nest(self._row_axes if self.form.operands[-1].varies_along_row else [], at, store)

    def _reduce(self, step: Step, at: _Position, known: dict[int, Value]) -> Value:
        identity = reduction_identity(step.function, step.dtype).item()
        total = self.code.variable(self.code.constant(identity, step.dtype, self.lanes))
        (operand,), new = step.operands, set()
        in_blocks = step.function == "add" and step.dtype.kind == "f"
        earlier, count = self.code.variable(total.get()), self.code.variable(0)

        def combine(here: _Position) -> None:
            before, values = total.get(), self._values(operand, here, known)
            after = arithmetic.apply(step.function, step.dtype, [values[operand], before])
            total.set(after if here.mask is None else after.where(here.mask, before))
            if in_blocks:
                count.set(count.get() + 1)
                with self.code.when((count.get() & (_BLOCK_TERMS - 1)).equals(0)):
                    earlier.set(earlier.get() + total.get())
                    total.set(0)
            for number in self.form.kept:
                if number in values and number not in self._in_scratch:
                    self._kept_row(number, here).store(values[number])
                    new.add(number)

        self._nest(self._row_axes, at, combine)
        self._in_scratch |= new
        if in_blocks:
            total.set(earlier.get() + total.get())
        if self.form.in_row[-1]:
            return arithmetic.reduce_lanes(step.function, total.get())
        return total.get()

    def _values(self, wanted: int, at: _Position, known: dict[int, Value]) -> dict[int, Value]:
        def find(number: int) -> Value | None:
            if number in self._in_scratch:
                return self._kept_row(number, at).load(self.lanes)
            if number in known or self.form.step(number):
                return known.get(number)
            return self.load(number, at.pointers[number], at.mask)

        return self.evaluate(wanted, find)

    def _kept_row(self, number: int, at: _Position) -> Pointer:
        assert at.column
        rows = Pointer.to(DType.FP32, self.addresses[len(self.pointers)])
        length = (self.sizes[-1] + (self.lanes - 1)) & -self.lanes
        return rows + length * self.form.kept.index(number) + at.column
