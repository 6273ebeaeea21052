"""A task's life: it is loaded on a thread, started on the event loop, and closed with its model."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from npu.compiler.compiled import CompiledModel
from npu.memory_budget import MemoryBudget
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.load import Planned, RunnableModel, place_model
from serving.core.config import ModelConfig
from serving.core.options import ModelOptions
from serving.core.request import InferRequest
from serving.core.tensors import Tensors
from serving.engines.engine import Engine
from serving.engines.queue import QueueLimits
from serving.engines.scheduler import Scheduler
from serving.telemetry.metrics import Metrics
from serving.telemetry.statistics import RunTiming
from serving.workers.decoders import Decoders
from serving.workers.pool import Workers


@dataclass(frozen=True)
class GraphPlacer:
    """What is put on `resources` is released when the model is unloaded, or if this load fails."""

    config: ModelConfig
    options: ModelOptions  # With the daemon's defaults.
    target: LoadTarget
    workers: Workers
    planner: Callable[[CompiledModel, int], Planned]
    resources: ExitStack

    def load_graph(self, build: Callable[..., CompiledModel], *arguments: Any) -> RunnableModel:
        """Put on the card the small model that `build(*arguments)` makes in a worker process."""
        return self.place(self.workers.call(build, *arguments))

    def place(self, compiled: CompiledModel, shared_bytes: int = 0) -> RunnableModel:
        """Its programs are made in the workers. `shared_bytes` of its weights are `model`'s."""
        target = replace(self.target, shared_bytes=shared_bytes)
        placed: RunnableModel
        if shared_bytes:  # Every NPC cluster has those in DDR already.
            own_bytes, (_, make) = len(compiled.weights) - shared_bytes, self.planner(compiled, 1)
            placed = target.load(compiled, make, looped=True, held_bytes=own_bytes)
        else:
            placed = place_model(compiled, self.planner, 1, target)
        self.resources.callback(placed.close)
        placed.warm()
        return placed


@dataclass(frozen=True)
class TaskSource(GraphPlacer):
    """What a task is loaded from. Keep neither this nor `compiled` once the load has ended.

    `model` is `compiled` on the card, and serves the raw tensors.
    """

    compiled: CompiledModel
    model: RunnableModel

    @property
    def files(self) -> Mapping[str, bytes]:
        return self.compiled.files


@dataclass(frozen=True)
class TaskHost:
    """What a served model gives its task's engines. The callables count in the model's metrics."""

    name: str
    version: str
    scheduler: Scheduler
    limits: QueueLimits
    memory: MemoryBudget
    metrics: Metrics
    make_room: Callable[[], Awaitable[bool]]  # Evicts a model to free DDR, and says if it did.
    count_run: Callable[[RunTiming], None]  # Once for each step.
    count_result: Callable[[int, RunTiming], None]  # Once for each request, with its queue's ns.
    count_inputs: Callable[[int], None]  # Texts, pairs, images or clips that have been answered.
    infer: Callable[[InferRequest], Awaitable[Tensors]]  # As a caller's raw tensors are run.
    batch_rows: int  # The most inputs that one such request may join.
    decoders: Decoders


class Task(ABC):
    """`settings` and `assumptions` are shown in the model's metadata, and the latter in the log."""

    name: str
    settings: Mapping[str, str | int | bool] = {}
    assumptions: Sequence[str] = ()

    @property
    def metadata(self) -> dict[str, str | int | bool]:
        assumed = {"assumptions": "; ".join(self.assumptions)} if self.assumptions else {}
        return {"task": self.name, **self.settings, **assumed}

    @abstractmethod
    def start(self, host: TaskHost) -> Sequence[Engine]:
        """Make its engines. The model adds them to the scheduler, aborts them and removes them."""

    def close(self) -> None:  # noqa: B027
        """Release what `start` took. Its engines are idle, and its `resources` go next."""


@dataclass(frozen=True)
class TaskKind:
    """`load` blocks, and raises ModelError if the model cannot do the task."""

    name: str
    recognises: Callable[[Mapping[str, bytes]], bool]
    load: Callable[[TaskSource], Task]
    options: tuple[str, ...] = ()  # The ModelOptions that it takes, beside `task`.
