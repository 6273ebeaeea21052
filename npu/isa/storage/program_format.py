"""Programs as JSON: the part of a .stcm file that is only a cache.

Each distinct instruction is written once, with those of its kind, and phases refer to it by its
position. So a reader never has to guess a kind, and NPCs that do the same share their objects.
"""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from itertools import chain
from typing import Any, get_args

import msgspec

from npu.hardware.spec import CardSpec
from npu.isa.instructions import Copy, Gather, Instruction, Matmul, Scatter, Vector
from npu.isa.program import Literal, Phase, Program
from npu.isa.schedule import Group, Occupancy
from npu.isa.storage import stcm
from npu.isa.tile import Tile


class _PhaseRecord(msgspec.Struct):
    lists: list[list[stcm.Count]]  # The two sysDMAs', then the NPCs'.
    group: int
    occupancy: Occupancy


class _ProgramRecord(msgspec.Struct):
    kinds: tuple[list[Copy], list[Gather], list[Scatter], list[Matmul], list[Vector]]
    phases: list[_PhaseRecord]
    spec: CardSpec
    inputs: tuple[Tile, ...]
    outputs: tuple[Tile, ...]
    literals: tuple[Literal, ...]
    ddr_bytes: int
    weights_bytes: int
    groups: tuple[Group, ...]
    foreign_bytes: stcm.Count = 0


def encode(programs: Sequence[Program]) -> bytes:
    return msgspec.json.encode([_record(program) for program in programs])


def decode(data: bytes) -> tuple[Program, ...]:
    """The programs are well typed, but not yet verified."""
    try:
        return tuple(map(_program, msgspec.json.decode(data, type=list[_ProgramRecord])))
    except stcm.SIGNS_OF_DAMAGE:
        raise stcm.damaged("a program is malformed") from None


def _record(program: Program) -> _ProgramRecord:
    distinct = dict.fromkeys(program.instructions())
    kinds: Any = [[each for each in distinct if type(each) is cls] for cls in get_args(Instruction)]
    positions = {each: position for position, each in enumerate(chain(*kinds))}

    def phase_record(phase: Phase) -> _PhaseRecord:
        every = (phase.dma_in, phase.dma_out, *phase.npcs)
        lists = [[positions[each] for each in instructions] for instructions in every]
        return _PhaseRecord(lists, phase.group, phase.occupancy)

    return _ProgramRecord(
        kinds, list(map(phase_record, program.phases)), **_besides_phases(program)
    )


def _program(record: _ProgramRecord) -> Program:
    kinds: Iterable[Sequence[Instruction]] = record.kinds
    instruction_at = list(chain(*kinds)).__getitem__
    phases = []
    for phase in record.phases:
        dma_in, dma_out, *npcs = (tuple(map(instruction_at, each)) for each in phase.lists)
        phases.append(Phase(dma_in, dma_out, tuple(npcs), phase.group, phase.occupancy))
    program = Program(phases=tuple(phases), **_besides_phases(record))
    _check_schedule(program)
    return program


def _check_schedule(program: Program) -> None:
    """No executor reads it, so the verifier does not. The profiler does."""
    groups = program.groups
    numbers = [phase.group for phase in program.phases] + [n for x in groups for n in x.sources]
    if not all(0 <= number < max(len(groups), 1) for number in numbers):
        raise ValueError("no such group")
    sizes = [tensor.size_bytes for group in groups for tensor in group.tensors]
    sizes += [size for phase in program.phases for size in vars(phase.occupancy).values()]
    if not all(0 <= size < 1 << 63 for size in sizes):
        raise ValueError("not a size")


def _besides_phases(source: Program | _ProgramRecord) -> dict[str, Any]:
    return {x.name: getattr(source, x.name) for x in fields(Program) if x.name != "phases"}
