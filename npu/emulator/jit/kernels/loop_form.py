"""All that a loop kernel is specialised on. Sizes, strides and scalars come at run time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

from npu.isa.dtypes import DType
from npu.isa.instructions import Step, varies_along_row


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
    """Values are numbered as in a `Vector`. The last operand is the target."""

    operands: tuple[OperandForm, ...]
    scalars: tuple[DType, ...]
    steps: tuple[Step, ...]
    in_row: tuple[bool, ...]  # For each axis.
    contiguous: bool  # Every stride on the last axis is zero or one, so vectors can run along it.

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
