"""The controller's view of the nodes, the daemons' DaemonSet and its pods."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from daemonkit.k8s import Json, labels_of
from serving.k8s.report import Report

# Kubernetes lets every DaemonSet's pods tolerate these.
_PRESSURES = ("disk-pressure", "memory-pressure", "pid-pressure")
_TOLERATED = {
    f"node.kubernetes.io/{name}"
    for name in (*_PRESSURES, "not-ready", "unreachable", "unschedulable")
}


@dataclass(frozen=True)
class Node:
    """`taints` are those that keep a DaemonSet's pods away."""

    name: str
    labels: Mapping[str, str]
    taints: tuple[Json, ...]
    ready: bool

    @classmethod
    def read(cls, manifest: Json) -> "Node":
        taints = tuple(
            taint
            for taint in manifest.get("spec", {}).get("taints", ())
            if taint["effect"] != "PreferNoSchedule" and taint["key"] not in _TOLERATED
        )
        return cls(manifest["metadata"]["name"], labels_of(manifest), taints, _is_ready(manifest))


@dataclass(frozen=True)
class DaemonSet:
    """`affinity_terms` are those of its required node affinity, if it has one."""

    uid: str
    node_selector: Mapping[str, str]
    tolerations: tuple[Json, ...]
    affinity_terms: tuple[Json, ...] = ()

    @classmethod
    def read(cls, manifest: Json) -> "DaemonSet":
        pod = manifest["spec"]["template"]["spec"]
        affinity = pod.get("affinity", {}).get("nodeAffinity", {})
        required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {})
        return cls(
            manifest["metadata"]["uid"],
            pod.get("nodeSelector", {}),
            tuple(pod.get("tolerations", ())),
            tuple(required.get("nodeSelectorTerms", ())),
        )

    def wants(self, node: Node) -> bool:
        """Whether it should have a pod on the node."""
        return (
            (not self.affinity_terms or any(_matches(term, node) for term in self.affinity_terms))
            and self.node_selector.items() <= node.labels.items()
            and all(any(_tolerates(each, x) for each in self.tolerations) for x in node.taints)
        )


@dataclass(frozen=True)
class Pod:
    name: str
    uid: str
    owner_uid: str | None
    node: str | None
    ready: bool
    terminating: bool

    @classmethod
    def read(cls, manifest: Json) -> "Pod":
        metadata = manifest["metadata"]
        owners = metadata.get("ownerReferences", ())
        return cls(
            metadata["name"],
            metadata["uid"],
            next((owner["uid"] for owner in owners if owner.get("controller")), None),
            manifest["spec"].get("nodeName"),
            _is_ready(manifest),
            "deletionTimestamp" in metadata,
        )


@dataclass(frozen=True)
class DaemonNode:
    """A node that should have a daemon. During an upgrade it may have none, or two."""

    node: Node
    daemons: tuple[tuple[Pod, Report | None], ...]


def daemon_nodes(
    daemon_set: DaemonSet, nodes: Iterable[Node], pods: Iterable[Pod], reports: Iterable[Report]
) -> list[DaemonNode]:
    """The Ready nodes that have a daemon or should have one, sorted by name."""
    by_pod = {report.pod_uid: report for report in reports}
    daemons: dict[str | None, list[tuple[Pod, Report | None]]] = {}
    for pod in pods:
        if pod.owner_uid == daemon_set.uid and not pod.terminating:
            daemons.setdefault(pod.node, []).append((pod, by_pod.get(pod.uid)))
    return [
        DaemonNode(node, tuple(daemons.get(node.name, ())))
        for node in sorted(nodes, key=lambda node: node.name)
        if node.ready and (node.name in daemons or daemon_set.wants(node))
    ]


def _is_ready(manifest: Json) -> bool:
    conditions = manifest.get("status", {}).get("conditions", ())
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def _matches(term: Json, node: Node) -> bool:
    """As in Kubernetes, a term with no requirement matches no node."""
    values = {"matchExpressions": node.labels, "matchFields": {"metadata.name": node.name}}
    results = [_meets(x, values[kind].get(x["key"])) for kind in values for x in term.get(kind, ())]
    return bool(results) and all(results)


def _meets(requirement: Json, value: str | None) -> bool:
    operator, values = str(requirement["operator"]), requirement.get("values", ())
    if operator in ("Gt", "Lt"):
        try:
            difference = int(value or "") - int(values[0])
        except ValueError:
            return False
        return difference > 0 if operator == "Gt" else difference < 0
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    return (value is not None) == (operator == "Exists")


def _tolerates(toleration: Json, taint: Json) -> bool:
    any_value = toleration.get("operator") == "Exists"
    return (
        toleration.get("effect", "") in ("", taint["effect"])
        and toleration.get("key", "") in ("", taint["key"])
        and (any_value or toleration.get("value", "") == taint.get("value", ""))
    )
