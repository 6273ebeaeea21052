"""Gives tensors their addresses, by first fit over live ranges."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from npu.compiler.lowering.grouping.scopes import Request, Room, choose_scopes, traffic_cycles
from npu.hardware.spec import CardSpec
from npu.isa.tile import Space

_Areas = dict[Space, list[range]]  # The addresses that are available during each task.
_Order = Callable[[Request], int]
_ORDERS: tuple[_Order, ...] = (
    lambda request: -request.size_bytes,
    lambda request: -len(request.live_range),
    lambda request: request.live_range.start,
    lambda request: -request.live_range.stop,
)


class Block(NamedTuple):
    """Its `times` leave out a task in which it shares its address with another, in place."""

    scope: Space
    address: int
    times: range


class _Memory:
    """A first-fit allocator."""

    def __init__(self, areas: Sequence[range]) -> None:
        self._floors, self._limits = np.array([(x.start, x.stop) for x in areas]).reshape(-1, 2).T
        self._blocks = np.empty((4, 16), np.int64)
        self._count = 0

    def first_fit(self, size_bytes: int, times: range, lowest: int = 0) -> int | None:
        """The lowest address from `lowest` up that no block has at any of these times."""
        during = slice(times.start, times.stop)
        starts, ends, first_times, end_times = self._blocks[:, : self._count]
        meet = np.flatnonzero((first_times < times.stop) & (end_times > times.start))
        meet = meet[np.argsort(starts[meet], kind="stable")]
        floor = self._floors[during].max(initial=lowest)
        free_from = np.maximum.accumulate(np.append(floor, ends[meet]))
        gaps = np.flatnonzero(starts[meet] - free_from[:-1] >= size_bytes)
        address = int(free_from[gaps[0] if len(gaps) else -1])
        return None if (self._limits[during] < address + size_bytes).any() else address

    def put(self, address: int, size_bytes: int, times: range) -> None:
        if self._count == self._blocks.shape[1]:
            self._blocks = np.tile(self._blocks, 2)
        self._blocks[:, self._count] = address, address + size_bytes, times.start, times.stop
        self._count += 1


@lru_cache(maxsize=4)  # A group's slices have one or two sizes.
def allocate(
    requests: tuple[Request, ...], rooms: tuple[Room, ...], spec: CardSpec
) -> tuple[Block | None, ...]:
    """Where each goes in L1 or LLB. None means DDR."""
    scopes = choose_scopes(requests, rooms, spec)
    in_ddr = {number for number, scope in enumerate(scopes) if scope is Space.DDR}
    while True:
        staging = {time for number in in_ddr for time in requests[number].uses}
        llb = [x.llb if time in staging else x.all_llb for time, x in enumerate(rooms)]
        blocks = _best_fit(
            requests, scopes, {Space.L1: [x.l1 for x in rooms], Space.LLB: llb}, spec
        )
        # If a tensor found no gap, the tasks that use it need staging buffers after all.
        lost = {number for number, block in enumerate(blocks) if block is None} - in_ddr
        if not any(rooms[time].spare_bytes for number in lost for time in requests[number].uses):
            return blocks
        in_ddr |= lost


def allocate_ddr(requests: Sequence[Request], start: int, tasks: int) -> list[Block]:
    areas, scopes = {Space.DDR: [range(start, 1 << 62)] * tasks}, [Space.DDR] * len(requests)
    return list(filter(None, _first_fits(requests, scopes, areas, _ORDERS[0])))


def _best_fit(
    requests: Sequence[Request], scopes: Sequence[Space | None], areas: _Areas, spec: CardSpec
) -> tuple[Block | None, ...]:
    """If fragmentation keeps a tensor from its scope, other orders may do better."""
    cycles = {}
    for order in _ORDERS:
        blocks = _first_fits(requests, scopes, areas, order)
        found = [block.scope if block else Space.DDR for block in blocks]
        if all(wanted in (None, scope) for wanted, scope in zip(scopes, found, strict=True)):
            return blocks
        pairs = zip(requests, found, strict=True)
        cycles[blocks] = sum(traffic_cycles(x.moved_bytes, scope, spec) for x, scope in pairs)
    return min(cycles, key=cycles.__getitem__)


def _first_fits(
    requests: Sequence[Request], scopes: Sequence[Space | None], areas: _Areas, key: _Order
) -> tuple[Block | None, ...]:
    """A tensor for which its scope has no gap, or that has no scope, gets the nearest gap."""
    memories = {scope: _Memory(each) for scope, each in areas.items()}
    successors = {each.overwrites: number for number, each in enumerate(requests)}
    blocks: dict[int | None, Block] = {}

    def take(number: int, scope: Space) -> None:
        request, memory = requests[number], memories[scope]
        neighbours = blocks.get(request.overwrites), blocks.get(successors.get(number))
        if request.bytes_in(scope) and (block := _block(request, scope, memory, *neighbours)):
            memory.put(block.address, request.bytes_in(scope), block.times)
            blocks[number] = block

    order = sorted(range(len(requests)), key=lambda number: key(requests[number]))
    for number in order:
        if (scope := scopes[number]) and scope in memories:
            take(number, scope)
    for number, scope in product(order, memories):
        if number not in blocks and scopes[number] is not Space.DDR:
            take(number, scope)
    return tuple(map(blocks.get, range(len(requests))))


def _block(
    request: Request, scope: Space, memory: _Memory, before: Block | None, after: Block | None
) -> Block | None:
    """In place of the block `before` or `after` it if that is free, and else the first fit."""
    size_bytes, live = request.bytes_in(scope), request.live_range
    first, last = (x.address if x and x.scope is scope else None for x in (before, after))
    for address in (first, last):
        times = range(live.start + (address == first), live.stop - (address == last))
        if address is not None and memory.first_fit(size_bytes, times, address) == address:
            return Block(scope, address, times)
    address = memory.first_fit(size_bytes, live)
    return None if address is None else Block(scope, address, live)
