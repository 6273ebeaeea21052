"""Operations: a program's instructions in the mutable form that the JIT rewrites."""

from dataclasses import dataclass

from npu.isa.instructions import Instruction
from npu.isa.program import Program
from npu.isa.tile import Tile


@dataclass(slots=True, eq=False)
class Operation:
    """An instruction, where it stands in the program, and the tiles that replace its own."""

    instruction: Instruction
    position: int
    phase: int
    owner: str
    npc: int | None
    reads: tuple[Tile, ...]
    target: Tile
    needed: bool = True


def operations_of(program: Program) -> list[Operation]:
    found: list[Operation] = []
    for number, phase in enumerate(program.phases):
        for owner, npc, instructions in phase.lists:
            found += [
                Operation(each, position, number, owner, npc, each.reads, each.target)
                for position, each in enumerate(instructions, len(found))
            ]
    return found
