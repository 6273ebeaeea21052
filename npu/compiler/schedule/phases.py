"""Deals jobs to the NPCs, and routes what lives in DDR through LLB.

An NPC cannot reach DDR. What a step of phase p needs from there, sysDMA brings into LLB during
phase p - 1; what it leaves for DDR, sysDMA takes away during phase p + 1. When an area of LLB is
full, the kernel goes on in a new phase: L1 and IM keep their contents.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from npu.compiler.schedule.budget import TRANSIT_AREAS, split, weight_areas
from npu.compiler.schedule.steps import Job, TileStep
from npu.hardware.spec import CardSpec
from npu.isa.instructions import Copy, Gather, Instruction, Scatter
from npu.isa.memory import aligned
from npu.isa.program import Phase
from npu.isa.tile import Space, Tile


@dataclass(eq=False)
class _Area:
    """Part of LLB for one phase, and the tiles put there, by what they stand for."""

    memory: range
    tiles: dict[object, Tile] = field(default_factory=dict)
    used_bytes: int = 0

    def add(self, key: object, like: Tile) -> Tile:
        address = self.memory.start + self.used_bytes
        self.used_bytes += aligned(like.size_bytes)
        self.tiles[key] = Tile.dense(Space.LLB, address, like.dtype, like.shape)
        return self.tiles[key]


@dataclass
class _Draft:
    npcs: list[list[Instruction]]
    dma_out: list[Instruction]
    dma_in: list[Instruction] = field(default_factory=list)


class PhaseBuilder:
    def __init__(self, spec: CardSpec) -> None:
        self._spec = spec
        self._drafts: list[_Draft] = []
        self._outgoing: list[Instruction] = []
        self._transit = range(0)
        self._next_phase()

    def add_kernel(self, jobs: Iterable[Job], transit: range | None) -> None:
        """`transit` is free LLB, for a kernel with tensors in DDR."""
        if transit is not None:
            self._transit = transit
            self._next_phase()  # The first loads must wait for the kernel before.
        self._next_phase()
        count = self._spec.npcs_per_cluster
        queues: list[list[TileStep]] = [[] for _ in range(count)]
        for number, job in enumerate(jobs):
            queues[number % count] += job
        for wave in zip_longest(*queues):
            for npc, step in enumerate(wave):
                if step is not None:
                    self._add_step(step, npc)
        if self._outgoing:
            self._next_phase()

    def phases(self) -> tuple[Phase, ...]:
        phases = (
            Phase(tuple(draft.dma_in), tuple(draft.dma_out), tuple(map(tuple, draft.npcs)))
            for draft in self._drafts
        )
        return tuple(phase for phase in phases if phase.lists)

    def _next_phase(self) -> None:
        self._drafts.append(
            _Draft([[] for _ in range(self._spec.npcs_per_cluster)], self._outgoing)
        )
        self._outgoing = []
        side = len(self._drafts) % 2
        transit = split(self._transit, TRANSIT_AREAS)
        self._weights = _Area(weight_areas(self._spec)[side])
        self._loads, self._stores = _Area(transit[side]), _Area(transit[2 + side])

    def _area(self, instruction: Instruction) -> _Area | None:
        """Where the instruction must stop on its way, if it must."""
        if isinstance(instruction, Gather):
            return self._loads
        if instruction.target.space is Space.DDR:
            return self._stores
        if not isinstance(instruction, Copy):
            return None
        return {Space.WEIGHTS: self._weights, Space.DDR: self._loads}.get(instruction.source.space)

    def _has_room(self, step: TileStep) -> bool:
        free: dict[_Area, int] = {}
        for each in step.instructions:
            if (area := self._area(each)) and each.reads not in area.tiles:
                free.setdefault(area, len(area.memory) - area.used_bytes)
                stops = each.reads if isinstance(each, Scatter) else (each.target,)
                free[area] -= sum(aligned(tile.size_bytes) for tile in stops)
        return min(free.values(), default=0) >= 0

    def _add_step(self, step: TileStep, npc: int) -> None:
        if not self._has_room(step):
            self._next_phase()
        own = self._drafts[-1].npcs[npc]
        for each in step.instructions:
            area = self._area(each)
            if area is None:
                own.append(each)
            elif isinstance(each, Scatter):
                updates, indices = (area.add(tile, tile) for tile in each.reads)
                own += (
                    Copy(*pair, each.origin)
                    for pair in zip(each.reads, (updates, indices), strict=True)
                )
                self._outgoing.append(replace(each, updates=updates, indices=indices))
            elif area is self._stores:
                stop = area.add(each.target, each.target)
                own.append(replace(each, target=stop))
                self._outgoing.append(Copy(stop, each.target, each.origin))
            else:
                if each.reads not in area.tiles:  # NPCs that need the same tile share it.
                    stop = area.add(each.reads, each.target)
                    self._drafts[-2].dma_in.append(replace(each, target=stop))
                own.append(Copy(area.tiles[each.reads], each.target, each.origin))
