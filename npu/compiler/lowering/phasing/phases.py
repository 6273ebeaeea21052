"""Cuts the NPCs' rounds into phases, and stages what lives in DDR through LLB.

An NPC cannot reach DDR. If phase p reads a tile from DDR, sysDMA loads it into a staging buffer
during phase p - 1. If it writes one, sysDMA stores it during phase p + 1. A barrier comes only
where one NPC needs another's results, or sysDMA's. L1 and IM keep their contents across it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from itertools import chain, pairwise, zip_longest

from npu.compiler.lowering.budget import STAGING_BUFFERS, divide, weight_ring
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.phasing.pipeline import Round
from npu.compiler.lowering.phasing.prefetch import WeightRing
from npu.compiler.lowering.tiling.geometry import common, contains, overlap
from npu.errors import ProgramError, quoted
from npu.hardware.spec import CardSpec
from npu.isa import costs
from npu.isa.instructions import Copy, Gather, Instruction, Matmul, Scatter, Vector
from npu.isa.memory import aligned
from npu.isa.program import Phase
from npu.isa.schedule import Occupancy
from npu.isa.tile import NPC_SPACES, Space, Tile

# The ring buffer frees room only at barriers, so short phases let sysDMA prefetch further.
_PHASES_PER_LAP = 4
_IN_DDR = (Space.DDR, Space.WEIGHTS)

# An instruction, and the NPCs that take it at the same point of their lists.
_Issue = tuple[Instruction, tuple[int, ...]]


@dataclass
class _Draft:
    npcs: list[list[Instruction]]
    dma_out: list[Instruction]
    free_llb: range
    group: int
    occupancy: Occupancy
    dma_in: list[Instruction] = field(default_factory=list)
    has_staging: bool = False
    npc_cycles: float = 0
    ddr_bytes: int = 0
    receivers: tuple[int, ...] = ()  # All the broadcasts of a phase go to the same NPCs.
    # The tensors in LLB that it touches: by which NPC, or None for all, and whether it writes.
    touched: set[tuple[Tile, int | None, bool]] = field(default_factory=set)


@dataclass(eq=False)
class _StagingBuffer:
    """A DMA staging buffer in LLB: a bump allocator for one phase, keyed by what was staged."""

    memory: range
    tiles: dict[object, Tile] = field(default_factory=dict)
    used_bytes: int = 0

    def has_room(self, size_bytes: int) -> bool:
        return self.used_bytes + size_bytes <= len(self.memory)

    def add(self, key: object, like: Tile) -> Tile:
        address = self.memory.start + self.used_bytes
        self.used_bytes += aligned(like.size_bytes)
        self.tiles[key] = Tile.dense(Space.LLB, address, like.dtype, like.shape)
        return self.tiles[key]


class PhaseBuilder:
    def __init__(self, spec: CardSpec, unwritten_bytes: int) -> None:
        """The first `unwritten_bytes` of DDR are read-only, so are prefetched like weights."""
        self._unwritten_bytes = unwritten_bytes
        self._spec, self._ring = spec, WeightRing(spec)
        self._phase_bytes = len(weight_ring(spec)) // _PHASES_PER_LAP
        self._drafts: list[_Draft] = []
        self._outgoing: list[Instruction] = []
        self._staging = range(0)
        self._setting = (range(spec.llb_bytes), 0, Occupancy())
        self._touched: set[tuple[Tile, int | None, bool]] = set()
        self._next_phase()

    def start_task(
        self,
        kernels: Sequence[tuple[Kernel, int | None]],
        free_llb: range,
        staging: range | None,
        group: int,
        occupancy: Occupancy,
    ) -> None:
        """Put in the barriers that these kernels need. Each comes with its NPC, or None for all."""
        self._setting = (free_llb, group, occupancy)
        self._touched = {
            (tile, npc, tile == kernel.expression.target)
            for kernel, npc in kernels
            for tile in kernel.tiles
            if tile.space is Space.LLB
        }
        draft = self._drafts[-1]
        joins = staging is None and not draft.has_staging and group == draft.group
        if len(self._drafts) == 1 or not joins or self._races(draft):
            self._next_phase()
        while self._drafts[-1].dma_out and not contains(free_llb, self._staging):
            self._next_phase()
        if staging is not None:
            tiles = {t for kernel, _ in kernels for t in kernel.tiles[:-1] if t.space is Space.DDR}
            while not self._can_load(tiles, staging):
                self._next_phase()
            self._staging = staging
            self._open_staging()
        draft = self._drafts[-1]
        draft.touched |= self._touched
        draft.free_llb = common(draft.free_llb, free_llb)
        if draft.occupancy != occupancy:
            draft.occupancy = Occupancy(*map(max, astuple(draft.occupancy), astuple(occupancy)))

    def add_rounds(self, rounds: Sequence[Round]) -> None:
        """Add a round for each of the first NPCs. They share a phase if LLB has room for that."""
        issues = _issues(rounds)
        if self._make_room(issues):
            self._add(issues)
        else:
            for npc, instructions in enumerate(rounds):
                for instruction in instructions:
                    if not self._make_room([(instruction, (npc,))]):
                        raise ProgramError(
                            f"a tile of node {quoted(instruction.origin)} does not fit in LLB"
                        )
                    self._add([(instruction, (npc,))])
        self._drafts[-1].npc_cycles += _cycles(rounds[0], self._spec)

    def phases(self) -> tuple[Phase, ...]:
        self._next_phase()
        spare = [
            draft.npc_cycles - _dma_cycles(draft.dma_in + draft.dma_out, self._spec)
            for draft in self._drafts
        ]
        phases = []
        for draft, (during, after) in zip(self._drafts, self._ring.fetches(spare), strict=True):
            inward, npcs = (*draft.dma_in, *during), tuple(map(tuple, draft.npcs))
            phases.append(Phase(inward, tuple(draft.dma_out), npcs, draft.group, draft.occupancy))
            if after:
                phases.append(Phase(tuple(after), group=draft.group, occupancy=draft.occupancy))
        return tuple(phase for phase in phases if phase.lists)

    def _races(self, draft: _Draft) -> bool:
        return any(
            (writes or wrote) and (npc is None or npc != other) and overlap(tile, earlier)
            for tile, npc, writes in self._touched
            for earlier, other, wrote in draft.touched
        )

    def _can_load(self, tiles: set[Tile], staging: range) -> bool:
        """Whether sysDMA may bring parts of these into `staging` during the phase before."""
        before, draft = self._drafts[-2:]
        stored = before.dma_out + draft.dma_out
        return (
            contains(before.free_llb, staging)
            and (staging == self._staging or not (stored or before.has_staging))
            and not any(overlap(each.target, tile) for each in stored for tile in tiles)
        )

    def _next_phase(self) -> None:
        npcs: list[list[Instruction]] = [[] for _ in range(self._spec.npcs_per_cluster)]
        self._ring.start_phase(len(self._drafts))
        self._drafts.append(_Draft(npcs, self._outgoing, *self._setting, touched={*self._touched}))
        self._outgoing = []
        self._open_staging()

    def _open_staging(self) -> None:
        side, areas = len(self._drafts) % 2, divide(self._staging, STAGING_BUFFERS)
        self._loads, self._stores = _StagingBuffer(areas[side]), _StagingBuffer(areas[2 + side])

    def _make_room(self, issues: list[_Issue]) -> bool:
        """Go on in a new phase if this one is long or full. False if even that is too small."""
        weights, loads, stores = needs = self._needs(issues)
        draft, ddr_bytes = self._drafts[-1], sum(weights) + loads + stores
        is_long = ddr_bytes and draft.ddr_bytes and draft.ddr_bytes + ddr_bytes > self._phase_bytes
        if is_long or (not self._has_room(*needs) and draft.ddr_bytes):
            self._next_phase()
            weights, loads, stores = needs = self._needs(issues)
        if not self._has_room(*needs):
            return False
        self._drafts[-1].ddr_bytes += sum(weights) + loads + stores
        return True

    def _has_room(self, weights: list[int], loads: int, stores: int) -> bool:
        in_staging = self._loads.has_room(loads) and self._stores.has_room(stores)
        return in_staging and self._ring.has_room(weights)

    def _needs(self, issues: list[_Issue]) -> tuple[list[int], int, int]:
        """The bytes of each new tile of weights, of all new loads and of all stores."""
        weights: dict[Tile, int] = {}
        loads: dict[object, int] = {}
        stores = 0
        for each, _ in issues:
            if isinstance(each, Matmul | Vector):
                continue
            if each.target.space is Space.DDR:
                stores += sum(aligned(tile.size_bytes) for tile in each.reads)
            elif self._is_constant(each):
                if not self._ring.holds(each.reads[0]):
                    weights[each.reads[0]] = aligned(each.target.size_bytes)
            elif each.reads[0].space in _IN_DDR and each.reads not in self._loads.tiles:
                loads[each.reads] = aligned(each.target.size_bytes)
        return list(weights.values()), sum(loads.values()), stores

    def _is_constant(self, load: Instruction) -> bool:
        if not isinstance(load, Copy):
            return False
        source = load.source
        is_input = source.space is Space.DDR and source.extent[1] <= self._unwritten_bytes
        # An input's tiles are sized for a staging buffer, which may be more than the ring allows.
        fits = self._ring.can_take(load.target.size_bytes)
        return (is_input and fits) or source.space is Space.WEIGHTS

    def _add(self, issues: list[_Issue]) -> None:
        draft = self._drafts[-1]
        for instruction, npcs in issues:
            routed = self._routed(instruction)
            first = routed[0]
            is_load = isinstance(first, Copy) and first.source.space is Space.LLB
            if is_load and len(npcs) > 1 and draft.receivers in ((), npcs):
                draft.receivers = npcs
                routed = [Copy(first.reads[0], first.target, first.origin, broadcast=True)]
            for npc in npcs:
                draft.npcs[npc] += routed

    def _routed(self, each: Instruction) -> list[Instruction]:
        """Queue sysDMA's part of a transfer, and give what is left for the NPC."""
        if isinstance(each, Matmul | Vector):
            return [each]
        source, target, origin = each.reads[0], each.target, each.origin
        if target.space is Space.DDR:
            self._drafts[-1].has_staging = True
            staged = [self._stores.add(tile, tile) for tile in each.reads]
            if isinstance(each, Scatter):
                self._outgoing.append(replace(each, updates=staged[0], indices=staged[1]))
            else:
                self._outgoing.append(Copy(staged[0], target, origin))
            return [Copy(*pair, origin) for pair in zip(each.reads, staged, strict=True)]
        if self._is_constant(each):
            return [Copy(self._ring.stage(source, origin), target, origin)]
        if source.space in _IN_DDR:
            self._drafts[-1].has_staging = True
            if each.reads not in self._loads.tiles:  # NPCs that need the same tile share it.
                tile = self._loads.add(each.reads, target)
                self._drafts[-2].dma_in.append(replace(each, target=tile))
            return [Copy(self._loads.tiles[each.reads], target, origin)]
        return [each]


