"""Writes each NPUModel's status, and replaces daemons whose cards have failed.

It is stateless, and not on the path of any request.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Metric
from prometheus_client.registry import Collector

from daemonkit.events import events_path
from daemonkit.k8s import NODES_PATH, Api, ApiError, Json
from daemonkit.metrics_server import family
from serving.k8s.controller.events import ModelEvents, replacement_event
from serving.k8s.controller.fleet import DaemonNode, DaemonSet, Node, Pod, daemon_nodes
from serving.k8s.controller.rate_limits import ReplacementLimiter, StatusLimiter
from serving.k8s.controller.status import Summary
from serving.k8s.informer import Informer
from serving.k8s.npu_model import NpuModel, models_path
from serving.k8s.report import Report, reports_path

_log = logging.getLogger(__name__)

_RECONCILE_INTERVAL_S = 1
_STATUS_WRITES_PER_INTERVAL = 5
_DAEMON_PODS = "app.kubernetes.io/component=serving"
_GAUGES = {
    "desired_nodes": "Nodes that should serve the NPUModel.",
    "ready_nodes": "Nodes that serve its current generation.",
    "failed_nodes": "Nodes that have failed to load its current generation.",
}


@dataclass(frozen=True)
class _StoredModel:
    model: NpuModel
    status: Json
    version: str

    @classmethod
    def read(cls, manifest: Json) -> "_StoredModel":
        version = manifest["metadata"]["resourceVersion"]
        return cls(NpuModel.read(manifest), manifest.get("status", {}), version)


class Controller(Collector):
    """With `replace_after_s` 0 it replaces no pod."""

    def __init__(
        self,
        api: Api,
        namespace: str,
        daemon_set: str,
        replace_after_s: float,
        registry: CollectorRegistry,
    ) -> None:
        self._api, self._namespace, self._daemon_set = api, namespace, daemon_set
        self._models_path = models_path(namespace)
        self._pods_path = f"/api/v1/namespaces/{namespace}/pods"
        on_change = self._note_change
        self._models = Informer(api, self._models_path, _StoredModel.read, on_change)
        self._reports = Informer(api, reports_path(namespace), Report.read, on_change)
        self._nodes = Informer(api, NODES_PATH, Node.read, on_change)
        self._pods = Informer(api, self._pods_path, Pod.read, on_change, labelSelector=_DAEMON_PODS)
        self._sets = Informer(
            api,
            f"/apis/apps/v1/namespaces/{namespace}/daemonsets",
            DaemonSet.read,
            on_change,
            fieldSelector=f"metadata.name={daemon_set}",
        )
        self._changed = True
        self._daemon_nodes: list[DaemonNode] = []
        self._summaries: dict[str, Summary] = {}
        self._statuses, self._events = StatusLimiter(), ModelEvents(namespace)
        self._replacer = ReplacementLimiter(replace_after_s or float("inf"))
        self._replacements = Counter(
            "stc_controller_pod_replacements",
            "Daemon pods deleted for having no healthy NPC cluster.",
            registry=registry,
        )
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """Called on the metrics server's thread."""
        summaries = self._summaries
        for field, meaning in _GAUGES.items():
            values = {(name,): getattr(summary, field) for name, summary in summaries.items()}
            yield family(f"stc_controller_model_{field}", meaning, ("model",), values)

    async def run(self) -> None:
        """Run until cancelled."""
        informers: list[Informer[Any]]
        informers = [self._models, self._reports, self._nodes, self._pods, self._sets]
        async with asyncio.TaskGroup() as tasks:
            for informer in informers:
                tasks.create_task(informer.run())
            while True:
                await asyncio.sleep(_RECONCILE_INTERVAL_S)
                if all(informer.current for informer in informers):
                    self._summarise()
                    await self._write_statuses()
                    await self._replace_a_pod()
                else:  # A daemon may have recovered unseen, so its timer restarts.
                    self._replacer.due([], time.monotonic())

    def _note_change(self) -> None:
        self._changed = True

    def _summarise(self) -> None:
        if not self._changed:
            return
        self._changed, self._daemon_nodes = False, []
        if daemon_set := self._sets.objects.get(self._daemon_set):
            nodes, pods, reports = self._nodes.objects, self._pods.objects, self._reports.objects
            self._daemon_nodes = daemon_nodes(
                daemon_set, nodes.values(), pods.values(), reports.values()
            )
        models = self._models.objects
        self._summaries = {
            name: Summary.of(x.model, self._daemon_nodes) for name, x in models.items()
        }
        self._statuses.keep_only(models)
        self._events.keep_only({each.model.uid for each in models.values()})

    async def _write_statuses(self) -> None:
        models, changes = dict(self._models.objects), {}
        for name, stored in models.items():
            status = self._summaries[name].status(stored.status, datetime.now(UTC))
            if status != stored.status:
                changes[name] = (stored.status, status)
        due = self._statuses.due(changes, len(self._daemon_nodes), time.monotonic())
        for name in due[:_STATUS_WRITES_PER_INTERVAL]:
            self._statuses.note_write(name, time.monotonic())
            # Optimistic concurrency: this fails if the object was edited or recreated meanwhile.
            metadata = {"resourceVersion": models[name].version}
            patch = {"metadata": metadata, "status": changes[name][1]}
            try:
                await self._api.merge(f"{self._models_path}/{name}/status", patch)
            except ApiError as error:
                _log_unless_stale(error)
            else:
                await self._post(self._events.of_change(models[name].model, *changes[name]))

    async def _replace_a_pod(self) -> None:
        """A restarted container would keep its card. Only a new pod is given another."""
        if pod := self._replacer.due(self._daemon_nodes, time.monotonic()):
            self._replacer.note_attempt(pod, time.monotonic())
            try:
                await self._api.delete(f"{self._pods_path}/{pod.name}", pod.uid)
            except ApiError as error:
                _log_unless_stale(error)
            else:
                self._replacements.inc()
                _log.warning("replacing pod %s on %s: no healthy NPC cluster", pod.name, pod.node)
                await self._post(replacement_event(self._namespace, pod))

    async def _post(self, event: Json | None) -> None:
        """Events are best effort, so one that fails is not sent again."""
        try:
            if event:
                await self._api.create(events_path(event), event)
        except ApiError as error:
            _log.warning("cannot create an event: %s", error)


def _log_unless_stale(error: ApiError) -> None:
    if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
        _log.error("%s", error)
