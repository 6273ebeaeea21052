"""A daemon in a Kubernetes cluster: it watches NPUModels and its node, and reports."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager

from msgspec.structs import replace

from daemonkit.k8s import NODES_PATH, Api, Json, connected, labels_of
from npu.errors import InputError
from serving.k8s.agent.directory import ReportDirectory
from serving.k8s.agent.placement import Placement
from serving.k8s.agent.readiness import ReadinessGate
from serving.k8s.agent.reporter import publish_reports
from serving.k8s.agent.settings import AgentSettings
from serving.k8s.informer import Informer
from serving.k8s.npu_model import NpuModel, models_path
from serving.k8s.report import Report
from serving.models.model_control import ControlMode, ModelControl
from serving.models.reconciler import Reconciler
from serving.models.registry import ModelRegistry

_log = logging.getLogger(__name__)


class Member:
    """Use it from one event loop."""

    def __init__(
        self,
        api: Api,
        settings: AgentSettings,
        registry: ModelRegistry,
        reconciler: Reconciler,
        reserved: Collection[str],
    ) -> None:
        self._api, self._settings = api, settings
        self._registry, self._reconciler = registry, reconciler
        self._reserved = reserved
        self._models = Informer(
            api, models_path(settings.namespace), NpuModel.read, self._on_change
        )
        own_node = f"metadata.name={settings.node}"
        self._nodes = Informer(api, NODES_PATH, labels_of, self._on_change, fieldSelector=own_node)
        self.peers = ReportDirectory(
            api,
            settings,
            self._declared,
            reserved,
            all_declared=lambda: self._models.objects.values(),
        )
        self._placement = Placement(
            registry, reconciler, settings.policy, reserved, self.peers.has_successor
        )
        self._gate = ReadinessGate(
            self._placement, self._declared, self.peers.is_served, reconciler.changed
        )
        self._tasks: list[asyncio.Task[None]] = []
        self._synced, self._report_now = asyncio.Event(), asyncio.Event()
        self._withdrawn = False

    @classmethod
    @asynccontextmanager
    async def joined(
        cls,
        settings: AgentSettings,
        registry: ModelRegistry,
        reconciler: Reconciler,
        control: ModelControl,
    ) -> AsyncIterator["Member"]:
        if control.mode is not ControlMode.NONE:
            raise InputError("--kubernetes decides what is loaded, so it takes no --model-control")
        async with connected() as api:
            member = cls(api, settings, registry, reconciler, await control.own_names())
            try:
                yield member
            finally:
                await member._leave()

    def start(self, grpc_port: int, http_port: int, is_ready: Callable[[], bool]) -> None:
        """Begin to load the models that select the node, and to report."""
        me = self._settings

        def describe() -> Json:
            healthy = self._registry.has_healthy_npc_cluster()
            report = Report(me.pod_uid, me.node, me.host, grpc_port, http_port, healthy, False, {})
            if not self._withdrawn:
                models, waiting_for = self._placement.states(), self._gate.waiting_for
                report = replace(report, ready=is_ready(), models=models, waiting_for=waiting_for)
            return report.manifest(me.pod, filter(self._registry.can_run, self._reserved))

        reporting = publish_reports(self._api, me, describe, self._report_now)
        jobs = (self._models.run(), self._nodes.run(), reporting)
        self._tasks = [asyncio.create_task(job) for job in jobs]

    async def settle(self) -> None:
        """Returns when the gate is open, or is known to stay shut. The daemon must be serving."""
        await self._synced.wait()
        self._tasks.append(asyncio.create_task(self._gate.run(self._settings.ready_timeout_s)))
        await self._gate.has_settled.wait()

    def may_turn_ready(self) -> bool:
        return self._gate.is_open

    def withdraw(self) -> None:
        """Tell other daemons to forward nothing more to this one."""
        self._withdrawn = True
        self._report_now.set()

    def _declared(self, name: str) -> NpuModel | None:
        return self._models.objects.get(name)

    def _on_change(self) -> None:
        """While the node's object is missing its labels are unknown, which unloads nothing."""
        self.peers.note_change()
        labels = self._nodes.objects.get(self._settings.node)
        if self._models.listed and labels is not None:
            self._placement.update(self._models.objects, labels)
            self._synced.set()
            self._reconciler.changed.set()  # The gate must see a change of a status too.
        elif self._nodes.listed and labels is None:
            _log.warning("Kubernetes has no node %s; check NODE_NAME", self._settings.node)

    async def _leave(self) -> None:
        self._withdrawn = True
        for task in self._tasks:
            task.cancel()
        await self._reconciler.close()
        await self.peers.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)
