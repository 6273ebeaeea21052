"""Weight prefetch: a ring buffer in LLB, and when sysDMA fills it.

Weights enter in the order of their first use, whichever kernel they belong to. In each phase sysDMA
fetches those of the next, and goes on for as long as the NPCs are busy and the ring has room. So
during attention and normalisation it fetches for the GEMMs that follow them. The model's inputs are
read-only too, and come the same way.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npu.compiler.lowering.budget import weight_ring
from npu.hardware.spec import CardSpec
from npu.isa.costs import dma_cycles
from npu.isa.instructions import Copy
from npu.isa.memory import aligned
from npu.isa.tile import Space, Tile


@dataclass(slots=True)
class _Entry:
    fetch: Copy
    start: int  # Positions grow without wrapping round.
    end: int
    first_phase: int
    last_phase: int


class WeightRing:
    """A phase may fill half of the ring, and reuse what is in the half before that."""

    def __init__(self, spec: CardSpec) -> None:
        self._spec, self._memory = spec, weight_ring(spec)
        self._half_bytes = len(self._memory) // 2
        self._entries: list[_Entry] = []
        self._latest: dict[Tile, _Entry] = {}
        self._phase = self._phase_start = self._head = 0

    def start_phase(self, number: int) -> None:
        self._phase, self._phase_start = number, self._head

    def holds(self, weights: Tile) -> bool:
        entry = self._latest.get(weights)
        return entry is not None and entry.start >= self._phase_start - self._half_bytes

    def can_take(self, size_bytes: int) -> bool:
        """Whether a phase that adds nothing else has room for a tile of this size."""
        return 2 * aligned(size_bytes) <= self._half_bytes

    def has_room(self, sizes_bytes: Sequence[int]) -> bool:
        """Whether these fit in this phase. Wrapping round may waste as much as the largest."""
        needed_bytes = sum(sizes_bytes) + max(sizes_bytes, default=0)
        return self._head + needed_bytes <= self._phase_start + self._half_bytes

    def stage(self, weights: Tile, origin: str) -> Tile:
        """Where the current phase finds these weights. Queues their fetch if they are not there."""
        if not self.holds(weights):
            lap_bytes, size_bytes = len(self._memory), aligned(weights.size_bytes)
            if self._head % lap_bytes + size_bytes > lap_bytes:
                self._head += -self._head % lap_bytes
            start, self._head = self._head, self._head + size_bytes
            address = self._memory[start % lap_bytes]
            target = Tile.dense(Space.LLB, address, weights.dtype, weights.shape)
            entry = _Entry(Copy(weights, target, origin), start, self._head, self._phase, 0)
            self._entries.append(entry)
            self._latest[weights] = entry
        entry = self._latest[weights]
        entry.last_phase = self._phase
        return entry.fetch.target

    def fetches(self, spare_cycles: Sequence[float]) -> Iterator[tuple[list[Copy], list[Copy]]]:
        """For each phase, what is fetched during it, and what must wait for room until it ends."""
        entries, lap_bytes = self._entries, len(self._memory)
        fetched = released = 0
        for phase, spare in enumerate(spare_cycles):
            during: list[Copy] = []
            after: list[Copy] = []
            while released < fetched and entries[released].last_phase < phase:
                released += 1
            while fetched < len(entries):
                entry = entries[fetched]
                has_room = entry.end - entries[released].start <= lap_bytes
                cycles = dma_cycles(entry.end - entry.start, self._spec)
                if entry.first_phase > phase + 1 and (not has_room or cycles / 2 > spare):
                    break
                (during if has_room else after).append(entry.fetch)
                fetched, spare = fetched + 1, spare - cycles
            yield during, after
