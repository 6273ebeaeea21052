"""Static memory allocation: each buffer goes to the nearest memory with room for its live range."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from npu.compiler.lowering.budget import tensor_area
from npu.compiler.lowering.fusion.buffers import Buffer, Buffers
from npu.compiler.lowering.phasing.tasks import Task
from npu.hardware.spec import CardSpec
from npu.isa.memory import ALIGNMENT, aligned
from npu.isa.schedule import Occupancy
from npu.isa.tile import Space, Tile

SCOPES = (Space.L1, Space.LLB, Space.DDR)  # Nearest first.


def l1_tensor_bytes(spec: CardSpec) -> int:
    """What tensors may take of an NPC's data buffer. The rest is for double-buffered tiles."""
    return spec.l1_data_bytes * 13 // 16 // ALIGNMENT * ALIGNMENT


@dataclass
class _Allocation:
    """Buffers at one address, each of which overwrites the one before in place."""

    buffers: list[Buffer]
    live_range: range
    uses: int

    @property
    def priority(self) -> tuple[bool, int, int]:
        """Slice buffers first, as they were sized to fit; then densely used; then large ones."""
        first = self.buffers[0]
        idleness = (len(self.live_range) // (4 * self.uses)).bit_length()
        return first.whole is None, idleness, -first.size_bytes


class _Memory:
    """A first-fit allocator. A block conflicts with those whose live ranges overlap its own."""

    def __init__(self, area: range, tasks: int, most_blocks: int) -> None:
        self._area = area
        self._blocks = np.empty((4, most_blocks), np.int64)
        self._count = 0
        self.tops = np.full(tasks, area.start)
        self.used_bytes = np.zeros(tasks, np.int64)

    def take(self, size_bytes: int, live_range: range) -> int | None:
        starts, ends, first_times, end_times = self._blocks[:, : self._count]
        meet = np.flatnonzero((first_times < live_range.stop) & (end_times > live_range.start))
        meet = meet[np.argsort(starts[meet], kind="stable")]
        free_from = np.maximum.accumulate(np.append(self._area.start, ends[meet]))
        gaps = np.flatnonzero(starts[meet] - free_from[:-1] >= size_bytes)
        address = int(free_from[gaps[0] if len(gaps) else -1])
        if (end := address + size_bytes) > self._area.stop:
            return None
        self._blocks[:, self._count] = address, end, live_range.start, live_range.stop
        self._count += 1
        during = slice(live_range.start, live_range.stop)
        self.tops[during] = np.maximum(self.tops[during], end)
        self.used_bytes[during] += size_bytes
        return address


class Placement:
    """The addresses of the buffers that `tasks` use. Without `on_chip`, all are in DDR."""

    def __init__(
        self, tasks: Sequence[Task], buffers: Buffers, spec: CardSpec, on_chip: bool = True
    ) -> None:
        self._tasks, self._buffers, self._spec = tasks, buffers, spec
        self._locations: dict[Buffer, tuple[Space, int]] = {}
        self._host_bytes = 0
        for buffer in buffers.all:
            if buffer.for_host:
                self._locations[buffer] = Space.DDR, self._host_bytes
                self._host_bytes += aligned(buffer.size_bytes)

        allocations = sorted(self._allocations(), key=lambda each: each.priority)
        areas = range(l1_tensor_bytes(spec)), tensor_area(spec), range(self._host_bytes, 1 << 62)
        self._memories = {
            scope: _Memory(area, len(tasks), len(allocations))
            for scope, area in zip(SCOPES, areas, strict=True)
        }
        for allocation in allocations:
            self._allocate(allocation, on_chip)

    @property
    def ddr_bytes(self) -> int:
        return int(self._memories[Space.DDR].tops.max(initial=self._host_bytes))

    def scope(self, buffer: Buffer) -> Space:
        return self._locations[buffer][0]

    def tile(self, tile: Tile, npc: int = 0) -> Tile:
        if tile.space is Space.WEIGHTS:
            return tile
        buffer = self._buffers.of(tile)
        scope, address = self._locations[buffer]
        if buffer.owners and scope is not Space.L1:
            address += npc * aligned(buffer.size_bytes)
        return tile.at(scope, address + tile.address - buffer.address)

    def tasks(self) -> list[Task]:
        """The tasks with real addresses, and with the memory that is free during each."""
        l1, llb, ddr = (self._memories[scope] for scope in SCOPES)
        return [
            Task(
                tuple(x.with_tiles(partial(self.tile, npc=n)) for n, x in enumerate(task.kernels)),
                task.per_npc,
                free_llb=range(llb.tops[time], self._spec.llb_bytes),
                free_l1=range(l1.tops[time], self._spec.l1_data_bytes) if task.per_npc else None,
                group=task.group,
                occupancy=Occupancy(
                    self._host_bytes + int(ddr.used_bytes[time]),
                    int(llb.used_bytes[time]),
                    int(l1.used_bytes[time]),
                ),
            )
            for time, task in enumerate(self._tasks)
        ]

    def _allocations(self) -> list[_Allocation]:
        buffers, tasks = self._buffers, self._tasks
        firsts = [task.kernels[0] for task in tasks]  # The others use the same buffers.
        live_ranges = buffers.live_ranges(enumerate(firsts))
        uses = Counter(buffer for kernel in firsts for buffer, _ in buffers.among(kernel.tiles))
        writes = Counter(buffers.of(kernel.expression.target) for kernel in firsts)
        allocations: dict[Buffer, _Allocation] = {}  # By the last of their buffers.
        for buffer, live_range in live_ranges.items():
            if buffer.for_host:
                continue
            allocation = _Allocation([buffer], live_range, uses[buffer])
            old = writes[buffer] == 1 and self._replaced(live_range.start, live_ranges)
            if old:
                before = allocations.pop(old)
                allocation.buffers[:0] = before.buffers
                allocation.live_range = range(before.live_range.start, live_range.stop)
                allocation.uses += before.uses
            allocations[buffer] = allocation
        return list(allocations.values())

    def _replaced(self, time: int, live_ranges: dict[Buffer, range]) -> Buffer | None:
        """An operand whose last use is the task at `time`, and that its result can overwrite."""
        first, *others = map(self._buffers.overwritable, self._tasks[time].kernels)
        dying = (each for each in first if live_ranges[each].stop == time + 1)
        return next((each for each in dying if all(each in some for some in others)), None)

    def _allocate(self, allocation: _Allocation, on_chip: bool) -> None:
        first = allocation.buffers[0]
        nearest = Space.DDR if first.in_ddr or not on_chip else SCOPES[0 if first.owners else 1]
        for scope in SCOPES[SCOPES.index(nearest) :]:
            copies = 1 if scope is Space.L1 else max(first.owners, 1)
            size_bytes = copies * aligned(first.size_bytes)
            address = self._memories[scope].take(size_bytes, allocation.live_range)
            if address is not None:
                self._locations.update(dict.fromkeys(allocation.buffers, (scope, address)))
                return
