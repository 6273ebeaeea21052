"""Static memory allocation: gives every buffer an address, and every kernel its task."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from npu.compiler.ir.primitives import Gather
from npu.compiler.lowering.budget import l1_tensor_bytes, tensor_area
from npu.compiler.lowering.fusion.attention import least_block_bytes
from npu.compiler.lowering.fusion.buffers import Buffer, Buffers
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.grouping.allocation import Block, allocate, allocate_ddr
from npu.compiler.lowering.grouping.distribution import Distribution, distribute
from npu.compiler.lowering.grouping.scopes import Request, Room
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.phasing.tasks import Task
from npu.hardware.spec import CardSpec
from npu.isa.instructions import PANEL
from npu.isa.memory import aligned
from npu.isa.schedule import Occupancy
from npu.isa.tile import Space, Tile

SCOPES = (Space.L1, Space.LLB, Space.DDR)  # Nearest first.


class Scheduled(NamedTuple):
    """A kernel in its turn. Those of one slice, or of one unsliced stretch, share a `region`."""

    kernel: Kernel
    group: int = 0
    region: int = 0


class Placement:
    """Level 0 has all tensors in DDR, level 1 uses LLB too, and the higher ones L1."""

    def __init__(
        self,
        order: Sequence[Scheduled],
        buffers: Buffers,
        spec: CardSpec,
        level: int,
        host: HostCosts | None,
    ) -> None:
        self._order, self._buffers, self._spec = order, buffers, spec
        self._locations: dict[Buffer, tuple[Space, int]] = {}
        self._host_bytes = 0
        for buffer in buffers.all:
            if buffer.for_host:
                self._locations[buffer] = Space.DDR, self._host_bytes
                self._host_bytes += aligned(buffer.size_bytes)

        kernels = [each.kernel for each in order]
        self._distribution = Distribution([0] * len(kernels), {})
        if level > 1:
            least_rows = host.min_share_rows if host else 1
            self._distribution = distribute(kernels, buffers, spec.npcs_per_cluster, least_rows)
        floors = 0, tensor_area(spec).start, self._host_bytes
        # For each memory, during each task: the end of its highest tensor, and the bytes of all.
        self.tops = {x: np.full(len(order), n) for x, n in zip(SCOPES, floors, strict=True)}
        self._used_bytes = {scope: np.zeros(len(order), np.int64) for scope in SCOPES}
        self._live_ranges = buffers.live_ranges(enumerate(kernels))
        for tensors, times in self._regions() if level else ():
            requests, rooms = self._problem(tensors, times)
            self._put(tensors, requests, allocate(requests, rooms, spec), times)
        self.spilt_bytes = np.zeros(len(order) + 1, np.int64)  # Before each task, and after all.
        self._put_in_ddr([x for x in self._live_ranges if x not in self._locations])

    @property
    def ddr_bytes(self) -> int:
        return int(self.tops[Space.DDR].max(initial=self._host_bytes))

    def scope(self, buffer: Buffer) -> Space:
        return self._locations[buffer][0]

    def tile(self, tile: Tile) -> Tile:
        if tile.space is not Space.DDR:
            return tile
        buffer = self._buffers.of(tile)
        scope, address = self._locations[buffer]
        return tile.at(scope, address + tile.address - buffer.address)

    def tasks(self) -> list[Task]:
        """With real addresses, and with the memory that is free during each."""
        tasks = []
        for time, (kernel, group, _) in enumerate(self._order):
            scopes = {self.scope(buffer) for buffer, _ in self._buffers.among(kernel.tiles)}
            l1, llb, ddr = (int(self._used_bytes[scope][time]) for scope in SCOPES)
            tasks.append(
                Task(
                    kernel.with_tiles(self.tile),
                    self._distribution.units[time] if Space.L1 in scopes else 0,
                    free_llb=range(self.tops[Space.LLB][time], self._spec.llb_bytes),
                    free_l1=range(self.tops[Space.L1][time], self._spec.l1_data_bytes),
                    group=group,
                    occupancy=Occupancy(self._host_bytes + ddr, llb, l1),
                )
            )
        return tasks

    def _regions(self) -> Iterator[tuple[list[Buffer], range]]:
        """Each region's own tensors and its tasks, as slices are sized for them; then the rest."""
        regions = [each.region for each in self._order]
        local: dict[int | None, list[Buffer]] = defaultdict(list)
        for buffer, live_range in self._live_ranges.items():
            first, last = regions[live_range[0]], regions[live_range[-1]]
            if not buffer.in_ddr:
                local[first if first == last else None].append(buffer)
        start = 0
        for region, members in groupby(regions):
            yield local[region], range(start, start := start + len(list(members)))
        if local[None]:
            yield local[None], range(len(regions))

    def _problem(
        self, tensors: Sequence[Buffer], times: range
    ) -> tuple[tuple[Request, ...], tuple[Room, ...]]:
        """For tensors that only those tasks use, which they count from zero."""
        buffers, kernels = self._buffers, [self._order[time].kernel for time in times]
        numbers = {buffer: number for number, buffer in enumerate(tensors)}
        uses: dict[Buffer, dict[int, None]] = defaultdict(dict)
        moved: Counter[Buffer] = Counter()
        rooms, area = [], tensor_area(self._spec)
        for time, kernel in enumerate(kernels):
            may_stage = isinstance(kernel.head, Gather)
            for buffer, tile in buffers.among(kernel.tiles):
                uses[buffer][time] = None
                moved[buffer] += _touched_bytes(tile)
                may_stage |= buffer not in numbers
            l1, llb = (int(self.tops[scope][times[time]]) for scope in SCOPES[:2])
            spare_bytes = 0 if may_stage else self._spec.llb_bytes - area.stop
            l1_area = range(l1, _l1_limit(kernel, self._spec))
            rooms.append(Room(l1_area, range(llb, area.stop), spare_bytes))

        writes = Counter(buffers.of(kernel.expression.target) for kernel in kernels)
        requests = []
        for buffer in tensors:
            first, *_ = own = tuple(uses[buffer])
            operands = buffers.overwritable(kernels[first]) if writes[buffer] == 1 else []
            dying = (numbers[x] for x in operands if x in numbers and max(uses[x]) == first)
            sizes = buffer.size_bytes, self._distribution.share_bytes.get(buffer, 0)
            size_bytes, share_bytes = map(aligned, sizes)
            requests.append(Request(size_bytes, share_bytes, own, moved[buffer], next(dying, None)))
        return tuple(requests), tuple(rooms)

    def _put_in_ddr(self, tensors: list[Buffer]) -> None:
        times = range(len(self._order))
        requests = self._problem(tensors, times)[0] if tensors else ()
        self._put(tensors, requests, allocate_ddr(requests, self._host_bytes, len(times)), times)
        for buffer, live in zip(tensors, (each.live_range for each in requests), strict=True):
            if not buffer.in_ddr:
                self.spilt_bytes[live.start + 1 : live.stop] += buffer.size_bytes

    def _put(
        self,
        tensors: Sequence[Buffer],
        requests: Sequence[Request],
        blocks: Sequence[Block | None],
        times: range,
    ) -> None:
        for buffer, request, block in zip(tensors, requests, blocks, strict=True):
            if block:
                scope, address, own = block
                during = slice(times.start + own.start, times.start + own.stop)
                tops, size_bytes = self.tops[scope], request.bytes_in(scope)
                tops[during] = np.maximum(tops[during], address + size_bytes)
                self._used_bytes[scope][during] += size_bytes
                self._locations[buffer] = scope, address


def _touched_bytes(tile: Tile) -> int:
    """The distinct bytes: sliding windows and broadcasts repeat elements, which move once."""
    start, end = tile.extent
    return min(tile.size_bytes, end - start)


def _l1_limit(kernel: Kernel, spec: CardSpec) -> int:
    """What tensors may take of L1 while it runs. It needs two rows, or a head's keys and values."""
    most_bytes, expression = l1_tensor_bytes(spec), kernel.expression
    if kernel.prologue:
        matrices = (stage.head_operands[1] for stage in (kernel.prologue[0], kernel))
        head_bytes = sum(math.prod(x.shape[-2:]) * x.dtype.size_bytes for x in matrices)
        most_bytes -= head_bytes if head_bytes <= most_bytes else 0
        return min(most_bytes, spec.l1_data_bytes - least_block_bytes(kernel))
    row = max(math.prod(expression.shape[axis] for axis in expression.row_axes), PANEL)
    row_bytes = sum(aligned(row * tile.dtype.size_bytes) for tile in kernel.tiles)
    return min(most_bytes, spec.l1_data_bytes - 2 * row_bytes)
