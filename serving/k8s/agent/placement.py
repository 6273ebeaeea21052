"""Gives the reconciler a goal for each NPUModel that selects this node, and reads back phases."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

from daemonkit.backoff import Backoff
from npu.errors import NpuError, quoted
from npu.sources.policy import SourcePolicy
from serving.k8s.npu_model import NpuModel
from serving.k8s.report import ModelState, Phase
from serving.models.reconciler import Goal, Reconciler
from serving.models.registry import ModelRegistry
from serving.repository.spec import ModelSpec
from serving.telemetry.redaction import for_status

_log = logging.getLogger(__name__)

# Time for a report to be written, and for the daemons that read the last one to ask again.
_NOTICE_S = 3
# A rollout may be waiting for a new daemon, so its loads are retried more often than later ones.
_STARTING_RETRY_S = 20
_NAME_TAKEN = (
    "the daemon's command line (the chart's serving.models) already has a model named {}; "
    "give the NPUModel another name"
)
_LOST_PART = "it is split by layers, and an NPC cluster that holds a part of it has a fault"


class Placement:
    """`reserved` names belong to the daemon's own models. Use it from one event loop.

    While `is_starting`, a source that is down is replaced by the cache's last copy. After that a
    load follows an edit, whose failure must show.
    """

    def __init__(
        self,
        registry: ModelRegistry,
        reconciler: Reconciler,
        policy: SourcePolicy,
        reserved: Collection[str],
        has_successor: Callable[[NpuModel], Awaitable[bool]],
    ) -> None:
        self._registry, self._reconciler = registry, reconciler
        self._policy, self._reserved, self._has_successor = policy, reserved, has_successor
        self._declared: dict[str, tuple[NpuModel, bool]] = {}  # With whether it selects this node.
        self._leaving: set[str] = set()
        self.is_starting = True

    def update(self, models: Mapping[str, NpuModel], node_labels: Mapping[str, str]) -> None:
        """Take a snapshot of all NPUModels, and act on what has changed."""
        before, self._declared = self._declared, {}
        for name, model in models.items():
            selected = model.is_meant_for(node_labels)
            # A change of the status alone must not restart a load.
            unplaced = model.unplaced and not selected
            wanted = replace(model, unplaced=unplaced, was_served=False, has_failed=False)
            self._declared[name] = (wanted, selected)
        for name in before.keys() | models.keys():
            if before.get(name) != self._declared.get(name):
                self._submit(name, *self._declared.get(name, (None, False)))

    def states(self) -> dict[str, ModelState]:
        """Of the models that select this node, and of those that it is handing over."""
        return {
            name: self._state(model, selected)
            for name, (model, selected) in self._declared.items()
            if selected or name in self._leaving
        }

    def lacking(self) -> dict[str, ModelState]:
        """The models that select this node, and of which no generation is loaded."""
        return {
            name: self._state(model, selected)
            for name, (model, selected) in self._declared.items()
            if selected and name not in self._reserved and not self._serving_generation(model)
        }

    def _submit(self, name: str, model: NpuModel | None, selected: bool) -> None:
        self._leaving.discard(name)
        if name in self._reserved:
            if selected:
                _log.error("%s", _NAME_TAKEN.format(quoted(name)))
        elif model and selected:
            goal = Goal(
                partial(self._read_spec, model),
                model.uid,
                model.generation,
                describe_error=_describe_error,
                longest_retry_s=lambda: _STARTING_RETRY_S if self.is_starting else math.inf,
            )
            self._reconciler.submit(name, goal)
        elif model and self._serving_generation(model):
            self._leaving.add(name)
            self._reconciler.submit(name, None, after=partial(self._hand_over, model))
        else:
            self._reconciler.submit(name, None)

    def _read_spec(self, model: NpuModel) -> ModelSpec:
        may_fall_back = self.is_starting and not self._serving_generation(model)
        return replace(model.model_spec(self._policy), may_fall_back=may_fall_back)

    async def _hand_over(self, model: NpuModel) -> None:
        """Go on serving until requests have somewhere else to go, if they ever will."""
        backoff = Backoff(_NOTICE_S, 30)
        while not model.unplaced:
            await asyncio.sleep(backoff.next_s())
            if await self._has_successor(model):
                break
        self._leaving.discard(model.name)
        await asyncio.sleep(0 if model.unplaced else _NOTICE_S)

    def _serving_generation(self, model: NpuModel) -> int:
        reached = self._reconciler.reached.get(model.name)
        return reached.generation if reached and reached.uid == model.uid else 0

    def _state(self, model: NpuModel, selected: bool) -> ModelState:
        serving = self._serving_generation(model)
        message = self._reconciler.errors.get(model.name, "")
        if model.name in self._reserved:
            phase, message = Phase.FAILED, _NAME_TAKEN.format(quoted(model.name))
        elif not selected:
            phase = Phase.LEAVING
        elif message:
            phase = Phase.FAILED
        else:
            phase = Phase.READY if serving == model.generation else Phase.LOADING
        # With no healthy NPC cluster at all, it is the daemon that is reported as unhealthy.
        registry = self._registry
        if serving and registry.has_healthy_npc_cluster() and not registry.can_run(model.name):
            serving = 0
            if phase is Phase.READY:
                phase, message = Phase.FAILED, registry.problem(model.name) or _LOST_PART
        return ModelState(model.uid, model.generation, phase, serving, message)


def _describe_error(error: Exception) -> str:
    return for_status(str(error) if isinstance(error, NpuError) else repr(error))
