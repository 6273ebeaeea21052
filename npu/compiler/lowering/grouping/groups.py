"""Chooses the groups, and the slicing of each, by dynamic programming on estimated cycles.

A group is consecutive operators, and may end where few bytes are live. Only a graph whose tensors
spill to DDR is sliced. Each size of slice is priced once for the whole graph, so a group costs the
sum of its operators, plus its halos, plus its live-in and live-out tensors if LLB has no room.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product

import numpy as np

from npu.compiler.lowering.fusion.buffers import Buffer, Buffers
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.grouping.cost_model import SliceCosts, place_slice, price
from npu.compiler.lowering.grouping.operators import Operator, live_bytes, live_ranges_of
from npu.compiler.lowering.grouping.slices import (
    GroupSlice,
    Portion,
    Slicing,
    can_slice,
    elements,
    portion_of,
)
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.tiling.shares import even_sizes
from npu.hardware.spec import CardSpec
from npu.isa.dtypes import Array

# These three bound the search's time, and the program's size.
_MAX_SLICES = 1024
_MAX_OPERATORS_WITH_HALOS = 48
_GROWTH = 1.25  # Of the number of slices, from one candidate to the next.

_WHOLE = Portion(0, 1, 1)
_ON_CHIP, _IN_DDR = range(2)


@dataclass(frozen=True)
class GroupChoice:
    """The operators of a group, by their numbers, and its slicing."""

    operators: range
    slicing: Slicing | None = None


def choose_groups(
    operators: Sequence[Operator],
    buffers: Buffers,
    spec: CardSpec,
    level: int,
    batch: int,
    host: HostCosts | None,
) -> list[list[GroupChoice]]:
    """One way to group them, or two if only placement can tell which is better.

    The first counts on LLB for the tensors between groups where it seems to have room. The second
    never does.
    """
    bounds = [0, *_boundaries(operators, buffers)]
    whole = place_slice(operators, _WHOLE, buffers, spec, host) if level > 2 else None
    if whole is None or not whole.spilt_bytes.any():
        return [[GroupChoice(range(*each)) for each in pairwise(bounds)]]
    search = _Search(operators, buffers, spec, batch, host)
    costs = price(whole, spec, host, map(len, operators))
    hopeful, safe = (search.best(bounds, costs, uses_llb) for uses_llb in (True, False))
    return [hopeful] if hopeful == safe else [hopeful, safe]


def main_kernel(operator: Operator) -> Kernel:
    return max(operator, key=lambda kernel: kernel.expression.target.size)


def _boundaries(operators: Sequence[Operator], buffers: Buffers) -> list[int]:
    """Where a group may end: at local minima of live bytes, and around what cannot be sliced."""
    live = [math.inf, *live_bytes(operators, buffers, after=True), math.inf]
    alone = [False, *(not all(map(can_slice, each)) for each in operators), True]
    return [
        end
        for end in range(1, len(operators) + 1)
        if live[end] <= min(live[end - 1], live[end + 1]) or alone[end] or alone[end + 1]
    ]


def _later_reads(operators: Sequence[Operator], buffers: Buffers) -> Array:
    """Before each operator: the bytes that will be read of the tensors that are live."""
    changes, live_ranges = np.zeros(len(operators) + 2), live_ranges_of(operators, buffers)
    for time, operator in enumerate(operators):
        for buffer, tile in buffers.among(tile for kernel in operator for tile in kernel.reads):
            if not buffer.for_host:
                changes[live_ranges[buffer].start + 1] += min(tile.size_bytes, buffer.size_bytes)
                changes[time + 1] -= min(tile.size_bytes, buffer.size_bytes)
    return np.cumsum(changes[:-1])


@dataclass(frozen=True)
class _Walk:
    """For each operator from `start` to a group's end: its work, over that of its portion."""

    start: int
    redundancies: Array

    def before(self, end: int) -> Array:
        return self.redundancies[: end - self.start]


