"""Skips copies of weights that nothing can observe.

A program moves every weight through LLB and L1. Weights never change, so a reader can as well take
them from where they started, and a copy whose readers all do so need not be made.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from npu.isa.instructions import Copy, Instruction
from npu.isa.program import Program
from npu.isa.tile import Space, Tile


@dataclass(slots=True)
class Forwarded:
    """An instruction, the tiles to read in place of its own, and whether it must run."""

    instruction: Instruction
    reads: tuple[Tile, ...]
    needed: bool = True


class _Span(NamedTuple):
    """Bytes that hold part of what `copy` brought from the weights."""

    start: int
    end: int
    copy: Forwarded


_START, _END = attrgetter("start"), attrgetter("end")


def forward_weights(program: Program) -> list[list[Forwarded]]:
    """What is left of each list of a verified program, in the order of `Phase.lists`."""
    memories: defaultdict[tuple[Space, int | None], _Copies] = defaultdict(_Copies)

    def memory(tile: Tile, npc: int | None) -> _Copies:
        return memories[tile.space, npc if tile.space is Space.L1 else None]

    lists: list[list[Forwarded]] = []
    for phase in program.phases:
        for _, npc, instructions in phase.lists:
            lists.append([])
            for instruction in instructions:
                reads = tuple(memory(tile, npc).read(tile) for tile in instruction.reads)
                lists[-1].append(Forwarded(instruction, reads))
                if instruction.target.space is not Space.DDR:  # The host can observe DDR.
                    memory(instruction.target, npc).write(lists[-1][-1])
    return [[each for each in forwarded if each.needed] for forwarded in lists]


class _Copies:
    """The spans of one memory that hold weights: sorted, and apart."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []

    def _touching(self, start: int, end: int) -> slice:
        first = bisect_right(self._spans, start, key=_END)
        return slice(first, bisect_left(self._spans, end, first, key=_START))

    def read(self, tile: Tile) -> Tile:
        if not self._spans:
            return tile
        start, end = tile.extent
        spans = self._spans[self._touching(start, end)]
        if len(spans) == 1 and spans[0].start <= start and end <= spans[0].end:
            source, target = spans[0].copy.reads[0], spans[0].copy.instruction.target
            if source.is_dense:
                return tile.at(Space.WEIGHTS, source.address + tile.address - target.address)
            whole = tile.is_dense and (start, end) == target.extent and tile.dtype is target.dtype
            view = source.reshaped(tile.shape) if whole else None
            if view and view.strides[-1:] == (1,):  # The MME needs whole rows of a panel.
                return view
        for span in spans:
            span.copy.needed = True
        return tile

    def write(self, writer: Forwarded) -> None:
        target = writer.instruction.target
        start, end = target.extent
        replaced = self._touching(start, end)
        old = self._spans[replaced]
        new = []
        if not target.is_dense:
            for span in old:  # It still shows through the gaps.
                span.copy.needed = True
        elif isinstance(writer.instruction, Copy) and writer.reads[0].space is Space.WEIGHTS:
            writer.needed = False
            new.append(_Span(start, end, writer))
        if old and old[0].start < start:
            new.insert(0, old[0]._replace(end=start))
        if old and old[-1].end > end:
            new.append(old[-1]._replace(start=end))
        self._spans[replaced] = new
