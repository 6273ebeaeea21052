"""Simulates a program's cycles on one NPC cluster, from its instructions and the card's spec."""

from collections.abc import Iterator
from typing import NamedTuple

from npu.emulator.timing.npcs import Llb, llb_sharers, time_npcs
from npu.emulator.timing.sysdma import time_transfers
from npu.emulator.timing.timeline import Event, Span, Timeline
from npu.hardware.spec import CardSpec
from npu.isa.program import Phase, Program

# The most of LLB's bandwidth that sysDMA may take in a phase in which NPCs work.
DMA_SHARE_OF_LLB = 0.5


class TimedPhase(NamedTuple):
    """Spans count from the phase's start. `cycles` includes its barrier."""

    dma_in: list[Span]
    dma_out: list[Span]
    npcs: list[list[Span]]
    cycles: float


def time_phase(phase: Phase, spec: CardSpec) -> TimedPhase:
    llb_rate = spec.llb_bytes_per_cycle * (DMA_SHARE_OF_LLB if any(phase.npcs) else 1)
    dma_rate = min(spec.ddr_bytes_per_cycle, llb_rate)
    inward, outward = time_transfers(phase, spec, dma_rate)
    dma_end = max(_end(inward), _end(outward))
    npcs = time_npcs(phase.npcs, spec, Llb(*llb_sharers(phase.npcs), dma_rate, dma_end))
    distinct = {id(spans): spans for spans in npcs}.values()
    end = max([dma_end, *map(_end, distinct)])
    return TimedPhase(inward, outward, npcs, end + spec.barrier_cycles)


def simulate(program: Program) -> Timeline:
    events: list[Event] = []
    ends = []
    now = 0.0
    for number, phase in enumerate(program.phases):
        timed = time_phase(phase, program.spec)
        events += _events(number, now, phase, timed)
        now += timed.cycles
        ends.append(now)
    return Timeline(tuple(events), tuple(ends))


def _events(number: int, now: float, phase: Phase, timed: TimedPhase) -> Iterator[Event]:
    npcs = [None, None, *range(len(phase.npcs))]
    lists = (phase.dma_in, phase.dma_out, *phase.npcs)
    every = (timed.dma_in, timed.dma_out, *timed.npcs)
    for npc, instructions, spans in zip(npcs, lists, every, strict=True):
        for instruction, (engine, start, end) in zip(instructions, spans, strict=True):
            yield Event(number, npc, engine, now + start, now + end, instruction)


def _end(spans: list[Span]) -> float:
    return max([end for _, _, end in spans], default=0.0)
