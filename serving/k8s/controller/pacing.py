"""When the controller may write a status or replace a pod. Times are a monotonic clock's."""

import math
from collections.abc import Collection, Sequence

from daemonkit.k8s import Json
from serving.k8s.controller.status import ready_condition
from serving.k8s.fleet import Pod, Post

_MIN_STATUS_INTERVAL_S = 1
_STATUS_INTERVAL_PER_NODE_S = 0.1
_REPLACEMENT_INTERVAL_S = 10
_MAX_NODE_INTERVAL_S = 3600
# What people and daemons wait for. The other reasons come and go in a rollout.
_VERDICTS = {"Ready", "LoadFailed", "NoMatchingNodes"}


class StatusPacer:
    """News is written soon, and anything else the more seldom the more nodes there are.

    A rollout takes a time that grows with the nodes, and every write goes to all of them. At a
    fixed rate, its traffic would grow with their square. So a model that turns Ready again after
    each node is no news: only a new generation is, or a verdict that this one has not had.
    """

    def __init__(self) -> None:
        self._written_s: dict[str, float] = {}
        self._told: dict[str, set[str]] = {}

    def due(self, changes: dict[str, tuple[Json, Json]], nodes: int, now_s: float) -> list[str]:
        """Of the models whose status is to change from one to another, longest waiting first."""
        patient_s = max(_MIN_STATUS_INTERVAL_S, nodes * _STATUS_INTERVAL_PER_NODE_S)
        names = [
            name
            for name, (old, new) in changes.items()
            if now_s - self._last_s(name)
            >= (_MIN_STATUS_INTERVAL_S if self._is_news(name, old, new) else patient_s)
        ]
        return sorted(names, key=self._last_s)

    def note_write(self, name: str, now_s: float) -> None:
        self._written_s[name] = now_s

    def keep_only(self, names: Collection[str]) -> None:
        self._written_s = {name: at for name, at in self._written_s.items() if name in names}
        self._told = {name: told for name, told in self._told.items() if name in names}

    def _is_news(self, name: str, old: Json, new: Json) -> bool:
        if old.get("observedGeneration") != new["observedGeneration"]:
            self._told.pop(name, None)
            return True
        told = self._told.setdefault(name, set())
        told.add(ready_condition(old).get("reason", ""))
        return ready_condition(new)["reason"] in _VERDICTS - told

    def _last_s(self, name: str) -> float:
        return self._written_s.get(name, -math.inf)


class ReplacementPacer:
    """Times how long each daemon has had no healthy cluster, so no node's clock matters."""

    def __init__(self, after_s: float) -> None:
        self._after_s = after_s
        self._sick_since_s: dict[str, float] = {}
        self._next_s = -math.inf
        # For a node whose daemon has not been healthy since: the last wait, and when it ends.
        self._holds: dict[str | None, tuple[float, float]] = {}

    def due(self, posts: Sequence[Post], now_s: float) -> Pod | None:
        daemons = [(pod, report) for post in posts for pod, report in post.daemons if report]
        sick = [pod for pod, report in daemons if not report.healthy]
        self._sick_since_s = {pod.uid: self._sick_since_s.get(pod.uid, now_s) for pod in sick}
        for pod, report in daemons:
            if report.healthy and report.ready:
                self._holds.pop(pod.node, None)
        overdue = [
            pod
            for pod in sick
            if now_s - self._sick_since_s[pod.uid] >= self._after_s
            and now_s >= max(self._next_s, self._holds.get(pod.node, (0, -math.inf))[1])
        ]
        return min(overdue, key=lambda pod: self._sick_since_s[pod.uid], default=None)

    def note_attempt(self, pod: Pod, now_s: float) -> None:
        last_s, _ = self._holds.get(pod.node, (max(self._after_s, _REPLACEMENT_INTERVAL_S), 0))
        wait_s = min(2 * last_s, _MAX_NODE_INTERVAL_S)
        self._holds[pod.node] = (wait_s, now_s + wait_s)
        self._next_s = now_s + _REPLACEMENT_INTERVAL_S
