"""The two sysDMAs of a phase, which share DDR evenly whenever both are moving bytes."""

from collections.abc import Sequence
from typing import cast

from npu.emulator.timing.timeline import Span
from npu.hardware.spec import CardSpec
from npu.isa.costs import Engine, Move, lookup_cycles, moved_bytes
from npu.isa.instructions import Instruction
from npu.isa.program import Phase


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


def time_transfers(phase: Phase, spec: CardSpec, rate: float) -> tuple[list[Span], list[Span]]:
    """The spans of `dma_in` and of `dma_out`, which have `rate` bytes a cycle between them."""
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