class _Search:
    def __init__(
        self,
        operators: Sequence[Operator],
        buffers: Buffers,
        spec: CardSpec,
        batch: int,
        host: HostCosts | None,
    ) -> None:
        self._operators, self._buffers, self._spec = operators, buffers, spec
        self._batch, self._host = max(batch, 1), host
        self._live_ranges = live_ranges_of(operators, buffers)
        self._live_bytes = np.array([0, *live_bytes(operators, buffers, after=True)])
        self._store_cycles = self._live_bytes / spec.ddr_bytes_per_cycle
        self._load_cycles = _later_reads(operators, buffers) / spec.ddr_bytes_per_cycle
        self._tables: dict[Portion, SliceCosts] = {}
        self._options = [None, *self._slicings()]
        self._walks: dict[tuple[int, Portion], _Walk] = {}

    def best(self, bounds: list[int], whole: SliceCosts, uses_llb: bool) -> list[GroupChoice]:
        """Works backwards. `totals` has the least cycles from each operator to the graph's end.

        Its first axis is where the live tensors are before that operator: on the chip, or in DDR.
        """
        totals = np.full((2, len(self._operators) + 1), np.inf)
        totals[:, -1] = 0
        chosen = np.zeros((*totals.shape, 3), int)  # The group's end, slicing and live-out scope.
        walks: dict[Portion, _Walk] = {}
        for previous, end in reversed(list(pairwise(bounds))):
            for number, option in enumerate(self._options):
                if option is None:
                    start, cycles = previous, self._unsliced_cycles(previous, end, whole)
                else:
                    portion = self._typical(option[0].sizes[0], option[0].whole)
                    walk = walks.get(portion)
                    # Up to its first halo, a walk from a later end is the same as one from here.
                    if not walk or walk.start >= end or walk.before(end)[-1] > 1:
                        walk = self._walks.get((end, portion)) or self._walk(end, portion)
                        walks[portion] = self._walks[end, portion] = walk
                    start, cycles = walk.start, self._sliced_cycles(walk, end, option[1], uses_llb)
                for before, after in product((_ON_CHIP, _IN_DDR), repeat=2):
                    sums = cycles[before, after] + totals[after, end]
                    span = slice(start, start + len(sums))
                    is_better = sums < totals[before, span] - 1
                    totals[before, span][is_better] = sums[is_better]
                    chosen[before, span][is_better] = end, number, after

        choices, start, scope = [], 0, _ON_CHIP
        while start < len(self._operators):
            end, number, scope = chosen[scope, start].tolist()
            option = self._options[number]
            choices.append(GroupChoice(range(start, end), option[0] if option else None))
            start = end
        return choices

    def _unsliced_cycles(self, start: int, end: int, whole: SliceCosts) -> Array:
        """By the scopes of its live-in and live-out tensors. `whole` has priced its own spills."""
        shares = 1 - whole.spilt_bytes[[start, end]] / np.maximum(self._live_bytes[[start, end]], 1)
        loads, stores = self._load_cycles[start] * shares[0], self._store_cycles[end] * shares[1]
        cycles = float(whole.cycles[start:end].sum())
        return np.array([[[cycles + load + store] for store in (0, stores)] for load in (0, loads)])

    def _sliced_cycles(self, walk: _Walk, end: int, costs: SliceCosts, uses_llb: bool) -> Array:
        """Likewise, for the groups that end at `end` and start at each operator of the walk."""
        span, penalty = slice(walk.start, end), self._host.slicing_penalty if self._host else 1.0
        cycles = penalty * np.cumsum((costs.cycles[span] * walk.before(end))[::-1])[::-1]
        loads, stores = self._load_cycles[span], self._store_cycles[end]
        # In LLB, they stay from the first slice to the last, beside the slices' own tensors.
        room = np.minimum.accumulate(costs.free_llb_bytes[span][::-1])[::-1].clip(0)
        live_in, live_out = self._live_bytes[span], self._live_bytes[end]

        def if_fits(size_bytes: Array, added: Array | float) -> Array:
            return np.where(size_bytes <= room * uses_llb, cycles + added, np.inf)

        return np.array(
            [
                [if_fits(live_in + live_out, 0), if_fits(live_in, stores)],
                [if_fits(live_out, loads), cycles + loads + stores],
            ]
        )

    def _walk(self, end: int, portion: Portion) -> _Walk:
        """It stops where halos have doubled the work, since they only grow."""
        group_slice = GroupSlice(portion, self._buffers, partial(self._is_live_out, end))
        cycles = self._tables[portion].cycles
        redundancies: list[float] = []
        useful = extra = 0.0
        with_halos = 0
        for number in reversed(range(end)):
            operator = self._operators[number]
            is_costly = extra > useful or with_halos >= _MAX_OPERATORS_WITH_HALOS
            if is_costly or not all(map(can_slice, operator)):
                break
            work = sum(map(elements, group_slice.parts_of(operator)))
            least = sum(elements(portion_of(each, portion)) for each in operator)
            redundancies.append(redundancy := max(work / least, 1))
            useful += cycles[number]
            extra += cycles[number] * (redundancy - 1)
            with_halos += redundancy > 1
        return _Walk(end - len(redundancies), np.array(redundancies[::-1]))

    def _is_live_out(self, end: int, buffer: Buffer) -> bool:
        return buffer.in_ddr or self._live_ranges[buffer].stop > end

    def _slicings(self) -> Iterator[tuple[Slicing, SliceCosts]]:
        """From coarse to fine, each with the costs of all its slices together."""
        least = math.inf
        for slicing in _even_slicings(self._batch):
            counts = Counter(slicing.sizes)
            tables = [self._table(size, slicing.whole) for size in counts]
            cycles = sum(x.cycles * n for x, n in zip(tables, counts.values(), strict=True))
            yield slicing, tables[0]._replace(cycles=np.asarray(cycles))
            if not tables[0].spilt_bytes.any() and np.sum(cycles) >= least:
                return  # Smaller slices would only fetch the weights more often.
            least = min(least, np.sum(cycles))

    def _typical(self, size: int, whole: int) -> Portion:
        """Of the slices of one item, one in the middle has a halo on both sides."""
        start = (whole // self._batch - 1) // 2
        return Portion(start, start + size, whole)

    def _table(self, size: int, whole: int) -> SliceCosts:
        if (portion := self._typical(size, whole)) not in self._tables:
            operators = self._operators
            if whole > self._batch:  # Padding lies at an item's ends, far from this portion.
                operators = [(main_kernel(each),) for each in operators]
            placement = place_slice(operators, portion, self._buffers, self._spec, self._host)
            self._tables[portion] = price(placement, self._spec, self._host, map(len, operators))
        return self._tables[portion]


def _even_slicings(batch: int) -> Iterator[Slicing]:
    """Ever fewer items in a slice, and then ever smaller parts of one item."""
    count, size = 1, batch
    while size > 1:
        size = min(math.ceil(batch / max(count + 1, int(count * _GROWTH))), size - 1)
        if (count := math.ceil(batch / size)) > _MAX_SLICES:
            return
        yield Slicing(even_sizes(batch, count))
    parts = 2
    while batch * parts <= _MAX_SLICES:
        yield Slicing((1,) * (batch * parts))
        parts = math.ceil(parts * _GROWTH)
