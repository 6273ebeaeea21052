"""A program for one NPC cluster: phases of instruction lists, with a barrier between phases."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from npu.hardware.spec import CardSpec
from npu.isa.costs import moved_bytes
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Gather, Instruction, Matmul, Scatter, Vector, multiplied_in
from npu.isa.schedule import Group, Occupancy
from npu.isa.tile import Space, Tile

DMA_IN = "dma.in"
DMA_OUT = "dma.out"
_EMPTY = Occupancy()


class InstructionList(NamedTuple):
    """Instructions that run one after another, on an NPC or (with `npc` None) on a sysDMA."""

    name: str
    npc: int | None
    instructions: tuple[Instruction, ...]


@dataclass(frozen=True)
class Phase:
    """Lists that run at the same time, in no order, and so must not share what they write."""

    dma_in: tuple[Instruction, ...] = ()
    dma_out: tuple[Instruction, ...] = ()
    npcs: tuple[tuple[Instruction, ...], ...] = ()
    group: int = 0  # The one that its NPCs work on, or will next.
    occupancy: Occupancy = _EMPTY

    @property
    def lists(self) -> list[InstructionList]:
        """Those that are not empty."""
        every = [
            InstructionList(DMA_IN, None, self.dma_in),
            InstructionList(DMA_OUT, None, self.dma_out),
            *(InstructionList(f"npc{npc}", npc, each) for npc, each in enumerate(self.npcs)),
        ]
        return [each for each in every if each.instructions]


class Literal(NamedTuple):
    """Bytes that the host puts in DDR before a launch: constants that depend on the shapes."""

    address: int
    data: bytes


@dataclass(frozen=True)
class Totals:
    instructions: int
    macs: int
    fp16_macs: int
    int8_macs: int
    dma_bytes: int
    mte_bytes: int
    vme_operations: int
    quantised: int  # The elements whose clipping is counted.


@dataclass(frozen=True)
class Program:
    """`inputs` and `outputs` are where the host puts and finds the model's tensors, in DDR."""

    spec: CardSpec
    phases: tuple[Phase, ...]
    inputs: tuple[Tile, ...] = ()
    outputs: tuple[Tile, ...] = ()
    literals: tuple[Literal, ...] = ()
    ddr_bytes: int = 0
    weights_bytes: int = 0
    groups: tuple[Group, ...] = ()
    foreign_bytes: int = 0  # Of the weights, those that only a split model's other clusters hold.

    @property
    def frame(self) -> "Program":
        """The program without its instructions: all that the host needs around a launch."""
        return replace(self, phases=(), groups=())

    def size_of(self, space: Space) -> int:
        """How many bytes of a memory the program may address."""
        return {
            Space.WEIGHTS: self.weights_bytes,
            Space.DDR: self.ddr_bytes,
            Space.LLB: self.spec.llb_bytes,
            Space.L1: self.spec.l1_bytes,
            Space.IM: self.spec.im_bytes,
        }[space]

    def instructions(self) -> Iterator[Instruction]:
        for phase in self.phases:
            for each in phase.lists:
                yield from each.instructions

    @cached_property
    def totals(self) -> Totals:
        """The work of one launch. Multiply-adds are the MME's, padding included."""
        kinds: defaultdict[type, list[Any]] = defaultdict(list)
        for instruction in self.instructions():
            kinds[type(instruction)].append(instruction)
        macs: Counter[DType] = Counter()
        for each in kinds[Matmul]:
            macs[multiplied_in(each.left.dtype, each.right.dtype, each.encoding)] += each.macs
        transfers: list[Any] = [x for phase in self.phases for x in phase.dma_in + phase.dma_out]
        dma_bytes = sum(map(moved_bytes, transfers))
        moves = kinds[Copy] + kinds[Gather] + kinds[Scatter]
        return Totals(
            instructions=sum(map(len, kinds.values())),
            macs=macs.total(),
            fp16_macs=macs[DType.FP16],
            int8_macs=macs[DType.INT8],
            dma_bytes=dma_bytes,
            mte_bytes=sum(map(moved_bytes, moves)) - dma_bytes,
            vme_operations=sum(math.prod(v.shape) * max(len(v.steps), 1) for v in kinds[Vector]),
            quantised=sum(v.target.size for v in kinds[Vector] if v.counts_clipping),
        )
