"""Tells pods that their NPC clusters are dead, and evicts them if that lasts.

The kubelet does neither: it only stops allocating an unhealthy device. As in taint-based eviction
the pod is deleted, since a PodDisruptionBudget cannot keep a pod with a dead card available.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple

from daemonkit.events import events_path
from daemonkit.k8s import Api, ApiError, Json
from deviceplugin.config import Config
from deviceplugin.inventory.allocations import Allocation, ListAllocations
from deviceplugin.inventory.card import Outage
from deviceplugin.inventory.device_ids import id_of_npc_cluster
from deviceplugin.node import events
from deviceplugin.resources import resource_names
from npu.errors import quoted
from npu.hardware.ids import ClusterId

logger = logging.getLogger(__name__)

_REREAD_S = 60  # How soon the Events follow an edit of the pod. It is always read before deletion.
_REPEAT_S = 1800  # The API server drops an Event after an hour.
_GONE = {HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT}  # A conflict is another pod of the same name.
# A namespace that is being deleted forbids new Events, so these are not tried again.
_REFUSED = {*_GONE, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY}


class _PodName(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return quoted(f"{self.namespace}/{self.name}")

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"


@dataclass(frozen=True)
class _Fault:
    """A pod's dead NPC clusters. `since_s` is a Unix time, like the other times here."""

    description: str
    since_s: float
    is_tainted: bool


@dataclass
class _Notice:
    """What a pod has been told, and when it next needs attention if its fault stays the same."""

    fault: _Fault | None = None
    due_s: float = 0.0
    uid: str = ""
    message: str = ""
    told_s: float = 0.0


