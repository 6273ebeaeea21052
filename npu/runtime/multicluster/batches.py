"""Data parallelism: each cluster has all the weights, and runs one shard of the batch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from npu.cancellation import Cancellation, on_cancel
from npu.compiler.compiled import CompiledModel
from npu.compiler.multicluster.plan import share_rows, with_rows
from npu.errors import RunCancelledError
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array
from npu.runtime.device.background import mapped_on_threads
from npu.runtime.device.clock import card_clock
from npu.runtime.device.threads import usable_cores
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.execution.model import LoadedModel, team_of
from npu.runtime.multicluster.model import ClusterLaunch, PlacedTensor, SplitModel, SplitRun
from npu.runtime.programs.cache import ProgramFactory
from npu.runtime.programs.executables import Variant
from npu.runtime.programs.signature import Sizes


class _ShardResult(NamedTuple):
    outputs: list[PlacedTensor]
    card_ns: float


class BatchSplit(SplitModel):
    """The rows must be independent. A shard whose cluster is dead or busy takes another."""

    def __init__(
        self, compiled: CompiledModel, count: int, make: ProgramFactory, target: LoadTarget
    ) -> None:
        self._whole, clusters = target.load(compiled, make), target.clusters
        super().__init__(clusters, [self._whole], count)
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
        shards = _in_parallel(work, len(launches), at_once)
        card_clock.catch_up(card_clock.now_ns + _longest_ns(launches, shards))
        columns = zip(*([x.data for x in each.outputs] for each in shards), strict=True)
        return dict(zip(run.wanted, map(np.concatenate, columns), strict=True))

    def _run_shard(
        self, run: SplitRun, launches: list[ClusterLaunch], variants: list[Variant], number: int
    ) -> _ShardResult:
        wanted = [self._positions[name] for name in run.wanted]
        start_ns = card_clock.now_ns
        try:
            outputs = launches[number].run(
                self._whole, self._choices[number], variants[number], wanted
            )
            for each in outputs:
                each.send_to(run.destination)
            return _ShardResult(outputs, card_clock.now_ns - start_ns)
        finally:
            card_clock.now_ns = start_ns  # On the card the shards overlap, whatever the host does.


def _in_parallel(
    work: Callable[[int], _ShardResult], count: int, threads: int
) -> list[_ShardResult]:
    """A shard that fails cancels the others. However it ends, even by Ctrl-C, all have stopped."""
    if threads == 1:
        return [work(number) for number in range(count)]
    token = Cancellation()

    def unless_cancelled(number: int) -> _ShardResult | None:
        try:
            with token.scope():
                return work(number)
        except RunCancelledError:
            return None
        except BaseException:
            token.cancel()
            raise

    with (
        on_cancel(token.cancel),
        mapped_on_threads(
            unless_cancelled, range(count), threads, "npu-shard", token.cancel
        ) as results,
    ):
        shards = list(filter(None, results))
    if len(shards) < count:
        raise RunCancelledError("the run was cancelled")
    return shards


def _longest_ns(launches: Sequence[ClusterLaunch], shards: Sequence[_ShardResult]) -> float:
    """Modelled time of the slowest cluster. Shards on one cluster ran one after another."""
    busy_ns: defaultdict[HeldCluster | None, float] = defaultdict(float)
    for launch, shard in zip(launches, shards, strict=True):
        busy_ns[launch.cluster] += shard.card_ns
    return max(busy_ns.values())
