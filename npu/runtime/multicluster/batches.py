"""A model split by its batch: each cluster has all the weights, and takes some of the rows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.multicluster.plan import share_rows, with_rows
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array
from npu.isa.status import Outcome, Status
from npu.runtime.device.background import mapped_on_threads
from npu.runtime.device.clock import card_clock
from npu.runtime.device.threads import usable_cores
from npu.runtime.execution.model import LoadedModel, team_of
from npu.runtime.execution.placement import Placement
from npu.runtime.multicluster.model import Placed, Run, SplitModel, Step
from npu.runtime.programs.cache import Make
from npu.runtime.programs.executables import Variant
from npu.runtime.programs.signature import Sizes


class _Share(NamedTuple):
    outcome: Outcome
    outputs: list[Placed]
    card_ns: float


class BatchSplit(SplitModel):
    """The model must keep its rows apart. A share whose cluster is dead or busy takes another."""

    def __init__(
        self, compiled: CompiledModel, count: int, make: Make, placement: Placement
    ) -> None:
        self._whole, clusters = placement.load(compiled, make), placement.clusters
        super().__init__(compiled, clusters, [self._whole])
        self._count, self._threads = count, placement.threads or usable_cores()
        self._positions = {info.name: n for n, info in enumerate(self.outputs)}
        # Each share looks first among clusters that the others come to last.
        own = [clusters[number::count] for number in range(count)]
        self._choices = [list(dict.fromkeys([*each, *clusters])) for each in own]

    def _programs(self, sizes: Sizes) -> list[tuple[LoadedModel, Variant]]:
        shares = share_rows(sizes, self._count)
        return [(self._whole, self._variant(sizes, rows, half=True)) for rows in shares]

    def _variant(self, sizes: Sizes, rows: range, half: bool) -> Variant:
        return Variant(with_rows(sizes, len(rows)), self._clusters[0].spec, half)

    def _attempt(self, run: Run, half: bool) -> tuple[Outcome, dict[str, Array]]:
        rows = share_rows(run.sizes, self._count)
        at_once = min(len(rows), self._threads)
        team = team_of(self._threads // at_once)
        steps = [
            Step([x._replace(data=x.data[own.start : own.stop]) for x in run.inputs], team)
            for own in rows
        ]
        variants = [self._variant(run.sizes, own, half) for own in rows]
        for variant in variants:  # On this thread, where Ctrl-C can interrupt the compiler.
            self._whole.programs.get(variant)
        work = partial(self._run_share, run, steps, variants)
        shares = _side_by_side(work, steps, at_once)
        card_clock.catch_up(card_clock.now_ns + _longest_ns(steps, shares))
        stopped = [each.outcome for each in shares if each.outcome.status is not Status.OK]
        if stopped:
            return min(stopped, key=lambda outcome: outcome.status is Status.CANCELLED), {}
        pieces = zip(*([x.data for x in each.outputs] for each in shares), strict=True)
        return Outcome(), dict(zip(run.wanted, map(np.concatenate, pieces), strict=True))

    def _run_share(
        self, run: Run, steps: Sequence[Step], variants: Sequence[Variant], number: int
    ) -> _Share:
        """One that fails cancels the rest, whose work would be thrown away."""
        wanted = [self._positions[name] for name in run.wanted]
        start_ns, has_failed = card_clock.now_ns, True
        try:
            outcome, outputs = steps[number].run(
                self._whole, self._choices[number], variants[number], wanted
            )
            for each in outputs:
                each.send_to(run.home)
            has_failed = outcome.status is not Status.OK
            return _Share(outcome, outputs, card_clock.now_ns - start_ns)
        finally:
            card_clock.now_ns = start_ns  # On the card the shares overlap, whatever the host does.
            if has_failed:
                _cancel([step for step in steps if step is not steps[number]])


def _side_by_side(
    work: Callable[[int], _Share], steps: Sequence[Step], threads: int
) -> list[_Share]:
    """However it ends, even by Ctrl-C, no step is still running."""
    if threads == 1:
        return [work(number) for number in range(len(steps))]
    with mapped_on_threads(work, range(len(steps)), threads, "npu-share") as shares:
        try:
            return list(shares)
        except BaseException:
            _cancel(steps)
            raise


def _cancel(steps: Sequence[Step]) -> None:
    for step in steps:
        step.cancel()


def _longest_ns(steps: Sequence[Step], shares: Sequence[_Share]) -> float:
    """Shares that took the same cluster ran one after another."""
    busy_ns: defaultdict[HeldCluster | None, float] = defaultdict(float)
    for step, share in zip(steps, shares, strict=True):
        busy_ns[step.cluster] += share.card_ns
    return max(busy_ns.values())