def _issues(rounds: Sequence[Round]) -> list[_Issue]:
    """In issue order. A load that all the busy NPCs make together appears once."""
    npcs = tuple(npc for npc, each in enumerate(rounds) if each)
    if any(isinstance(each, Scatter) for npc in npcs for each in rounds[npc]):
        return [(each, (npc,)) for npc in npcs for each in rounds[npc]]  # Their order matters.
    issues: list[_Issue] = []
    for column in _columns([rounds[npc] for npc in npcs]):
        first = column[0]
        if first and first.target.space in NPC_SPACES and column.count(first) == len(npcs):
            issues.append((first, npcs))
        else:
            issues += ((each, (npc,)) for each, npc in zip(column, npcs, strict=True) if each)
    return issues


def _columns(rounds: Sequence[Round]) -> Iterator[tuple[Instruction | None, ...]]:
    """The rounds side by side. Where their lengths differ, they meet at each load of weights."""
    starts = [
        [n for n, x in enumerate(each) if type(x) is Copy and x.source.space is Space.WEIGHTS]
        for each in rounds
    ]
    if all(each == starts[0] for each in starts):
        return zip_longest(*rounds)
    shared = set.intersection(*({x[n] for n in own} for x, own in zip(rounds, starts, strict=True)))
    runs = (
        [x[a:b] for a, b in pairwise([0, *(n for n in own if x[n] in shared), len(x)])]
        for x, own in zip(rounds, starts, strict=True)
    )
    return chain.from_iterable(zip_longest(*each) for each in zip_longest(*runs, fillvalue=()))


def _dma_cycles(transfers: list[Instruction], spec: CardSpec) -> float:
    moves = (each for each in transfers if isinstance(each, Copy | Gather | Scatter))
    return sum(costs.dma_cycles(costs.moved_bytes(each), spec) for each in moves)


def _cycles(instructions: Round, spec: CardSpec) -> float:
    """The cycles of the busiest engine."""
    mme = vme = mte = 0.0
    for each in instructions:
        if isinstance(each, Matmul):
            mme += costs.matmul_cycles(each, spec)
        elif isinstance(each, Vector):
            vme += costs.vector_cycles(each, spec)
        else:
            mte += costs.mte_cycles(costs.moved_bytes(each), spec)
    return max(mme, vme, mte)
