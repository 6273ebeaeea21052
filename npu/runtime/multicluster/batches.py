"""Data parallelism: each cluster has all the weights, and runs one shard of the batch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.multicluster.plan import share_rows, with_rows
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array
from npu.isa.status import LaunchResult, Status
from npu.runtime.device.background import mapped_on_threads
from npu.runtime.device.clock import card_clock
from npu.runtime.device.threads import usable_cores
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.execution.model import LoadedModel, team_of
from npu.runtime.execution.outcomes import failure
from npu.runtime.multicluster.model import ClusterLaunch, PlacedTensor, SplitModel, SplitRun
from npu.runtime.programs.cache import ProgramFactory
from npu.runtime.programs.executables import Variant
from npu.runtime.programs.signature import Sizes


class _ShardResult(NamedTuple):
    outcome: LaunchResult
    outputs: list[PlacedTensor]
    card_ns: float


class BatchSplit(SplitModel):
    """The rows must be independent. A shard whose cluster is dead or busy takes another."""

    def __init__(
        self, compiled: CompiledModel, count: int, make: ProgramFactory, target: LoadTarget
    ) -> None:
        self._whole, clusters = target.load(compiled, make), target.clusters
        super().__init__(clusters, [self._whole])
        self._count, self._threads = count, target.threads or usable_cores()
        self._positions = {info.name: n for n, info in enumerate(self.outputs)}
        # Each shard prefers clusters of its own, and then takes any.
        own = [clusters[number::count] for number in range(count)]
        self._choices = [list(dict.fromkeys([*each, *clusters])) for each in own]

    def _programs(self, sizes: Sizes) -> list[tuple[LoadedModel, Variant]]:
        shards = share_rows(sizes, self._count)
        return [(self._whole, self._variant(sizes, rows, half=True)) for rows in shards]

    def _variant(self, sizes: Sizes, rows: range, half: bool) -> Variant:
        return Variant(with_rows(sizes, len(rows)), self._clusters[0].spec, half)

    def _attempt(self, run: SplitRun, half: bool) -> dict[str, Array]:
        rows = share_rows(run.sizes, self._count)
        at_once = min(len(rows), self._threads)
        team = team_of(self._threads // at_once)
        launches = [
            ClusterLaunch([x._replace(data=x.data[own.start : own.stop]) for x in run.inputs], team)
            for own in rows
        ]
        variants = [self._variant(run.sizes, own, half) for own in rows]
        for variant in variants:  # On this thread, where Ctrl-C can interrupt the compiler.
            self._whole.programs.get(variant)
        work = partial(self._run_shard, run, launches, variants)
        shards = _in_parallel(work, launches, at_once)
        card_clock.catch_up(card_clock.now_ns + _longest_ns(launches, shards))
        stopped = [each.outcome for each in shards if each.outcome.status is not Status.OK]
        if stopped:
            raise failure(min(stopped, key=lambda outcome: outcome.status is Status.CANCELLED))
        columns = zip(*([x.data for x in each.outputs] for each in shards), strict=True)
        return dict(zip(run.wanted, map(np.concatenate, columns), strict=True))

    def _run_shard(
        self, run: SplitRun, launches: list[ClusterLaunch], variants: list[Variant], number: int
    ) -> _ShardResult:
        """A shard that fails cancels the others, whose results would be discarded."""
        wanted = [self._positions[name] for name in run.wanted]
        start_ns, has_failed = card_clock.now_ns, True
        try:
            outcome, outputs = launches[number].run(
                self._whole, self._choices[number], variants[number], wanted
            )
            for each in outputs:
                each.send_to(run.destination)
            has_failed = outcome.status is not Status.OK
            return _ShardResult(outcome, outputs, card_clock.now_ns - start_ns)
        finally:
            card_clock.now_ns = start_ns  # On the card the shards overlap, whatever the host does.
            if has_failed:
                for other in (*launches[:number], *launches[number + 1 :]):
                    other.cancel()


def _in_parallel(
    work: Callable[[int], _ShardResult], launches: Sequence[ClusterLaunch], threads: int
) -> list[_ShardResult]:
    """However it ends, even by Ctrl-C, no launch is still running afterwards."""
    if threads == 1:
        return [work(number) for number in range(len(launches))]
    with mapped_on_threads(work, range(len(launches)), threads, "npu-shard") as shards:
        try:
            return list(shards)
        except BaseException:
            for launch in launches:
                launch.cancel()
            raise


def _longest_ns(launches: Sequence[ClusterLaunch], shards: Sequence[_ShardResult]) -> float:
    """Modelled time of the slowest cluster. Shards on one cluster ran one after another."""
    busy_ns: defaultdict[HeldCluster | None, float] = defaultdict(float)
    for launch, shard in zip(launches, shards, strict=True):
        busy_ns[launch.cluster] += shard.card_ns
    return max(busy_ns.values())
