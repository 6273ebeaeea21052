"""Chooses the groups, and the slicing of each, by dynamic programming on estimated cycles.

A group is consecutive operators, and may end where few bytes are live. For each such boundary and
each slicing, one backward walk prices a typical slice of every group that could end there. The
cheapest sequence of groups wins.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from npu.compiler.lowering.fusion.buffers import Buffers
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.grouping.candidates import CandidateGroup
from npu.compiler.lowering.grouping.cost_model import task_cycles, touched_bytes, traffic_cycles
from npu.compiler.lowering.grouping.operators import Operator, live_bytes, live_ranges_of
from npu.compiler.lowering.grouping.placement import Placement
from npu.compiler.lowering.grouping.slices import Slicing, can_slice, slicings_of
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.phasing.tasks import Task
from npu.hardware.spec import CardSpec
from npu.isa.tile import Space

_MAX_SLICES = 1024
# A graph with thousands of operators gets shorter groups, so that the search stays linear.
_SEARCHED_OPERATORS = 2000
_MIN_LOOKBACK = 8


@dataclass(frozen=True)
class GroupChoice:
    """The operators of a group, by their numbers, with its slicing and estimated cycles."""

    operators: range
    slicing: Slicing | None = None
    cycles: float = 0


def choose_groups(
    operators: Sequence[Operator],
    buffers: Buffers,
    spec: CardSpec,
    level: int,
    batch: int,
    host: HostCosts | None,
) -> list[GroupChoice]:
    ends = _boundaries(operators, buffers)
    if level < 2:
        return [GroupChoice(range(start, stop)) for start, stop in pairwise([0, *ends])]
    search = _Search(operators, buffers, spec, level, batch, host)
    choices = search.best(ends)
    return search.merged(choices) if level > 2 else choices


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


class _Search:
    def __init__(
        self,
        operators: Sequence[Operator],
        buffers: Buffers,
        spec: CardSpec,
        level: int,
        batch: int,
        host: HostCosts | None,
    ) -> None:
        self._operators, self._buffers, self._spec = operators, buffers, spec
        live_ranges = live_ranges_of(operators, buffers)
        live = live_bytes(operators, buffers, after=True)
        penalty = host.slicing_penalty if host else 1.0
        self._candidate = partial(
            CandidateGroup, operators, live_ranges, live, buffers, spec, penalty
        )
        tasks = [Task((kernel,)) for operator in operators for kernel in operator]
        self._unsliced = Placement(tasks, buffers, spec)
        spills = any(self._unsliced.scope(x) is Space.DDR and not x.in_ddr for x in live_ranges)
        self._depth_first = level > 2 and spills
        small_batch = host and batch <= host.small_batch_fraction * spec.npcs_per_cluster
        self._may_slice = spills or not small_batch

    def best(self, ends: list[int]) -> list[GroupChoice]:
        lookback = max(_SEARCHED_OPERATORS // max(len(ends), 1), _MIN_LOOKBACK)
        totals = {0: 0.0}
        last_choices: dict[int, GroupChoice] = {}
        for previous, end in pairwise([0, *ends]):
            cycles = sum(map(self._unsliced_cycles, self._operators[previous:end]))
            options = [GroupChoice(range(previous, end), None, cycles)]
            earliest = max(min(end - lookback, previous), 0)
            for slicing in self._slicings(self._operators[end - 1]):
                candidate = self._candidate(end, slicing)
                while candidate.start > earliest and candidate.extend():
                    if (start := candidate.start) in totals:
                        options.append(GroupChoice(range(start, end), slicing, candidate.cycles()))
                if not slicing.per_npc and not candidate.spills:
                    break  # Smaller slices would only fetch the weights more often.
            choice = min(options, key=lambda x: totals[x.operators.start] + x.cycles)
            last_choices[end], totals[end] = choice, totals[choice.operators.start] + choice.cycles

        choices: list[GroupChoice] = []
        end = len(self._operators)
        while end:
            choices.append(last_choices[end])
            end = choices[-1].operators.start
        return choices[::-1]

    def merged(self, choices: list[GroupChoice]) -> list[GroupChoice]:
        """Merge neighbouring groups that have the same slicing, if that is no slower."""
        merged: list[GroupChoice] = []
        candidate = None
        for choice in reversed(choices):
            if choice.slicing and merged and (later := merged[-1]).slicing == choice.slicing:
                candidate = candidate or self._candidate(later.operators.stop, choice.slicing)
                start, stop = choice.operators.start, later.operators.stop
                extended = all(candidate.extend() for _ in range(start, candidate.start))
                if extended and (cycles := candidate.cycles()) < choice.cycles + later.cycles + 1:
                    merged[-1] = GroupChoice(range(candidate.start, stop), choice.slicing, cycles)
                    continue
            merged.append(choice)
            candidate = None
        return merged[::-1]

    def _unsliced_cycles(self, operator: Operator) -> float:
        cycles = sum(task_cycles(kernel, self._spec, per_npc=False) for kernel in operator)
        for buffer, tile in self._buffers.among(tile for each in operator for tile in each.tiles):
            cycles += traffic_cycles(touched_bytes(tile), self._unsliced.scope(buffer), self._spec)
        return cycles

    def _slicings(self, last: Operator) -> Iterator[Slicing]:
        """Those to try: per-NPC slicings, and then shared ones from coarse to fine."""
        if not self._may_slice:
            return
        slicings = [each for each in slicings_of(main_kernel(last)) if each.factor <= _MAX_SLICES]
        npcs = self._spec.npcs_per_cluster
        for slicing in slicings:
            in_one_round = npcs // 2 < slicing.factor <= npcs
            if in_one_round or (self._depth_first and slicing.factor > npcs):
                yield replace(slicing, per_npc=True)
        if self._depth_first:
            yield from slicings
