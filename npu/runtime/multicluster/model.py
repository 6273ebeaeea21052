"""What data-parallel and pipeline-parallel models have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from npu.errors import InputError
from npu.hardware.access.holder import HeldCluster
from npu.isa.dtypes import Array, DType
from npu.isa.memory import Bound, Memory
from npu.isa.status import LaunchResult, Status
from npu.isa.tile import Shape
from npu.runtime.device.clusters import output_cluster
from npu.runtime.device.tensor import DeviceTensor, cluster_of, contents, count_peer_copy
from npu.runtime.execution.launch import execute
from npu.runtime.execution.model import LoadedModel
from npu.runtime.execution.outcomes import failure
from npu.runtime.programs.executables import Executable, Variant
from npu.runtime.programs.signature import Sizes


class PlacedTensor(NamedTuple):
    """A tensor and the cluster whose DDR holds it, which is None for the host."""

    data: Array
    cluster: HeldCluster | None

    def send_to(self, target: HeldCluster | None) -> None:
        """Count a peer copy. Both programs have space for the tensor, so it reserves no DDR."""
        if self.cluster and target and self.cluster is not target:
            count_peer_copy(self.data.nbytes, self.cluster, target)


@dataclass(frozen=True)
class SplitRun:
    """A run's checked inputs. The outputs go to `destination`, or else to the host."""

    inputs: Sequence[PlacedTensor]
    sizes: Sizes
    wanted: Sequence[str]
    destination: HeldCluster | None


class ClusterLaunch:
    """One launch of a split run. `cluster` is set once it has a lease."""

    def __init__(self, inputs: Sequence[PlacedTensor], threads: int) -> None:
        self.cluster: HeldCluster | None = None
        self._inputs, self._threads = inputs, threads

    def run(
        self,
        model: LoadedModel,
        clusters: Sequence[HeldCluster],
        variant: Variant,
        wanted: Sequence[int] | None = None,
        into: Mapping[int, Array] | None = None,
    ) -> list[PlacedTensor]:
        """It holds no other cluster while it waits for one of these, so runs cannot deadlock."""
        arrays = [each.data for each in self._inputs]
        outcome, outputs = model.launch(clusters, arrays, variant, wanted, self._execute, into)
        if outcome.status is not Status.OK:
            raise failure(outcome)
        return [PlacedTensor(each, self.cluster) for each in outputs]

    def _execute(
        self, executable: Executable, memory: Memory, bound: Bound, cluster: HeldCluster, _: int
    ) -> LaunchResult:
        self.cluster = cluster
        for each in self._inputs:
            each.send_to(cluster)
        return execute(executable, memory, bound, cluster, self._threads)


class SplitModel(ABC):
    """Has the interface of LoadedModel, and is thread-safe."""

    def __init__(
        self, clusters: Sequence[HeldCluster], members: Sequence[LoadedModel], clusters_per_run: int
    ) -> None:
        self.clusters_per_run = clusters_per_run
        first = members[0]
        self.signature, self.inputs, self.outputs = first.signature, first.inputs, first.outputs
        self.precision, self.cluster_count, self.guard = first.precision, len(clusters), first.guard
        for member in members:
            member.guard = self.guard
        self._clusters, self._members = clusters, members

    @abstractmethod
    def _programs(self, sizes: Sizes) -> list[tuple[LoadedModel, Variant]]:
        """The programs that a run at these sizes would launch."""

    @abstractmethod
    def _attempt(self, run: SplitRun, half: bool) -> dict[str, Array]:
        """Do the whole run in one precision. Raises the first failed launch's error."""

    def can_run(self) -> bool:
        return all(member.can_run() for member in self._members)

    def is_prepared(self, shapes: Mapping[str, Shape]) -> bool:
        needed = self._programs(self.signature.bind(shapes))
        return all(member.programs.find(variant) for member, variant in needed)

    def is_quick(self, _shapes: Mapping[str, Shape], _cluster: HeldCluster) -> bool:
        """Always false: a run may have to wait for each of its clusters."""
        return False

    def prepare(self, shapes: Mapping[str, Shape]) -> None:
        for member, variant in self._programs(self.signature.check_shapes(shapes)):
            member.programs.get(variant)

    def warm(self) -> None:
        for shapes in self._members[0].expected_shapes:
            self.prepare(shapes)
        for number, member in enumerate(self._members):
            member.warm_segment(number)

    def run(
        self,
        feeds: Mapping[str, Array],
        output_names: Sequence[str] | None = None,
        cluster: HeldCluster | None = None,
        retry_in_fp32: bool = True,
    ) -> dict[str, Array]:
        if cluster is not None:
            raise InputError(
                f"a run of this model takes {self.clusters_per_run} NPC clusters, "
                f"so it cannot be confined to {cluster.id}"
            )
        return self._run(feeds, output_names, None, retry_in_fp32)

    def run_on_device(
        self,
        feeds: Mapping[str, Array | DeviceTensor],
        output_names: Sequence[str] | None = None,
        cluster: HeldCluster | None = None,
    ) -> dict[str, DeviceTensor]:
        """The outputs are gathered where LoadedModel would leave them."""
        self.signature.check_device_outputs(output_names)
        destination = output_cluster(feeds.values(), cluster, self._clusters)
        outputs = self._run(feeds, output_names, destination)
        return {k: DeviceTensor(destination, DType.of(v), v.shape, v) for k, v in outputs.items()}

    def close(self) -> None:
        for member in self._members:
            member.close()

    def _run(
        self,
        feeds: Mapping[str, Array | DeviceTensor],
        output_names: Sequence[str] | None,
        destination: HeldCluster | None,
        retry_in_fp32: bool = True,
    ) -> dict[str, Array]:
        wanted = list(dict.fromkeys(self.signature.check_outputs(output_names)))
        arrays = {name: contents(value) for name, value in feeds.items()}
        sizes = self.signature.check_tensors(arrays)
        if codec := self.signature.codec:
            arrays, unknown = codec.encode(arrays)
        inputs = [PlacedTensor(arrays[x.name], cluster_of([feeds[x.name]])) for x in self.inputs]
        run = SplitRun(inputs, sizes, wanted, destination)
        results = self.guard.run(partial(self._attempt, run), retry_in_fp32)
        return codec.decode(results, unknown) if codec else results
