"""Encodes a verified program as the table of native kernel calls that the dispatcher walks."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from npu.emulator.jit.calls.call import Call, Location, location_of
from npu.emulator.jit.calls.gemm import GemmCalls
from npu.emulator.jit.calls.scratch import Scratch
from npu.emulator.jit.calls.vector import copy_work, indexed_work, layout_of, loop_work
from npu.emulator.jit.dispatcher import CALL_WORDS, KERNELS, LIST_WORDS
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.emulator.jit.operations import Operation
from npu.emulator.jit.rewrites.copy_propagation import without_copies
from npu.emulator.jit.rewrites.gemm_merging import with_whole_lines
from npu.isa.dtypes import Array, DType
from npu.isa.instructions import Copy, Gather, Matmul, Scatter, Vector
from npu.isa.program import Program
from npu.isa.tile import Tile

_Key = TypeVar("_Key")
Locate = Callable[[Tile, int | None, Program], Location]


class Label(NamedTuple):
    """What a message needs to know of a call that failed."""

    origin: str
    allowed: range


class Labels(Protocol):
    def __getitem__(self, number: int, /) -> Label: ...


class Entry(NamedTuple):
    """A call's position in the table, and the phase and node that it belongs to."""

    position: int
    phase: int
    origin: str


@dataclass(frozen=True)
class Table:
    """It holds no address and no instruction, so it is small and any process can run it."""

    words: Array
    kernels: tuple[MachineCode, ...]
    labels: Labels
    phases: tuple[int, ...]  # Of each list.
    scratch_bytes: int
    item_count: int = 0  # Of the bases that the dispatcher sets itself.

    def entries(self) -> Iterator[Entry]:
        words = self.words.tolist()
        for number, phase in enumerate(self.phases):
            position, end = words[1 + LIST_WORDS * number : 3 + LIST_WORDS * number]
            while position < end:
                _, operand_count, parameter_count, label = words[position : position + 4]
                yield Entry(position, phase, self.labels[label].origin)
                position += CALL_WORDS + 2 * operand_count + parameter_count


def encode(program: Program, cpu: Target, locate: Locate = location_of) -> Table:
    return _Encoder(program, cpu, locate).table()


class _Encoder:
    def __init__(self, program: Program, cpu: Target, locate: Locate) -> None:
        self._program, self._cpu, self._scratch = program, cpu, Scratch()
        self._locate = locate
        self._operations = with_whole_lines(without_copies(program))
        self._gemms = GemmCalls(program, self._operations, cpu, self._scratch)
        self._kernels: dict[MachineCode, int] = {}
        self._labels: dict[Label, int] = {}

    def table(self) -> Table:
        lists = [list(own) for _, own in groupby(self._operations, attrgetter("phase", "owner"))]
        phases = [own[0].phase for own in lists]
        counts, header = Counter(phases), [len(lists)]
        words = [0] * (1 + LIST_WORDS * len(lists))
        earlier = 0
        for number, own in enumerate(lists):
            if phases[number] != phases[earlier]:
                earlier = number
                self._scratch.start_phase()
            start = len(words)
            for operation in own:
                self._append(words, operation)
            header += (start, len(words), earlier, earlier + counts[phases[number]])
        words[: len(header)] = header
        found = (tuple(self._kernels), tuple(self._labels), tuple(phases))
        return Table(np.array(words, np.int64), *found, self._scratch.size_bytes)

    def _append(self, words: list[int], operation: Operation) -> None:
        instruction = operation.instruction
        allowed = instruction.allowed if isinstance(instruction, Gather | Scatter) else range(0)
        label = number_in(self._labels, Label(instruction.origin, allowed))
        self._scratch.start_instruction()
        for (kernel, parameters, scratch_bytes, _), operands, predicate in self._calls(operation):
            if scratch_bytes:
                operands += (self._scratch.private(scratch_bytes),)
            words += (number_in(self._kernels, kernel), len(operands), len(parameters), label)
            words += chain(predicate, *operands, parameters)

    def _calls(self, operation: Operation) -> Iterator[Call]:
        cpu, reads, target = self._cpu, operation.reads, operation.target
        locations = tuple([self._locate(x, operation.npc, self._program) for x in (*reads, target)])
        match instruction := operation.instruction:
            case Copy():
                yield Call(copy_work(cpu, reads[0], target), locations)
            case Gather() | Scatter():
                scatters, from_end = isinstance(instruction, Scatter), instruction.allowed.start < 0
                reduction = instruction.reduction if isinstance(instruction, Scatter) else None
                source, indices = reads
                work, mover = indexed_work(
                    cpu, source, indices, target, from_end, scatters, reduction
                )
                address = (KERNELS, number_in(self._kernels, mover) * DType.INT64.size_bytes)
                yield Call(work, (*locations, address))
            case Matmul():
                yield from self._gemms.calls(operation, locations)
            case Vector(shape, _, scalars, steps, row_axes):
                layouts = tuple(map(layout_of, (*reads, target)))
                yield Call(loop_work(cpu, shape, layouts, scalars, steps, row_axes), locations)


def number_in(numbers: dict[_Key, int], key: _Key) -> int:
    return numbers.setdefault(key, len(numbers))
