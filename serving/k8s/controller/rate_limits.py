"""Rate limits on the controller's status writes and pod replacements. Times are monotonic."""

import math
from collections.abc import Collection, Sequence

from daemonkit.k8s import Json
from serving.k8s.controller.fleet import DaemonNode, Pod
from serving.k8s.controller.status import ready_condition

_MIN_STATUS_INTERVAL_S = 1
_STATUS_INTERVAL_PER_NODE_S = 0.1
_REPLACEMENT_INTERVAL_S = 10
_MAX_NODE_INTERVAL_S = 3600
# The reasons that people and daemons wait for. The others come and go during a rollout.
_OUTCOMES = {"Ready", "LoadFailed", "NoMatchingNodes"}


class StatusLimiter:
    """Writes urgent changes within a second, and others at an interval that grows with the nodes.

    A rollout's duration grows with the number of nodes, and every write is sent to all of them, so
    at a fixed rate its traffic would be quadratic. Only a new generation is urgent, a model's first
    load, or an outcome that this generation has not had yet. Turning Ready again after each node's
    restart is not.
    """

    def __init__(self) -> None:
        self._written_s: dict[str, float] = {}
        self._published: dict[str, set[str]] = {}

    def due(self, changes: dict[str, tuple[Json, Json]], nodes: int, now_s: float) -> list[str]:
        """The models to write now, longest waiting first. `changes` has old and new statuses."""
        interval_s = max(_MIN_STATUS_INTERVAL_S, nodes * _STATUS_INTERVAL_PER_NODE_S)
        names = [
            name
            for name, (old, new) in changes.items()
            if now_s - self._last_s(name)
            >= (_MIN_STATUS_INTERVAL_S if self._is_urgent(name, old, new) else interval_s)
        ]
        return sorted(names, key=self._last_s)

    def note_write(self, name: str, now_s: float) -> None:
        self._written_s[name] = now_s

    def keep_only(self, names: Collection[str]) -> None:
        self._written_s = {name: at for name, at in self._written_s.items() if name in names}
        self._published = {name: seen for name, seen in self._published.items() if name in names}

    def _is_urgent(self, name: str, old: Json, new: Json) -> bool:
        if old.get("observedGeneration") != new["observedGeneration"]:
            self._published.pop(name, None)
            return True
        if old.get("firstServedTime") != new.get("firstServedTime"):
            return True
        published = self._published.setdefault(name, set())
        published.add(ready_condition(old).get("reason", ""))
        return ready_condition(new)["reason"] in _OUTCOMES - published

    def _last_s(self, name: str) -> float:
        return self._written_s.get(name, -math.inf)


class ReplacementLimiter:
    """Times how long each daemon has had no healthy NPC cluster, by the controller's own clock."""

    def __init__(self, after_s: float) -> None:
        self._after_s = after_s
        self._unhealthy_since_s: dict[str, float] = {}
        self._next_s = -math.inf
        # For each node where a replacement has not helped yet: the last delay, and when it ends.
        self._backoffs: dict[str | None, tuple[float, float]] = {}

    def due(self, nodes: Sequence[DaemonNode], now_s: float) -> Pod | None:
        daemons = [(pod, report) for target in nodes for pod, report in target.daemons if report]
        unhealthy = [pod for pod, report in daemons if not report.healthy]
        self._unhealthy_since_s = {
            pod.uid: self._unhealthy_since_s.get(pod.uid, now_s) for pod in unhealthy
        }
        for pod, report in daemons:
            if report.healthy and report.ready:
                self._backoffs.pop(pod.node, None)
        overdue = [
            pod
            for pod in unhealthy
            if now_s - self._unhealthy_since_s[pod.uid] >= self._after_s
            and now_s >= max(self._next_s, self._backoffs.get(pod.node, (0, -math.inf))[1])
        ]
        return min(overdue, key=lambda pod: self._unhealthy_since_s[pod.uid], default=None)

    def note_attempt(self, pod: Pod, now_s: float) -> None:
        last_s, _ = self._backoffs.get(pod.node, (max(self._after_s, _REPLACEMENT_INTERVAL_S), 0))
        wait_s = min(2 * last_s, _MAX_NODE_INTERVAL_S)
        self._backoffs[pod.node] = (wait_s, now_s + wait_s)
        self._next_s = now_s + _REPLACEMENT_INTERVAL_S
