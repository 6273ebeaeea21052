"""Finds data races and uninitialised reads, at the lines of a custom kernel that cause them."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from npu.compiler.custom.engines import LoweredStatement
from npu.compiler.custom.tiles import MisuseError, Operand, Storage, elements_of
from npu.compiler.ir.custom_form import Line
from npu.isa.dtypes import Array
from npu.isa.program import Phase
from npu.isa.verification.races import find_race


class IssueQueue(NamedTuple):
    """What one NPC executes, or asks of one sysDMA, between two barriers, in order."""

    npc: int
    dma: str | None
    statements: list[LoweredStatement]

    def __str__(self) -> str:
        return f"{self.dma} for NPC {self.npc}" if self.dma else f"NPC {self.npc}"


def check_races(queues: Sequence[IssueQueue], place: Callable[[Line], str]) -> None:
    """Stricter than the verifier, for which the order of the NPCs' DMAs happens to be fixed."""
    if not _race([queue.statements for queue in queues]):
        return
    pairs = combinations(queues, 2)
    ours, theirs = next((a, b) for a, b in pairs if _race([a.statements, b.statements]))
    first = _first_racing(ours.statements, theirs.statements)
    second = _first_racing(theirs.statements, [first])
    # A reader is blamed, since the missing barrier nearly always belongs just before it.
    if first.target.storage in [each.storage for each in second.reads]:
        ours, first, theirs, second = theirs, second, ours, first
    storage = second.target.storage
    reads = storage in [each.storage for each in first.reads]
    advice = "put a barrier between them" if reads else "give each NPC a part of its own"
    raise MisuseError(
        first.line,
        f"a race: {ours} {'reads' if reads else 'writes'} part of {storage.name} that {theirs} "
        f"writes at {place(second.line)}; {advice}",
    )


def _first_racing(
    statements: Sequence[LoweredStatement], others: Sequence[LoweredStatement]
) -> LoweredStatement:
    counts = range(1, len(statements) + 1)
    return statements[bisect_left(counts, True, key=lambda n: _race([statements[:n], others]))]


def _race(lists: Sequence[Sequence[LoweredStatement]]) -> bool:
    npcs = tuple(tuple(x for lowered in each for x in lowered.instructions) for each in lists)
    return find_race(Phase(npcs=npcs)) is not None


class Initialisation:
    """Which elements have been written. The others hold whatever an earlier launch left there."""

    def __init__(self) -> None:
        self._marks: dict[Storage, Array] = {}
        self._whole: set[Operand] = set()

    def follow(self, lowered: LoweredStatement) -> None:
        for operand in lowered.reads:
            if not operand.storage.is_input and operand not in self._whole:
                if (index := self.first_gap(operand)) is not None:
                    problem = f"it reads {operand}, but nothing has written element {index} of that"
                    raise MisuseError(lowered.line, problem)
                self._whole.add(operand)
        if lowered.target not in self._whole:
            self._cells(lowered.target)[...] = True
            self._whole.add(lowered.target)

    def first_gap(self, operand: Operand) -> list[int] | None:
        """The index, in its storage, of an element that has no value."""
        if not operand.tile.size or (cells := self._cells(operand)).all():
            return None
        index = np.unravel_index(cells.argmin(), cells.shape)
        offset = operand.offset + int(np.dot(index, operand.tile.strides))
        return list(map(int, np.unravel_index(offset, operand.storage.tile.shape)))

    def _cells(self, operand: Operand) -> Array:
        if (storage := operand.storage) not in self._marks:
            self._marks[storage] = np.zeros(storage.tile.size, np.bool_)
        return elements_of(operand, self._marks[storage])
