"""Pipeline parallelism: each cluster runs some layers, with a peer copy at each cut."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from npu.cgroups import usable_cores
from npu.compiler.compiled import CompiledModel
from npu.compiler.multicluster.parts import Part
from npu.isa.dtypes import Array
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.execution.model import LoadedModel
from npu.runtime.multicluster.model import ClusterLaunch, PlacedTensor, SplitModel, SplitRun
from npu.runtime.programs.cache import ProgramFactory
from npu.runtime.programs.executables import Variant
from npu.runtime.programs.signature import Sizes


class LayerSplit(SplitModel):
    """The pipeline is replicated as often as the clusters allow, and a run may mix replicas.

    Runs overlap: a part's cluster is free for the next run once this one has moved on.
    """

    def __init__(
        self,
        compiled: CompiledModel,
        parts: Sequence[Part],
        make: ProgramFactory,
        target: LoadTarget,
    ) -> None:
        count, clusters = len(parts), target.clusters
        used = clusters[: len(clusters) // count * count]
        self._parts, self._threads = parts, target.threads or usable_cores()
        self._replicas = [used[number::count] for number in range(count)]
        with ExitStack() as on_failure:
            members = []
            for part, replicas in zip(parts, self._replicas, strict=True):
                own = replace(target, clusters=replicas)
                member = own.load(compiled, make, held_bytes=part.weights_bytes)
                members.append(on_failure.enter_context(closing(member)))
                target = replace(target, shared_bytes=len(compiled.weights))
            on_failure.pop_all()
        super().__init__(used, members, count)

    def _programs(self, sizes: Sizes) -> list[tuple[LoadedModel, Variant]]:
        return [(member, self._variant(sizes, True, n)) for n, member in enumerate(self._members)]

    def _variant(self, sizes: Sizes, half: bool, number: int) -> Variant:
        return Variant(sizes, self._replicas[number][0].spec, half, number)

    def _attempt(self, run: SplitRun, half: bool) -> dict[str, Array]:
        tensors = dict(enumerate(run.inputs))  # A graph's inputs are its first nodes.
        outputs: dict[str, PlacedTensor] = {}
        for number, part in enumerate(self._parts):
            launch = ClusterLaunch([tensors[position] for position in part.takes], self._threads)
            variant = self._variant(run.sizes, half, number)
            results = launch.run(self._members[number], self._replicas[number], variant)
            tensors.update(zip(part.passes_on, results, strict=False))
            outputs.update(zip(part.gives, results[len(part.passes_on) :], strict=True))
        for name in run.wanted:
            outputs[name].send_to(run.destination)
        return {name: outputs[name].data for name in run.wanted}
