"""A daemon in a Kubernetes cluster: it watches NPUModels and its node, and reports."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager

from daemonkit.k8s import NODES_PATH, Api, connected, labels_of
from npu.errors import InputError
from serving.k8s.agent.directory import ReportDirectory
from serving.k8s.agent.placement import Placement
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
        self._models = Informer(
            api, models_path(settings.namespace), NpuModel.read, self._on_change
        )
        own_node = f"metadata.name={settings.node}"
        self._nodes = Informer(api, NODES_PATH, labels_of, self._on_change, fieldSelector=own_node)
        self.peers = ReportDirectory(api, settings, lambda name: name in self._models.objects)
        self._placement = Placement(
            registry, reconciler, settings.policy, reserved, self.peers.has_successor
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

    async def start(self, grpc_port: int, http_port: int, is_ready: Callable[[], bool]) -> None:
        """Returns when each model that selects the node has been tried, or after a timeout."""
        me = self._settings

        def describe() -> Report:
            healthy = self._registry.has_healthy_npc_cluster()
            ready = is_ready() and not self._withdrawn
            models = {} if self._withdrawn else self._placement.states()
            return Report(
                me.pod_uid, me.node, me.host, grpc_port, http_port, healthy, ready, models
            )

        reporting = publish_reports(self._api, me, describe, self._report_now)
        jobs = (self._models.run(), self._nodes.run(), reporting)
        self._tasks = [asyncio.create_task(job) for job in jobs]
        await self._synced.wait()
        try:
            await asyncio.wait_for(self._placement.until_all_tried(), me.ready_timeout_s)
        except TimeoutError:
            _log.warning("turning ready after %g s, with models still loading", me.ready_timeout_s)

    def withdraw(self) -> None:
        """Tell other daemons to forward nothing more to this one."""
        self._withdrawn = True
        self._report_now.set()

    def _on_change(self) -> None:
        """While the node's object is missing its labels are unknown, which unloads nothing."""
        self.peers.note_change()
        labels = self._nodes.objects.get(self._settings.node)
        if self._models.listed and labels is not None:
            self._placement.update(self._models.objects, labels)
            self._synced.set()
        elif self._nodes.listed and labels is None:
            _log.warning("Kubernetes has no node %s; check NODE_NAME", self._settings.node)

    async def _leave(self) -> None:
        self._withdrawn = True
        for task in self._tasks:
            task.cancel()
        await self._reconciler.close()
        await self.peers.close()
        await asyncio.gather(*self._tasks, return_exceptions=True)
