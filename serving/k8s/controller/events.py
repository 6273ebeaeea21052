"""The Events that the controller posts about NPUModels and the daemons' pods."""

from collections.abc import Collection

from daemonkit.events import event
from daemonkit.k8s import Json
from serving.k8s.controller.fleet import Pod
from serving.k8s.controller.status import ready_condition
from serving.k8s.npu_model import API_VERSION, NpuModel

_SOURCE = {"component": "stream-npu-controller"}
# Every model passes through these at each node of a rollout.
_PASSING_REASONS = {"NoDaemon", "DaemonNotReady", "Loading"}


class ModelEvents:
    """One Event when a generation begins to load, and one at each change of its outcome."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._last_reasons: dict[str, str | None] = {}  # By UID.

    def of_change(self, model: NpuModel, old: Json, new: Json) -> Json | None:
        """`old` and `new` are statuses."""
        condition = ready_condition(new)
        reason, generation = condition["reason"], new["observedGeneration"]
        last = self._last_reasons.setdefault(model.uid, ready_condition(old).get("reason"))
        is_new_generation = old.get("observedGeneration") != generation
        if not is_new_generation and (reason == last or reason in _PASSING_REASONS):
            return None
        self._last_reasons[model.uid] = reason
        subject = {"apiVersion": API_VERSION, "kind": "NPUModel", "namespace": self._namespace}
        subject |= {"name": model.name, "uid": model.uid}
        detail = condition["message"] or f"served on {new['readyNodes']} node(s)"
        warning = reason not in {"Ready", *_PASSING_REASONS}
        message = f"generation {generation}: {detail}"
        return event(_SOURCE, subject, reason, message, warning=warning)

    def keep_only(self, uids: Collection[str]) -> None:
        self._last_reasons = {uid: x for uid, x in self._last_reasons.items() if uid in uids}


def replacement_event(namespace: str, pod: Pod) -> Json:
    subject = {"apiVersion": "v1", "kind": "Pod", "namespace": namespace}
    subject |= {"name": pod.name, "uid": pod.uid}
    message = "deleted for having no healthy NPC cluster, so that its successor gets another card"
    return event(_SOURCE, subject, "NoHealthyCluster", message, warning=True)
