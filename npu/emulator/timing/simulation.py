"""Simulates a program's cycles on one NPC cluster, from its instructions and the card's spec."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from npu.emulator.timing.npcs import Llb, llb_sharers, time_npcs
from npu.emulator.timing.timeline import Event, Span, Timeline
from npu.hardware.spec import CardSpec
from npu.isa.costs import Engine, Move, lookup_cycles, moved_bytes
from npu.isa.instructions import Instruction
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
    inward, outward = _time_transfers(phase, spec, dma_rate)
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


class _Channel:
    """One sysDMA, and what is left of the transfer that it is on: first set-up, then bytes."""

    def __init__(self, engine: Engine, moves: Sequence[Instruction], spec: CardSpec) -> None:
        self.spans: list[Span] = []
        self._engine, self._spec = engine, spec
        self._moves = iter(cast(Sequence[Move], moves))
        self._start = self.setup_left = self.bytes_left = 0.0
        self._take_next()

    def _take_next(self) -> None:
        move = next(self._moves, None)
        self.is_done = move is None
        if move is not None:
            self.setup_left = self._spec.dma_setup_cycles + lookup_cycles(move)
            self.bytes_left = moved_bytes(move)

    def until_change(self, rate: float) -> float:
        return self.setup_left or self.bytes_left / rate

    def advance(self, cycles: float, rate: float, now: float) -> None:
        if self.setup_left:
            self.setup_left -= cycles
        elif cycles < self.bytes_left / rate:
            self.bytes_left -= cycles * rate
        else:
            self.spans.append((self._engine, self._start, now))
            self._start = now
            self._take_next()


def _time_transfers(phase: Phase, spec: CardSpec, rate: float) -> tuple[list[Span], list[Span]]:
    """The spans of `dma_in` and of `dma_out`, which share `rate` evenly while both move bytes."""
    inward = _Channel(Engine.DMA_IN, phase.dma_in, spec)
    outward = _Channel(Engine.DMA_OUT, phase.dma_out, spec)
    now = 0.0
    while not (inward.is_done or outward.is_done):
        share = rate if inward.setup_left or outward.setup_left else rate / 2
        cycles = min(inward.until_change(share), outward.until_change(share))
        now += cycles
        inward.advance(cycles, share, now)
        outward.advance(cycles, share, now)
    last = outward if inward.is_done else inward
    while not last.is_done:
        cycles = last.until_change(rate)
        now += cycles
        last.advance(cycles, rate, now)
    return inward.spans, outward.spans
