"""The reference interpreter: follows every instruction literally, and so defines each one."""

from typing import NamedTuple

import numpy as np

from npu.isa import functions
from npu.isa.dtypes import Array, DType
from npu.isa.encodings import quantised_rows
from npu.isa.instructions import PANEL, Copy, Gather, Instruction, Matmul, Scatter, Vector
from npu.isa.memory import Bound, Memory
from npu.isa.program import InstructionList, Program
from npu.isa.status import LaunchResult, Status, StatusWord
from npu.isa.verification.verifier import verify


class ReferenceExecutor:
    is_zero_copy = False

    def __init__(self, program: Program) -> None:
        verify(program)
        self._program = program

    def run(
        self, memory: Memory, word: StatusWord, team: object = None, bound: Bound | None = None
    ) -> LaunchResult:
        """Always on the caller's thread alone. What is `bound` is copied to DDR and back."""
        with memory.copying(self._program, bound):
            return self._interpret(memory, word)

    def _interpret(self, memory: Memory, word: StatusWord) -> LaunchResult:
        stepper = Stepper(self._program, memory)
        while stepper.waiting:
            if word.status:
                return LaunchResult(word.status)
            if outcome := stepper.step(next(iter(stepper.waiting))):
                return outcome
        return LaunchResult(clipped=stepper.clipped)


class Place(NamedTuple):
    """A program counter: where an instruction is in its program."""

    phase: int
    owner: InstructionList
    position: int

    @property
    def instruction(self) -> Instruction:
        return self.owner.instructions[self.position]

    def __str__(self) -> str:
        return f"{self.phase}/{self.owner.name}/{self.position}"


class Stepper:
    """One launch of a verified program, an instruction at a time.

    `waiting` has, by name, the next instruction of each list that has not reached the barrier, and
    is empty at the program's end. The verifier has shown that their order cannot matter.
    """

    def __init__(self, program: Program, memory: Memory) -> None:
        memory.check_holds(program)
        self.memory = memory
        self.clipped = 0
        self.waiting: dict[str, Place] = {}
        self._phases = enumerate(program.phases)
        self._pass_barriers()

    def step(self, name: str) -> LaunchResult | None:
        """Execute the next instruction of that list. Gives an outcome if that ends the launch."""
        phase, owner, position = self.waiting[name]
        outcome = _execute(owner.instructions[position], self.memory, owner.npc)
        self.clipped += outcome.clipped
        if position + 1 < len(owner.instructions):
            self.waiting[name] = Place(phase, owner, position + 1)
        else:
            del self.waiting[name]
            self._pass_barriers()
        return None if outcome.status is Status.OK else outcome

    def _pass_barriers(self) -> None:
        while not self.waiting and (following := next(self._phases, None)):
            number, phase = following
            self.waiting = {owner.name: Place(number, owner, 0) for owner in phase.lists}


def _execute(instruction: Instruction, memory: Memory, npc: int | None) -> LaunchResult:
    target, *operands = (
        tile.array(memory.of(tile.space, npc)) for tile in (instruction.target, *instruction.reads)
    )
    if isinstance(instruction, Gather | Scatter):
        bad = functions.first_bad_index(operands[1], instruction.allowed)
        if bad is not None:
            return LaunchResult(Status.BAD_INDEX, instruction.origin, bad, instruction.allowed)
    # Padding columns hold whatever was there before, NaN included.
    with np.errstate(all="ignore"):
        match instruction:
            case Copy():
                target[...] = operands[0]
            case Gather():
                table, indices = operands
                target[...] = table[indices]
            case Scatter():
                updates, indices = operands
                functions.scatter(target, indices, updates, instruction.reduction)
            case Matmul():
                product = _matmul(instruction, *operands)
                target[...] = target + product if instruction.accumulate else product
            case Vector():
                values = _evaluate(instruction, operands)
                target[...] = result = values[-1]
                if target.dtype == np.float16 and (np.isinf(target) & np.isfinite(result)).any():
                    return LaunchResult(Status.OVERFLOW, instruction.origin)
                if instruction.counts_clipping:
                    last = instruction.steps[-1]
                    clipped = functions.is_clipped(values[last.operands[0]], last.dtype)
                    return LaunchResult(clipped=int(np.broadcast_to(clipped, target.shape).sum()))
    return LaunchResult()


def _matmul(matmul: Matmul, left: Array, right: Array) -> Array:
    batch, panels, words, _ = right.shape
    if encoding := matmul.encoding:
        right = encoding.widened(right).swapaxes(-1, -2)
    by_depth = right.reshape(batch, panels, words, PANEL, -1).transpose(0, 2, 4, 1, 3)
    columns = by_depth.reshape(batch, -1, panels * PANEL)[:, matmul.lead :][:, : matmul.depth]
    rows = left.reshape(batch, -1, matmul.depth)
    if encoding and encoding.quantises_rows:
        blocks = np.zeros((*rows.shape[:2], words * encoding.depth), np.float32)
        inside = np.s_[..., matmul.lead : matmul.lead + matmul.depth]
        blocks[inside] = rows
        rows = quantised_rows(blocks.reshape(-1, encoding.depth)).reshape(blocks.shape)[inside]
    if matmul.target.dtype is DType.FP32:
        return rows.astype(np.float32) @ columns.astype(np.float32)
    # Doubles hold these sums exactly, and NumPy multiplies them far faster than integers.
    sums: Array = rows.astype(np.float64) @ columns.astype(np.float64)
    return sums.astype(np.int64).astype(np.int32)


def _evaluate(vector: Vector, inputs: list[Array]) -> list[Array]:
    values = [_load(each) for each in inputs] + [scalar.value for scalar in vector.scalars]
    for step in vector.steps:
        operands = [values[each] for each in step.operands]
        if step.reduces:
            rows = np.broadcast_to(operands[0], vector.shape)
            values.append(functions.reduce(step.function, rows, vector.row_axes))
        else:
            values.append(_load(functions.apply(step.function, step.dtype, operands)))
    return values


def _load(array: Array) -> Array:
    """As a register holds it: FP16 widened, and any byte but zero true."""
    if array.dtype == np.bool_:
        return np.asarray(array.view(np.uint8) != 0)
    return array.astype(DType.of(array).in_registers.numpy, copy=False)
