"""The reference interpreter: follows every instruction literally, and so defines each one."""

import numpy as np

from npu.isa import functions
from npu.isa.dtypes import Array, DType
from npu.isa.instructions import Copy, Gather, Instruction, Matmul, Vector
from npu.isa.memory import Memory
from npu.isa.program import Program
from npu.isa.status import Outcome, Status, StatusWord
from npu.isa.verifier import verify


class ReferenceExecutor:
    def __init__(self, program: Program) -> None:
        verify(program)
        self._program = program

    def run(self, memory: Memory, word: StatusWord, team: object = None) -> Outcome:
        """Always on the caller's thread alone, whatever `team` offers."""
        for phase in self._program.phases:
            # The verifier has shown that the order of a phase's lists cannot matter.
            for owner in phase.lists:
                for instruction in owner.instructions:
                    if word.status:
                        return Outcome(word.status)
                    if outcome := _execute(instruction, memory, owner.npc):
                        return outcome
        return Outcome()


def _execute(instruction: Instruction, memory: Memory, npc: int | None) -> Outcome | None:
    target, *operands = (
        tile.array(memory.of(tile.space, npc)) for tile in (instruction.target, *instruction.reads)
    )
    # Padding columns hold whatever was there before, NaN included.
    with np.errstate(all="ignore"):
        match instruction:
            case Copy():
                target[...] = operands[0]
            case Gather():
                table, indices = operands
                bad = indices[(indices < -len(table)) | (indices >= len(table))]
                if bad.size:
                    return Outcome(Status.BAD_INDEX, instruction.origin, int(bad[0]), len(table))
                target[...] = table[indices]
            case Matmul():
                product = _matmul(*operands)
                target[...] = target + product if instruction.accumulate else product
            case Vector():
                result = _evaluate(instruction, operands)
                target[...] = result
                if target.dtype == np.float16 and (np.isinf(target) & np.isfinite(result)).any():
                    return Outcome(Status.OVERFLOW, instruction.origin)
    return None


def _matmul(left: Array, right: Array) -> Array:
    batch, _, depth, _ = right.shape
    columns = right.transpose(0, 2, 1, 3).astype(np.float32).reshape(batch, depth, -1)
    return left.astype(np.float32).reshape(batch, -1, depth) @ columns


def _evaluate(vector: Vector, inputs: list[Array]) -> Array:
    values = [_load(each) for each in inputs] + [scalar.value for scalar in vector.scalars]
    for step in vector.steps:
        operands = [values[each] for each in step.operands]
        if step.reduces:
            rows = np.broadcast_to(operands[0], vector.shape)
            values.append(functions.reduce(step.function, rows, vector.row_axes))
        else:
            values.append(_load(functions.apply(step.function, step.dtype, operands)))
    return values[-1]


def _load(array: Array) -> Array:
    """As a register holds it: FP16 widened, and any byte but zero true."""
    if array.dtype == np.bool_:
        return np.asarray(array.view(np.uint8) != 0)
    return array.astype(DType.of(array).in_registers.numpy, copy=False)
