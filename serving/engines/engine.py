"""What stands between a model's requests and the scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from npu.cgroups import usable_cores
from npu.hardware.access.holder import HeldCluster
from serving.core.request import InferRequest
from serving.core.tensors import Tensors
from serving.telemetry.statistics import RunTiming


@dataclass(frozen=True)
class InferResult:
    outputs: Tensors
    queue_ns: int
    run: RunTiming
    npc_cluster: HeldCluster | None = None  # Whose DDR the outputs were written to.
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)  # An ensemble's members'.


class Step(ABC):
    """Work that has one NPC cluster to itself from its start to its end, such as a batch."""

    def run_if_quick(self, npc_cluster: HeldCluster) -> bool:
        """On the event loop: run it if that takes a few milliseconds at most, and say so."""
        return False

    @abstractmethod
    def run(self, npc_cluster: HeldCluster) -> None:
        """On a thread. It keeps its results, errors included, for `finish`."""

    @abstractmethod
    def finish(self) -> None:
        """On the event loop, after it has run: hand out the results."""


def max_running_steps() -> int:
    """More runs of one model than cores would only evict each other from the CPU's caches."""
    return max(2, usable_cores())


class Engine(ABC):
    """Use it from one event loop. It wakes the scheduler whenever it may have a new step."""

    @property
    @abstractmethod
    def queued(self) -> int:
        """The number of requests that wait for a step."""

    @property
    def has_work(self) -> bool:
        """Whether it may have another step, now that one has finished."""
        return self.queued > 0

    @property
    def npc_clusters(self) -> Collection[HeldCluster] | None:
        """Those that hold the state of its requests, which its steps must lease. None if any do."""
        return None

    @abstractmethod
    def next_step(self, npc_cluster: HeldCluster) -> Step | None:
        """Called when that NPC cluster is free. None if nothing is due there."""

    @abstractmethod
    def abort(self, error: Exception) -> None:
        """Fail every request that it has, and stop their work."""


class ModelEngine(Engine):
    """The one engine of a model that gets its inference requests. Its task may have others."""

    @property
    def inner(self) -> Collection[Engine]:
        """Engines that only it uses, which are scheduled and aborted with it."""
        return ()

    @abstractmethod
    async def infer(self, request: InferRequest) -> InferResult:
        """Cancelling the task stops all the work that no other request shares."""

    def close(self) -> None:
        """Its model has been unloaded."""


class DelegatingEngine(ModelEngine):
    """Has no steps of its own: other engines queue its work, and are aborted with it."""

    @property
    def queued(self) -> int:
        return 0

    def next_step(self, npc_cluster: HeldCluster) -> None:
        return None

    def abort(self, error: Exception) -> None:
        """It holds no request."""
