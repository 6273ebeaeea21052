"""Finds races, and reads of what nothing wrote, at the lines of a kernel that cause them."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from npu.compiler.custom.engines import Work
from npu.compiler.custom.tiles import MisuseError, Operand, Store, elements_of
from npu.compiler.ir.custom_form import Line
from npu.isa.dtypes import Array
from npu.isa.program import Phase
from npu.isa.verification.races import find_race


class Lane(NamedTuple):
    """What one NPC does, or asks of one sysDMA, between two barriers. It is done in order."""

    npc: int
    dma: str | None
    works: list[Work]

    def __str__(self) -> str:
        return f"{self.dma} for NPC {self.npc}" if self.dma else f"NPC {self.npc}"


def check_races(lanes: Sequence[Lane], place: Callable[[Line], str]) -> None:
    """Stricter than the verifier, for which the order of the NPCs' DMAs happens to be fixed."""
    if not _race([lane.works for lane in lanes]):
        return
    ours, theirs = next((a, b) for a, b in combinations(lanes, 2) if _race([a.works, b.works]))
    first = _first_racing(ours.works, theirs.works)
    second = _first_racing(theirs.works, [first])
    # A reader is blamed, since the missing barrier nearly always belongs just before it.
    if first.target.store in [each.store for each in second.reads]:
        ours, first, theirs, second = theirs, second, ours, first
    store = second.target.store
    reads = store in [each.store for each in first.reads]
    advice = "put a barrier between them" if reads else "give each NPC a part of its own"
    raise MisuseError(
        first.line,
        f"a race: {ours} {'reads' if reads else 'writes'} part of {store.name} that {theirs} "
        f"writes at {place(second.line)}; {advice}",
    )


def _first_racing(works: Sequence[Work], others: Sequence[Work]) -> Work:
    return works[
        bisect_left(range(len(works)), True, key=lambda n: _race([works[: n + 1], others]))
    ]


def _race(lists: Sequence[Sequence[Work]]) -> bool:
    npcs = tuple(tuple(x for work in works for x in work.instructions) for works in lists)
    return find_race(Phase(npcs=npcs)) is not None


class Written:
    """Which elements have a value. The others hold whatever an earlier run left there."""

    def __init__(self) -> None:
        self._marks: dict[Store, Array] = {}
        self._whole: set[Operand] = set()

    def follow(self, work: Work) -> None:
        for operand in work.reads:
            if not operand.store.is_input and operand not in self._whole:
                if (index := self.first_gap(operand)) is not None:
                    raise MisuseError(
                        work.line,
                        f"it reads {operand}, but nothing has written element {index} of that",
                    )
                self._whole.add(operand)
        if work.target not in self._whole:
            self._cells(work.target)[...] = True
            self._whole.add(work.target)

    def first_gap(self, operand: Operand) -> list[int] | None:
        """The index, in its store, of an element that has no value."""
        if not operand.tile.size or (cells := self._cells(operand)).all():
            return None
        index = np.unravel_index(cells.argmin(), cells.shape)
        offset = operand.offset + int(np.dot(index, operand.tile.strides))
        return list(map(int, np.unravel_index(offset, operand.store.tile.shape)))

    def _cells(self, operand: Operand) -> Array:
        if (store := operand.store) not in self._marks:
            self._marks[store] = np.zeros(store.tile.size, np.bool_)
        return elements_of(operand, self._marks[store])
