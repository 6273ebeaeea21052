"""A call of a native kernel: the kernel, its parameters, its operands and its predicate."""

from typing import NamedTuple

from npu.emulator.jit.dispatcher import MEMORIES
from npu.emulator.jit.llvm.target import MachineCode
from npu.isa.program import Program
from npu.isa.tile import NPC_SPACES, Tile

Location = tuple[int, int]  # A memory's number, and an offset in it.


class Work(NamedTuple):
    """A native kernel and its parameters: all of a call that does not depend on addresses."""

    kernel: MachineCode
    parameters: tuple[int, ...]
    scratch_bytes: int = 0  # If there are any, they are its last operand.
    # For sizes that are formulas: what to call instead if the kernel finds them too small.
    fallback: "Work | None" = None


class Predicate(NamedTuple):
    """When a call is made, and what it sets: masks of a thread's flags. See `dispatcher`."""

    unless: int = 0
    needs: int = 0
    sets: int = 0


class Call(NamedTuple):
    work: Work
    operands: tuple[Location, ...]
    predicate: Predicate = Predicate()


def location_of(tile: Tile, npc: int | None, program: Program) -> Location:
    start = npc * program.size_of(tile.space) if npc and tile.space in NPC_SPACES else 0
    return MEMORIES[tile.space], start + tile.address


def after(location: Location, size_bytes: int) -> Location:
    return location[0], location[1] + size_bytes
