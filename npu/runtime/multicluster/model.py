"""What a model split by its batch has in common with one split by layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npu.compiler.compiled import CompiledModel
from npu.emulator.jit.executor import Team
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array, DType
from npu.isa.memory import Bound, Memory
from npu.isa.status import Outcome, Status, StatusWord
from npu.isa.tile import Shape
from npu.runtime.device.clusters import home_for
from npu.runtime.device.tensor import DeviceTensor, cluster_of, contents, count_peer_copy
from npu.runtime.execution.model import LoadedModel, execute
from npu.runtime.execution.outcomes import failure
from npu.runtime.programs.executables import Executable, Variant
from npu.runtime.programs.signature import Sizes


class Placed(NamedTuple):
    """A tensor, and the cluster whose DDR has it. With none, it is on the host."""

    data: Array
    cluster: HeldCluster | None

    def send_to(self, target: HeldCluster | None) -> None:
        """The programs at both ends have room for it, so the copy is charged no DDR of its own."""
        if self.cluster and target and self.cluster is not target:
            count_peer_copy(self.data.nbytes, self.cluster, target)


@dataclass(frozen=True)
class Run:
    """Tensors that have passed their checks. The outputs go to `home`, or else to the host."""

    inputs: Sequence[Placed]
    sizes: Sizes
    wanted: Sequence[str]
    home: HeldCluster | None


class Step:
    """One program of a run. It knows its `cluster` once it has had its turn."""

    def __init__(self, inputs: Sequence[Placed], team: Team) -> None:
        self.cluster: HeldCluster | None = None
        self._inputs, self._team = inputs, team
        self._word = StatusWord()

    def run(
        self,
        model: LoadedModel,
        clusters: Sequence[HeldCluster],
        variant: Variant,
        wanted: Sequence[int] | None = None,
    ) -> tuple[Outcome, list[Placed]]:
        """It holds no other cluster while it waits for one of these, so runs cannot deadlock."""
        if self._word.status is Status.CANCELLED:
            return Outcome(Status.CANCELLED), []
        arrays = [each.data for each in self._inputs]
        outcome, outputs = model.attempt(clusters, arrays, variant, wanted, self._execute)
        return outcome, [Placed(each, self.cluster) for each in outputs]

    def cancel(self) -> None:
        """From any thread, before it has begun or while it runs."""
        self._word.stop(Status.CANCELLED)

    def _execute(
        self, executable: Executable, memory: Memory, bound: Bound, cluster: HeldCluster, _: Team
    ) -> Outcome:
        self.cluster = cluster
        for each in self._inputs:
            each.send_to(cluster)
        return execute(executable, memory, bound, cluster, self._team, self._word)


class SplitModel(ABC):
    """Stands in for a LoadedModel, and is as safe to use from several threads."""

    def __init__(
        self,
        compiled: CompiledModel,
        clusters: Sequence[HeldCluster],
        members: Sequence[LoadedModel],
    ) -> None:
        self.signature = members[0].signature
        self.inputs, self.outputs = self.signature.inputs, self.signature.outputs
        self.precision = compiled.precision
        self.cluster_count = len(clusters)
        self.guard = members[0].guard
        for member in members:
            member.guard = self.guard
        self._clusters, self._members = clusters, members
        self._stored_shapes = self.signature.shapes_of(compiled.programs)

    @abstractmethod
    def _programs(self, sizes: Sizes) -> list[tuple[LoadedModel, Variant]]:
        """Those that a run at these sizes would use."""

    @abstractmethod
    def _attempt(self, run: Run, half: bool) -> tuple[Outcome, dict[str, Array]]:
        """The whole run, as far as it gets."""

    def can_run(self) -> bool:
        return all(member.can_run() for member in self._members)

    def is_prepared(self, shapes: Mapping[str, Shape]) -> bool:
        needed = self._programs(self.signature.bind(shapes))
        return all(member.programs.find(variant) for member, variant in needed)

    def is_quick(self, _shapes: Mapping[str, Shape]) -> bool:
        """Never for certain: it may have to wait for each of its clusters."""
        return False

    def prepare(self, shapes: Mapping[str, Shape]) -> None:
        for member, variant in self._programs(self.signature.check_shapes(shapes)):
            member.programs.get(variant)

    def warm(self) -> None:
        for shapes in self.signature.with_fixed(self._stored_shapes):
            self.prepare(shapes)
        for number, member in enumerate(self._members):
            member.warm_segment(number)

    def run(
        self,
        feeds: Mapping[str, Array],
        output_names: Sequence[str] | None = None,
        *,
        is_cancelled: Callable[[], bool] | None = None,
        may_repeat: bool = True,
    ) -> dict[str, Array]:
        """It has no loops for `is_cancelled` to end."""
        return self._run(feeds, output_names, None, may_repeat)

    def run_on_device(
        self,
        feeds: Mapping[str, Array | DeviceTensor],
        output_names: Sequence[str] | None = None,
        cluster: HeldCluster | None = None,
    ) -> dict[str, DeviceTensor]:
        """The outputs are gathered where LoadedModel would leave them."""
        home = home_for(feeds.values(), cluster, self._clusters)
        outputs = self._run(feeds, output_names, home)
        return {k: DeviceTensor(home, DType.of(v), v.shape, v) for k, v in outputs.items()}

    def close(self) -> None:
        for member in self._members:
            member.close()

    def _run(
        self,
        feeds: Mapping[str, Array | DeviceTensor],
        output_names: Sequence[str] | None,
        home: HeldCluster | None,
        may_repeat: bool = True,
    ) -> dict[str, Array]:
        wanted = list(dict.fromkeys(self.signature.check_outputs(output_names)))
        arrays = {name: contents(value) for name, value in feeds.items()}
        sizes = self.signature.check_tensors(arrays)
        inputs = [Placed(arrays[x.name], cluster_of([feeds[x.name]])) for x in self.inputs]
        run = Run(inputs, sizes, wanted, home)

        def attempt(half: bool) -> dict[str, Array]:
            outcome, outputs = self._attempt(run, half)
            if outcome.status is not Status.OK:
                raise failure(outcome)
            return outputs

        return self.guard.run(attempt, may_repeat)
