"""Chooses the groups: runs of operators, each with the split that takes the fewest cycles.

Groups end where little is live. For each such place and each split, one walk backwards prices a
typical piece of every group that could end there. The cheapest chain of groups wins.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from npu.compiler.lowering.fusion.buffers import Buffers
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.grouping.estimates import touched_bytes, traffic_cycles, wave_cycles
from npu.compiler.lowering.grouping.operators import Operator, lifetimes_of, live_bytes
from npu.compiler.lowering.grouping.pieces import Split, can_split, splits_of
from npu.compiler.lowering.grouping.placement import Placement
from npu.compiler.lowering.grouping.trials import Trial
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.phasing.waves import Wave
from npu.hardware.spec import CardSpec
from npu.isa.tile import Space

_MAX_SPLIT_FACTOR = 1024
# A graph with thousands of operators gets shorter groups, so that the search stays linear.
_SEARCHED_OPERATORS = 2000
_MIN_REACH = 8


@dataclass(frozen=True)
class Run:
    """The operators of a group, by their numbers, and how they are split."""

    operators: range
    split: Split | None = None
    cycles: float = 0


def choose_groups(
    operators: Sequence[Operator],
    buffers: Buffers,
    spec: CardSpec,
    level: int,
    batch: int,
    host: HostCosts | None,
) -> list[Run]:
    ends = _narrow_places(operators, buffers)
    if level < 2:
        return [Run(range(start, stop)) for start, stop in pairwise([0, *ends])]
    search = _Search(operators, buffers, spec, level, batch, host)
    runs = search.best(ends)
    return search.merged(runs) if level > 2 else runs


def main_kernel(operator: Operator) -> Kernel:
    return max(operator, key=lambda kernel: kernel.expression.target.size)


def _narrow_places(operators: Sequence[Operator], buffers: Buffers) -> list[int]:
    """After how many operators a group may end."""
    live = [math.inf, *live_bytes(operators, buffers, after=True), math.inf]
    alone = [False, *(not all(map(can_split, each)) for each in operators), True]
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
        lifetimes = lifetimes_of(operators, buffers)
        live = live_bytes(operators, buffers, after=True)
        penalty = host.slicing_penalty if host else 1.0
        self._trial = partial(Trial, operators, lifetimes, live, buffers, spec, penalty)
        waves = [Wave((kernel,)) for operator in operators for kernel in operator]
        self._unsplit = Placement(waves, buffers, spec)
        spills = any(self._unsplit.scope(x) is Space.DDR and not x.in_ddr for x in lifetimes)
        self._depth_first = level > 2 and spills
        small_batch = host and batch <= host.small_batch_fraction * spec.npcs_per_cluster
        self._may_split = spills or not small_batch

    def best(self, ends: list[int]) -> list[Run]:
        reach = max(_SEARCHED_OPERATORS // max(len(ends), 1), _MIN_REACH)
        totals = {0: 0.0}
        last_runs: dict[int, Run] = {}
        for previous, end in pairwise([0, *ends]):
            cycles = sum(map(self._unsplit_cycles, self._operators[previous:end]))
            choices = [Run(range(previous, end), None, cycles)]
            for split in self._splits(self._operators[end - 1]):
                trial = self._trial(end, split)
                while trial.start > max(min(end - reach, previous), 0) and trial.extend():
                    if trial.start in totals:
                        choices.append(Run(range(trial.start, end), split, trial.cycles()))
                if not split.private and not trial.spills:
                    break  # Smaller pieces would only fetch the weights more often.
            run = last_runs[end] = min(choices, key=lambda x: totals[x.operators.start] + x.cycles)
            totals[end] = totals[run.operators.start] + run.cycles

        runs: list[Run] = []
        end = len(self._operators)
        while end:
            runs.append(last_runs[end])
            end = runs[-1].operators.start
        return runs[::-1]

    def merged(self, runs: list[Run]) -> list[Run]:
        """Neighbours with the same split become one group, if that is no slower."""
        merged: list[Run] = []
        trial = None
        for run in reversed(runs):
            if run.split and merged and (later := merged[-1]).split == run.split:
                trial = trial or self._trial(later.operators.stop, run.split)
                extended = all(trial.extend() for _ in range(run.operators.start, trial.start))
                if extended and (cycles := trial.cycles()) < run.cycles + later.cycles + 1:
                    merged[-1] = Run(range(trial.start, later.operators.stop), run.split, cycles)
                    continue
            merged.append(run)
            trial = None
        return merged[::-1]

    def _unsplit_cycles(self, operator: Operator) -> float:
        cycles = sum(wave_cycles(kernel, self._spec, private=False) for kernel in operator)
        for buffer, tile in self._buffers.among(tile for each in operator for tile in each.tiles):
            cycles += traffic_cycles(touched_bytes(tile), self._unsplit.scope(buffer), self._spec)
        return cycles

    def _splits(self, last: Operator) -> Iterator[Split]:
        """Private ones, and then shared ones from coarse to fine."""
        if not self._may_split:
            return
        splits = [each for each in splits_of(main_kernel(last)) if each.factor <= _MAX_SPLIT_FACTOR]
        npcs = self._spec.npcs_per_cluster
        for split in splits:
            in_one_round = npcs // 2 < split.factor <= npcs
            if in_one_round or (self._depth_first and split.factor > npcs):
                yield replace(split, private=True)
        if self._depth_first:
            yield from splits
