"""Gives each buffer a memory scope and an address: the nearest memory in which it fits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npu.compiler.lowering.budget import tensor_area
from npu.compiler.lowering.fusion.buffers import Buffer, Buffers
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.phasing.waves import Wave
from npu.hardware.spec import CardSpec
from npu.isa.memory import ALIGNMENT, aligned
from npu.isa.schedule import Occupancy
from npu.isa.tile import Space, Tile

SCOPES = (Space.L1, Space.LLB, Space.DDR)  # Nearest first.


def l1_tensor_bytes(spec: CardSpec) -> int:
    """What tensors may take of an NPC's data buffer. The rest is for the steps' tiles."""
    return spec.l1_data_bytes * 13 // 16 // ALIGNMENT * ALIGNMENT


@dataclass
class _Tenancy:
    """Buffers at one address, each of which is written over the one before."""

    buffers: list[Buffer]
    lifetime: range
    uses: int

    @property
    def priority(self) -> tuple[bool, int, int]:
        """Pieces were cut to fit. Then come tensors that seldom idle; and large ones pack best."""
        first = self.buffers[0]
        idleness = (len(self.lifetime) // (4 * self.uses)).bit_length()
        return first.whole is None, idleness, -first.size_bytes


class _Memory:
    """First fit, among what is there at any time of a lifetime."""

    def __init__(self, area: range, waves: int, most_tenants: int) -> None:
        self._area = area
        self._tenants = np.empty((4, most_tenants), np.int64)
        self._count = 0
        self.tops = np.full(waves, area.start)
        self.used_bytes = np.zeros(waves, np.int64)

    def take(self, size_bytes: int, lifetime: range) -> int | None:
        starts, ends, births, deaths = self._tenants[:, : self._count]
        meet = np.flatnonzero((births < lifetime.stop) & (deaths > lifetime.start))
        meet = meet[np.argsort(starts[meet], kind="stable")]
        free_from = np.maximum.accumulate(np.append(self._area.start, ends[meet]))
        gaps = np.flatnonzero(starts[meet] - free_from[:-1] >= size_bytes)
        address = int(free_from[gaps[0] if len(gaps) else -1])
        if (end := address + size_bytes) > self._area.stop:
            return None
        self._tenants[:, self._count] = address, end, lifetime.start, lifetime.stop
        self._count += 1
        during = slice(lifetime.start, lifetime.stop)
        self.tops[during] = np.maximum(self.tops[during], end)
        self.used_bytes[during] += size_bytes
        return address


class Placement:
    """Of the buffers that `waves` use. Without `on_chip`, all are in DDR."""

    def __init__(
        self, waves: Sequence[Wave], buffers: Buffers, spec: CardSpec, on_chip: bool = True
    ) -> None:
        self._waves, self._buffers, self._spec = waves, buffers, spec
        self._places: dict[Buffer, tuple[Space, int]] = {}
        self._host_bytes = 0
        for buffer in buffers.all:
            if buffer.for_host:
                self._places[buffer] = Space.DDR, self._host_bytes
                self._host_bytes += aligned(buffer.size_bytes)

        tenancies = sorted(self._tenancies(), key=lambda each: each.priority)
        areas = range(l1_tensor_bytes(spec)), tensor_area(spec), range(self._host_bytes, 1 << 62)
        self._memories = {
            scope: _Memory(area, len(waves), len(tenancies))
            for scope, area in zip(SCOPES, areas, strict=True)
        }
        for tenancy in tenancies:
            self._settle(tenancy, on_chip)

    @property
    def ddr_bytes(self) -> int:
        return int(self._memories[Space.DDR].tops.max(initial=self._host_bytes))

    def scope(self, buffer: Buffer) -> Space:
        return self._places[buffer][0]

    def tile(self, tile: Tile, npc: int = 0) -> Tile:
        if tile.space is Space.WEIGHTS:
            return tile
        buffer = self._buffers.of(tile)
        scope, address = self._places[buffer]
        if buffer.owners and scope is not Space.L1:
            address += npc * aligned(buffer.size_bytes)
        return tile.at(scope, address + tile.address - buffer.address)

    def waves(self) -> list[Wave]:
        """With real addresses, and the memory that is free while each runs."""
        l1, llb, ddr = (self._memories[scope] for scope in SCOPES)
        return [
            Wave(
                tuple(self._kernel(kernel, npc) for npc, kernel in enumerate(wave.kernels)),
                wave.private,
                free_llb=range(llb.tops[time], self._spec.llb_bytes),
                free_l1=range(l1.tops[time], self._spec.l1_data_bytes) if wave.private else None,
                group=wave.group,
                occupancy=Occupancy(
                    self._host_bytes + int(ddr.used_bytes[time]),
                    int(llb.used_bytes[time]),
                    int(l1.used_bytes[time]),
                ),
            )
            for time, wave in enumerate(self._waves)
        ]

    def _kernel(self, kernel: Kernel, npc: int) -> Kernel:
        return kernel.with_tiles(lambda tile: self.tile(tile, npc))

    def _tenancies(self) -> list[_Tenancy]:
        buffers, waves = self._buffers, self._waves
        firsts = [wave.kernels[0] for wave in waves]  # The others use the same buffers.
        lifetimes = buffers.lifetimes(enumerate(firsts))
        uses = Counter(buffer for kernel in firsts for buffer, _ in buffers.among(kernel.tiles))
        writes = Counter(buffers.of(kernel.expression.target) for kernel in firsts)
        tenancies: dict[Buffer, _Tenancy] = {}  # By the last of their buffers.
        for buffer, lifetime in lifetimes.items():
            if buffer.for_host:
                continue
            tenancy = _Tenancy([buffer], lifetime, uses[buffer])
            if writes[buffer] == 1 and (old := self._replaced(buffer, lifetime.start, lifetimes)):
                before = tenancies.pop(old)
                whole_life = range(before.lifetime.start, lifetime.stop)
                tenancy = _Tenancy(
                    [*before.buffers, buffer], whole_life, before.uses + uses[buffer]
                )
            tenancies[buffer] = tenancy
        return list(tenancies.values())

    def _replaced(self, buffer: Buffer, time: int, lifetimes: dict[Buffer, range]) -> Buffer | None:
        """An operand that dies as the wave at `time` writes `buffer`, and can lend it its place."""
        first, *others = map(self._buffers.overwritable, self._waves[time].kernels)
        dying = (each for each in first if lifetimes[each].stop == time + 1)
        return next((each for each in dying if all(each in some for some in others)), None)

    def _settle(self, tenancy: _Tenancy, on_chip: bool) -> None:
        first = tenancy.buffers[0]
        nearest = Space.DDR if first.in_ddr or not on_chip else SCOPES[0 if first.owners else 1]
        for scope in SCOPES[SCOPES.index(nearest) :]:
            copies = 1 if scope is Space.L1 else max(first.owners, 1)
            size_bytes = copies * aligned(first.size_bytes)
            if (address := self._memories[scope].take(size_bytes, tenancy.lifetime)) is not None:
                self._places.update(dict.fromkeys(tenancy.buffers, (scope, address)))
                return