class Evictor:
    """The kubelet and the API server are asked only while an NPC cluster is dead."""

    def __init__(
        self,
        node: str,
        config: Config,
        outages: Callable[[], Mapping[ClusterId, Outage]],
        list_allocations: ListAllocations,
        claims_are_tainted: Callable[[], bool] = lambda: False,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """While `claims_are_tainted`, Kubernetes itself evicts the pods of dead claimed devices."""
        self._node = node
        self._resources = resource_names(config.resource_prefix)
        self._annotation = f"{config.resource_prefix}/tolerate-faults"
        self._evict_after_s = config.health.evict_after_seconds
        self._outages = outages
        self._list_allocations = list_allocations
        self._claims_are_tainted = claims_are_tainted
        self._clock = clock
        self._notices: dict[_PodName, _Notice] = {}
        self._failures: dict[_PodName, int | None] = {}

    async def run(self, api: Api, interval_s: float) -> None:
        """Run until cancelled."""
        while True:
            await self.reconcile(api)
            await asyncio.sleep(interval_s)

    async def reconcile(self, api: Api) -> None:
        """One pass over the pods. What fails for one pod is tried again in the next pass."""
        if not self._outages() and not self._notices:
            return
        allocations = await asyncio.to_thread(self._list_allocations)
        if allocations is None:
            return
        held = defaultdict(list)
        for each in sorted(allocations):
            if each.resource in self._resources:
                held[_PodName(each.namespace, each.pod)].append(each)
        self._notices = {pod: notice for pod, notice in self._notices.items() if pod in held}
        failures = {}
        for pod, own in held.items():
            try:
                if fault := self._fault_of(own):
                    await self._handle_fault(api, pod, fault)
                elif pod in self._notices:
                    await self._handle_recovery(api, pod)
            except ApiError as error:
                failures[pod] = error.status
                if (pod, error.status) not in self._failures.items():
                    logger.warning("cannot notify or evict pod %s: %s; retrying", pod, error)
        self._failures = failures

    def _fault_of(self, allocations: Sequence[Allocation]) -> _Fault | None:
        outages = self._outages()
        dead = [each for each in allocations if each.npc_cluster in outages]
        if not dead:
            return None
        by_problem = defaultdict(list)
        for npc_cluster in dict.fromkeys(each.npc_cluster for each in dead):
            by_problem[npc_cluster.card, outages[npc_cluster].problem].append(npc_cluster)
        description = ". ".join(
            f"NPU card {card} has failed ({', '.join(map(id_of_npc_cluster, members))}): {problem}"
            for (card, problem), members in by_problem.items()
        )
        since_ns = min(outages[each.npc_cluster].since_ns for each in dead)
        is_tainted = all(each.is_claimed for each in dead) and self._claims_are_tainted()
        return _Fault(description, since_ns / 1e9, is_tainted)

    async def _handle_fault(self, api: Api, pod: _PodName, fault: _Fault) -> None:
        notice = self._notices.setdefault(pod, _Notice())
        if fault == notice.fault and self._clock() < notice.due_s:
            return
        evict_at_s = math.inf
        if manifest := await self._read_if_running(api, pod):
            uid = manifest["metadata"]["uid"]
            evict_at_s, outlook = self._outlook(manifest, fault)
            if self._clock() >= evict_at_s:
                await self._evict(api, pod, uid, fault)
                evict_at_s = math.inf
            else:
                await self._warn(api, pod, uid, f"{fault.description}. {outlook}.")
        notice.fault, notice.due_s = fault, min(evict_at_s, self._clock() + _REREAD_S)

    async def _handle_recovery(self, api: Api, pod: _PodName) -> None:
        if uid := self._notices[pod].uid:
            message = "The pod's NPU devices are healthy again."
            await self._post(api, pod, uid, events.HEALTHY, message)
        del self._notices[pod]

    async def _read_if_running(self, api: Api, pod: _PodName) -> Json | None:
        """The kubelet gives only a name, which may have passed to a pod of another node."""
        try:
            manifest = await api.get(pod.path)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        has_ended = manifest.get("status", {}).get("phase") in ("Succeeded", "Failed")
        is_leaving = "deletionTimestamp" in manifest["metadata"]
        is_here = manifest["spec"].get("nodeName") == self._node
        return manifest if is_here and not has_ended and not is_leaving else None

    def _outlook(self, manifest: Json, fault: _Fault) -> tuple[float, str]:
        """When the plugin evicts the pod, which may be never, and that in words."""
        metadata = manifest["metadata"]
        # A static pod's mirror is controlled by its Node, and deleting it stops nothing.
        owners = [each for each in metadata.get("ownerReferences", ()) if each["kind"] != "Node"]
        if fault.is_tainted:
            return math.inf, "The device is tainted, so its claim's tolerations decide on eviction"
        if not self._evict_after_s:
            reason = "eviction is turned off on this node"
        elif metadata.get("annotations", {}).get(self._annotation) == "true":
            reason = f"it has the annotation {self._annotation}"
        elif not any(owner.get("controller") for owner in owners):
            reason = "no controller would replace it; create it again to get a healthy card"
        else:
            # A successor of the same name never pays for the time that its predecessor waited.
            created_s = datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()
            at_s = max(fault.since_s, created_s) + self._evict_after_s
            when = f"{datetime.fromtimestamp(at_s, UTC):%Y-%m-%dT%H:%M:%SZ}"
            return at_s, f"The pod will be evicted at {when} unless the card recovers"
        return math.inf, f"The pod will not be evicted, because {reason}"

    async def _warn(self, api: Api, pod: _PodName, uid: str, message: str) -> None:
        notice, now_s = self._notices[pod], self._clock()
        if (uid, message) != (notice.uid, notice.message) or now_s >= notice.told_s + _REPEAT_S:
            await self._post(api, pod, uid, events.UNHEALTHY, message)
            notice.uid, notice.message, notice.told_s = uid, message, now_s

    async def _evict(self, api: Api, pod: _PodName, uid: str, fault: _Fault) -> None:
        try:
            await api.delete(pod.path, uid)
        except ApiError as error:
            if error.status in _GONE:
                return
            raise
        self._notices[pod].uid = ""  # It is not told of a recovery that comes too late.
        logger.warning("evicted pod %s: %s", pod, fault.description)
        message = f"{fault.description}. The pod is evicted, so that its controller replaces it."
        await self._post(api, pod, uid, events.EVICTED, message)

    async def _post(self, api: Api, pod: _PodName, uid: str, reason: str, message: str) -> None:
        subject = {"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": uid}
        event = events.event(self._node, subject, reason, message)
        try:
            await api.create(events_path(event), event)
        except ApiError as error:
            if error.status not in _REFUSED:
                raise
            logger.warning("cannot create an event for pod %s: %s", pod, error)
