"""When each instruction of a program would run on the card."""

from dataclasses import dataclass
from typing import NamedTuple

from npu.isa.costs import Engine
from npu.isa.instructions import Instruction

# An instruction's engine, and the cycles of its phase at which it starts and ends.
Span = tuple[Engine, float, float]


class Event(NamedTuple):
    """`npc` is None for a sysDMA. Times are cycles since the program's start."""

    phase: int
    npc: int | None
    engine: Engine
    start: float
    end: float
    instruction: Instruction


@dataclass(frozen=True)
class Timeline:
    """`phase_ends` has the cycle at which each phase's barrier lets the next begin."""

    events: tuple[Event, ...]
    phase_ends: tuple[float, ...]

    @property
    def cycles(self) -> float:
        return self.phase_ends[-1] if self.phase_ends else 0
