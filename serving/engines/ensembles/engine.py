"""Serves an ensemble as a model."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from npu.errors import InputError, ModelError, quoted
from npu.hardware.access.holder import HeldCluster
from serving.core.config import ModelConfig
from serving.core.declared import checked_inputs, rows_of
from serving.core.interface import ModelInterface, compatible
from serving.core.request import InferRequest, SequenceKey
from serving.engines.engine import DelegatingEngine, InferResult
from serving.engines.ensembles.members import Find, Member, all_members, check_members, member_of
from serving.engines.ensembles.run import BoundStep, EnsembleRun, fitted, needed_steps
from serving.engines.ensembles.tensors import LostTensorError
from serving.errors import UnavailableModelError
from serving.telemetry.statistics import RunTiming


@dataclass(frozen=True)
class EnsembleHost:
    find: Find
    npc_clusters: Sequence[HeldCluster]
    make_room: Callable[[], Awaitable[bool]]
    on_run: Callable[[RunTiming], None]


class Ensemble(DelegatingEngine):
    """Each request finds the members that are served when it comes, and keeps those to its end.

    `problem` says why it cannot run with the models that are loaded now. See `check`.
    """

    def __init__(
        self, name: str, config: ModelConfig, interface: ModelInterface, host: EnsembleHost
    ) -> None:
        self._name, self._config, self._interface, self._host = name, config, interface, host
        self._turns: WeakValueDictionary[SequenceKey, asyncio.Lock] = WeakValueDictionary()
        self.problem: str | None = None

    def check(self) -> None:
        """Call it whenever a model has been loaded, replaced or unloaded."""
        try:
            check_members(self._name, self._config, self._interface, self._host.find)
            self.problem = None
        except ModelError as error:
            self.problem = str(error)

    def members(self) -> list[Member]:
        """Those of inner ensembles too. There are none while it has a problem."""
        with suppress(ModelError):  # The metrics' thread may ask in the middle of a change.
            if not self.problem:
                return all_members(self._name, self._config.steps, self._host.find)
        return []

    def can_run(self) -> bool:
        members = self.members()
        return bool(members) and all(each.can_run() for each in members)

    async def infer(self, request: InferRequest) -> InferResult:
        interface = self._interface
        outputs = dict.fromkeys(interface.output_names(request.outputs), 0)
        request = replace(
            request, inputs=checked_inputs(interface, request.inputs), outputs=outputs
        )
        self.check_is_ready()
        with ExitStack() as held:
            for member in self.members():
                held.enter_context(member.held())
            steps = needed_steps(self._bound_steps(), outputs)
            if sequence := request.sequence:
                # Two requests of one sequence could each get the turn in a different member.
                async with self._turns.setdefault(sequence.key, asyncio.Lock()):
                    return await self._run(steps, request)
            for _ in self._host.npc_clusters[1:]:
                with suppress(LostTensorError):
                    return await self._run(steps, request)
            return await self._run(steps, request)

    def check_is_ready(self) -> None:
        if self.problem:
            raise UnavailableModelError(f"model {quoted(self._name)} is not ready: {self.problem}")

    def _bound_steps(self) -> list[BoundStep]:
        find, steps = self._host.find, []
        for step in self._config.steps:
            is_stateful = any(x.config.sequences for x in all_members(self._name, [step], find))
            steps.append(BoundStep(step, member_of(step, find), is_stateful))
        return steps

    async def _run(self, steps: Sequence[BoundStep], request: InferRequest) -> InferResult:
        run = EnsembleRun(steps, request, self._host.npc_clusters, self._host.make_room)
        await run.run()
        outputs = {}
        for name in request.outputs:
            shape = self._interface.outputs[name].model_shape
            outputs[name] = tensor = fitted(run.outputs[name], shape)
            if not compatible(tensor.shape, shape):
                raise InputError(
                    f"output {quoted(name)}: these inputs give the shape {list(tensor.shape)}, "
                    f"but the ensemble's configuration says {list(shape)}"
                )
        timing = RunTiming(rows_of(self._interface, request.inputs), 0, run.compute_ns, 0)
        self._host.on_run(timing)
        return InferResult(outputs, run.queue_ns, timing, run.last, run.labels)
