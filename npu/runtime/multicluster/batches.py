"""Data parallelism: each cluster has all the weights, and runs one shard of the batch."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from npu.cancellation import Cancellation, on_cancel
from npu.cgroups import usable_cores
from npu.compiler.compiled import CompiledModel
from npu.compiler.multicluster.plan import share_rows, with_rows
from npu.errors import RunCancelledError
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array
from npu.runtime.device.background import mapped_on_threads
from npu.runtime.device.clock import card_clock
from npu.runtime.execution.host_memory import batch_outputs
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.execution.model import LoadedModel
from npu.runtime.multicluster.model import ClusterLaunch, SplitModel, SplitRun
from npu.runtime.programs.cache import ProgramFactory
from npu.runtime.programs.executables import Variant
from npu.runtime.programs.signature import Sizes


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
        threads = self._threads // at_once
        launches = [
            ClusterLaunch(
                [x._replace(data=x.data[own.start : own.stop]) for x in run.inputs], threads
            )
            for own in rows
        ]
        variants = [self._variant(run.sizes, own, half) for own in rows]
        # On this thread, where Ctrl-C can interrupt the compiler.
        largest, *_ = map(self._whole.programs.get, variants)
        wanted = [self._positions[name] for name in run.wanted]
        wholes = batch_outputs(largest, run.sizes[0][1], wanted, self._whole.run_budget(), at_once)

        def run_shard(number: int) -> float:
            """Returns its modelled time."""
            own, start_ns = rows[number], card_clock.now_ns
            into = {position: whole[own.start : own.stop] for position, whole in wholes.items()}
            try:
                choices, variant = self._choices[number], variants[number]
                for each in launches[number].run(self._whole, choices, variant, wanted, into):
                    each.send_to(run.destination)
                return card_clock.now_ns - start_ns
            finally:
                card_clock.now_ns = start_ns  # On the card the shards overlap.

        shards_ns = _in_parallel(run_shard, len(launches), at_once)
        card_clock.catch_up(card_clock.now_ns + _longest_ns(launches, shards_ns))
        return dict(zip(run.wanted, wholes.values(), strict=True))


def _in_parallel(work: Callable[[int], float], count: int, threads: int) -> list[float]:
    """A shard that fails cancels the others. However it ends, even by Ctrl-C, all have stopped."""
    if threads == 1:
        return [work(number) for number in range(count)]
    token = Cancellation()

    def unless_cancelled(number: int) -> float | None:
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
        shards = [each for each in results if each is not None]
    if len(shards) < count:
        raise RunCancelledError("the run was cancelled")
    return shards


def _longest_ns(launches: Sequence[ClusterLaunch], shards_ns: Sequence[float]) -> float:
    """Modelled time of the slowest cluster. Shards on one cluster ran one after another."""
    busy_ns: defaultdict[HeldCluster | None, float] = defaultdict(float)
    for launch, shard_ns in zip(launches, shards_ns, strict=True):
        busy_ns[launch.cluster] += shard_ns
    return max(busy_ns.values())
