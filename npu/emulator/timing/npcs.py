"""Times the NPCs of a phase. Each issues in order, to three engines that work at once.

As with a scoreboard, an instruction stalls, and holds up those behind it, until its engine is free
and it has no data hazard with an instruction in flight.
"""

from collections.abc import Generator, Sequence
from typing import NamedTuple

from npu.emulator.timing.timeline import Span
from npu.hardware.spec import CardSpec
from npu.isa.costs import Engine, lookup_cycles, matmul_cycles, moved_bytes, vector_cycles
from npu.isa.instructions import Copy, Instruction, Matmul, Vector
from npu.isa.tile import Space, Tile

Instructions = tuple[Instruction, ...]
_Extent = tuple[int, int]
_LLB, _L1, _IM = Space.LLB, Space.L1, Space.IM
_NOWHERE = (0, 0)


class Llb(NamedTuple):
    """sysDMA takes `dma_rate` bytes a cycle until `dma_end`.

    The rest goes evenly to so many transfers, during an NPC's own or during a broadcast.
    """

    sharers: int
    broadcast_sharers: int
    dma_rate: float
    dma_end: float


def time_npcs(lists: Sequence[Instructions], spec: CardSpec, llb: Llb) -> list[list[Span]]:
    """The spans of each list. Neighbours that take the same time share one list of spans."""
    spans: list[list[Span]] = []
    running = []
    for npc, instructions in enumerate(lists):
        if npc and _have_same_timing(instructions, lists[npc - 1]):
            spans.append(spans[-1])
        else:
            spans.append([])
            running.append(_issue(instructions, spec, llb, spans[-1]))
    ready = {each: next(each, None) for each in running}
    while waiting := {each: cycle for each, cycle in ready.items() if cycle is not None}:
        together = max(waiting.values())
        ready = {each: each.send(together) for each in waiting}
    return spans


def llb_sharers(lists: Sequence[Instructions]) -> tuple[int, int]:
    """The two counts of `Llb`. NPCs work in lockstep, so their own transfers coincide.

    A broadcast holds the MTEs of its NPCs, and so competes only with those that take no part.
    """
    own = [any(map(_is_own_transfer, each)) for each in lists]
    listens = [any(map(_is_broadcast, each)) for each in lists]
    outsiders = sum(moves and not joins for moves, joins in zip(own, listens, strict=True))
    if not (outsiders and any(listens)):
        return sum(own), 1
    sharers = max(sum(own), outsiders + 1)
    return sharers, sharers


def _is_broadcast(instruction: Instruction) -> bool:
    return type(instruction) is Copy and instruction.broadcast


def _is_own_transfer(instruction: Instruction) -> bool:
    if _is_broadcast(instruction):
        return False
    return instruction.target.space is _LLB or any(t.space is _LLB for t in instruction.reads)


def _have_same_timing(ours: Instructions, theirs: Instructions) -> bool:
    """Whether two lists differ at most in where their copies lie in LLB."""
    if len(ours) != len(theirs):
        return False
    for a, b in zip(ours, theirs, strict=True):
        if a is b:
            continue
        if type(a) is not Copy or type(b) is not Copy:
            if a != b:
                return False
        elif a.broadcast != b.broadcast or not (
            (a.target == b.target and a.source.space is b.source.space is _LLB)
            or (a.source == b.source and a.target.space is b.target.space is _LLB)
            or a == b
        ):
            return False
    return True


def _issue(
    instructions: Instructions, spec: CardSpec, llb: Llb, spans: list[Span]
) -> Generator[float | None, float, None]:
    """Fills `spans`. At a broadcast it yields when it could start, and is sent when all can."""
    in_flight: dict[Engine, tuple[float, _Extent, list[_Extent]]] = {}
    im_base = spec.l1_bytes

    def extent(tile: Tile) -> _Extent:
        """L1 and IM as one range. Only the MTE reaches LLB, so nothing there can overlap."""
        if tile.space is _L1:
            return tile.extent
        if tile.space is _IM:
            low, high = tile.extent
            return im_base + low, im_base + high
        return _NOWHERE

    mme, vme, mte = Engine.MME, Engine.VME, Engine.MTE
    now = 0.0
    for each in instructions:
        engine = mme if type(each) is Matmul else vme if type(each) is Vector else mte
        writes, reads = extent(each.target), [extent(tile) for tile in each.reads]
        for other, (end, written, read) in in_flight.items():
            if end > now and (other is engine or _has_hazard(written, reads, writes, read)):
                now = end
        if isinstance(each, Matmul):
            end = now + matmul_cycles(each, spec)
        elif isinstance(each, Vector):
            end = now + vector_cycles(each, spec)
        else:
            sharers = llb.sharers if _NOWHERE in (writes, reads[0]) else 0
            if _is_broadcast(each):
                now, sharers = (yield now), llb.broadcast_sharers
            moving = now + spec.mte_setup_cycles + lookup_cycles(each)
            end = _transfer_end(moving, moved_bytes(each), sharers, spec, llb)
        in_flight[engine] = end, writes, reads
        spans.append((engine, now, end))
    yield None


def _has_hazard(
    written: _Extent, reads: list[_Extent], writes: _Extent, read: list[_Extent]
) -> bool:
    for (low, high), others in ((written, reads), (writes, read), (writes, (written,))):
        for start, end in others:
            if start < high and low < end:
                return True
    return False


def _transfer_end(start: float, size_bytes: float, sharers: int, spec: CardSpec, llb: Llb) -> float:
    """With no `sharers`, the transfer stays within the NPC."""
    link = spec.mte_bytes_per_cycle
    if not sharers:
        return start + size_bytes / link
    if start < llb.dma_end:
        rate = min(link, (spec.llb_bytes_per_cycle - llb.dma_rate) / sharers)
        if (end := start + size_bytes / rate) <= llb.dma_end:
            return end
        start, size_bytes = llb.dma_end, size_bytes - (llb.dma_end - start) * rate
    return start + size_bytes / min(link, spec.llb_bytes_per_cycle / sharers)
