"""Writes each NPUModel's status, and replaces daemons whose cards have failed.

It keeps nothing that matters, and no request depends on it.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, Counter
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from daemonkit.k8s import Api, ApiError, Json
from serving.k8s.controller.pacing import ReplacementPacer, StatusPacer
from serving.k8s.controller.status import Summary
from serving.k8s.fleet import NODES_PATH, DaemonSet, Node, Pod, Post, posts
from serving.k8s.mirror import Mirror
from serving.k8s.npu_model import NpuModel, models_path
from serving.k8s.report import Report, reports_path

_log = logging.getLogger(__name__)

_ROUND_S = 1
_STATUS_WRITES_PER_ROUND = 5
_DAEMON_PODS = "app.kubernetes.io/component=serving"
_GAUGES = {
    "desired_nodes": "Nodes that should serve the NPUModel.",
    "ready_nodes": "Nodes that serve its current generation.",
    "failed_nodes": "Nodes that have failed to load its current generation.",
}


@dataclass(frozen=True)
class _Stored:
    model: NpuModel
    status: Json
    version: str

    @classmethod
    def read(cls, manifest: Json) -> "_Stored":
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
        self._api, self._daemon_set = api, daemon_set
        self._models_path = models_path(namespace)
        self._pods_path = f"/api/v1/namespaces/{namespace}/pods"
        touch = self._note_change
        self._models = Mirror(api, self._models_path, _Stored.read, touch)
        self._reports = Mirror(api, reports_path(namespace), Report.read, touch)
        self._nodes = Mirror(api, NODES_PATH, Node.read, touch)
        self._pods = Mirror(api, self._pods_path, Pod.read, touch, labelSelector=_DAEMON_PODS)
        self._sets = Mirror(
            api,
            f"/apis/apps/v1/namespaces/{namespace}/daemonsets",
            DaemonSet.read,
            touch,
            fieldSelector=f"metadata.name={daemon_set}",
        )
        self._changed = True
        self._posts: list[Post] = []
        self._summaries: dict[str, Summary] = {}
        self._statuses = StatusPacer()
        self._replacer = ReplacementPacer(replace_after_s or float("inf"))
        self._replacements = Counter(
            "stc_controller_pod_replacements",
            "Daemon pods deleted for having no healthy NPC cluster.",
            registry=registry,
        )
        registry.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Another thread calls this."""
        summaries = self._summaries
        for field, meaning in _GAUGES.items():
            gauge = GaugeMetricFamily(f"stc_controller_model_{field}", meaning, labels=["model"])
            for name, summary in summaries.items():
                gauge.add_metric([name], getattr(summary, field))
            yield gauge

    async def run(self) -> None:
        """Until it is cancelled."""
        mirrors: list[Mirror[Any]]
        mirrors = [self._models, self._reports, self._nodes, self._pods, self._sets]
        async with asyncio.TaskGroup() as tasks:
            for mirror in mirrors:
                tasks.create_task(mirror.follow())
            while True:
                await asyncio.sleep(_ROUND_S)
                if all(mirror.current for mirror in mirrors):
                    self._sum_up()
                    await self._write_statuses()
                    await self._replace_a_pod()
                else:  # A daemon may have recovered unseen, so its time starts again.
                    self._replacer.due([], time.monotonic())

    def _note_change(self) -> None:
        self._changed = True

    def _sum_up(self) -> None:
        if not self._changed:
            return
        self._changed, self._posts = False, []
        if daemon_set := self._sets.objects.get(self._daemon_set):
            nodes, pods, reports = self._nodes.objects, self._pods.objects, self._reports.objects
            self._posts = posts(daemon_set, nodes.values(), pods.values(), reports.values())
        models = self._models.objects
        self._summaries = {name: Summary.of(x.model, self._posts) for name, x in models.items()}
        self._statuses.keep_only(models)

    async def _write_statuses(self) -> None:
        models, changes = dict(self._models.objects), {}
        for name, stored in models.items():
            status = self._summaries[name].status(stored.status, datetime.now(UTC))
            if status != stored.status:
                changes[name] = (stored.status, status)
        due = self._statuses.due(changes, len(self._posts), time.monotonic())
        for name in due[:_STATUS_WRITES_PER_ROUND]:
            self._statuses.note_write(name, time.monotonic())
            # The version keeps it off an object that has been edited or made anew meanwhile.
            metadata = {"resourceVersion": models[name].version}
            patch = {"metadata": metadata, "status": changes[name][1]}
            try:
                await self._api.merge(f"{self._models_path}/{name}/status", patch)
            except ApiError as error:
                _log_unless_overtaken(error)

    async def _replace_a_pod(self) -> None:
        """A restarted container would keep its card. Only a new pod is given another."""
        if pod := self._replacer.due(self._posts, time.monotonic()):
            self._replacer.note_attempt(pod, time.monotonic())
            try:
                await self._api.delete(f"{self._pods_path}/{pod.name}", pod.uid)
            except ApiError as error:
                _log_unless_overtaken(error)
            else:
                self._replacements.inc()
                _log.warning("replacing pod %s on %s: no healthy NPC cluster", pod.name, pod.node)


def _log_unless_overtaken(error: ApiError) -> None:
    if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
        _log.error("%s", error)
