"""What a pod is told when its card dies, and when it is evicted."""

import asyncio
import time

import pytest

from daemonkit.k8s import connected
from deviceplugin.config import Config, HealthSettings
from deviceplugin.inventory.card import Outage
from deviceplugin.kubelet.podresources import PodResources
from deviceplugin.node.eviction import Evictor
from npu.hardware.faults.injection import inject
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from npu.hardware.state.node import create_cards
from tests.support.daemons import wait_until
from tests.support.fake_pod_resources import claiming_pod, pod, reply
from tests.support.plugins import CLUSTER, SHARED, WHOLE

FAULT_S = 3600
WEB = ("team", "web")
FAILED = "NPU card 1 has failed (cluster-6): it broke."


def manifest(name="web", node="node-1", phase="Running", **metadata):
    defaults = {
        "uid": f"uid-of-{name}",
        "creationTimestamp": "1970-01-01T00:00:00Z",
        "ownerReferences": [{"kind": "ReplicaSet", "controller": True}],
    }
    return {"metadata": defaults | metadata, "spec": {"nodeName": node}, "status": {"phase": phase}}


class Node:
    """The pod "web" has card 1, whose cluster-6 died at FAULT_S. Passes happen on request."""

    def __init__(self, api, pod_resources):
        self.outages = {ClusterId(1, 2): Outage("it broke", FAULT_S * 10**9)}
        self.claims_are_tainted = False
        self._api, self._kubelet = api, PodResources(pod_resources.folder)
        api.pods[WEB] = manifest()
        pod_resources.answer = reply(pod("web", WHOLE, "card-1"))
        self.start_plugin()

    def start_plugin(self, **health):
        self._evictor = Evictor(
            "node-1",
            Config(health=HealthSettings(**health)),
            lambda: self.outages,
            self._kubelet.allocations,
            lambda: self.claims_are_tainted,
            lambda: self._now_s,
        )

    def after(self, seconds):
        """Make a pass this long after the fault, and return its Events' reasons."""

        async def one_pass():
            async with connected() as client:
                await self._evictor.reconcile(client)

        self._now_s, before = FAULT_S + seconds, len(self._api.events)
        asyncio.run(one_pass())
        return [event["reason"] for event in self._api.events[before:]]


@pytest.fixture
def node(api, pod_resources, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    # The client reads KUBECONFIG when it is imported.
    default = "kubernetes.aio.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION"
    monkeypatch.setattr(default, api.environ["KUBECONFIG"])
    return Node(api, pod_resources)


def test_a_pod_is_warned_once_and_evicted_on_time(node, api):
    assert node.after(1) == ["NPUUnhealthy"]
    assert node.after(100) == node.after(299) == []
    assert WEB in api.pods
    assert node.after(300) == ["NPUEvicted"]
    assert not api.pods
    node.outages = {}
    assert node.after(301) == []

    warning, eviction = api.events
    assert warning["message"] == (
        f"{FAILED} The pod will be evicted at 1970-01-01T01:05:00Z unless the card recovers."
    )
    assert eviction["message"].startswith(FAILED)
    subject = {"kind": "Pod", "namespace": "team", "name": "web", "uid": "uid-of-web"}
    for event in api.events:
        assert event["involvedObject"].items() >= subject.items()
        assert (event["type"], event["source"]["host"]) == ("Warning", "node-1")


def test_a_recovery_is_announced_and_ends_all_requests(node, api, pod_resources):
    node.after(1)
    node.outages = {}
    assert node.after(299) == ["NPUHealthy"]
    assert api.events[-1]["type"] == "Normal"
    asked = []
    api.requests.clear()
    pod_resources.answer = asked.append
    node.after(1000)
    assert api.requests == asked == []


def test_only_the_pods_of_the_dead_npc_cluster_are_concerned(node, api, pod_resources):
    pods = [
        pod("part", CLUSTER, "cluster-6"),
        pod("share", SHARED, "card-1-share-0"),
        claiming_pod("claim", "npu.stream.com", "card-1"),
        pod("other-part", CLUSTER, "cluster-7"),
        pod("other-card", WHOLE, "card-0"),
        pod("other-vendor", "example.com/npu", "card-1"),
    ]
    pod_resources.answer = reply(*pods)
    api.pods = {("team", each["name"]): manifest(each["name"]) for each in pods}
    assert node.after(300) == ["NPUEvicted"] * 3
    assert {name for _, name in api.pods} == {"other-part", "other-card", "other-vendor"}


@pytest.mark.parametrize(
    ("metadata", "evict_after_s", "reason"),
    [
        ({"ownerReferences": []}, 300, "no controller"),
        ({"ownerReferences": [{"kind": "ConfigMap"}]}, 300, "no controller"),
        ({"ownerReferences": [{"kind": "Node", "controller": True}]}, 300, "no controller"),
        ({"annotations": {"stream.com/tolerate-faults": "true"}}, 300, "tolerate-faults"),
        ({}, 0, "turned off"),
    ],
)
def test_a_pod_that_stays_is_told_why_and_reminded(node, api, metadata, evict_after_s, reason):
    api.pods[WEB] = manifest(**metadata)
    node.start_plugin(evict_after_seconds=evict_after_s)
    assert [node.after(s) for s in (1, 1000, 2000)] == [["NPUUnhealthy"], [], ["NPUUnhealthy"]]
    assert WEB in api.pods
    assert "will not be evicted" in api.events[0]["message"]
    assert reason in api.events[0]["message"]


def test_an_annotation_counts_up_to_the_last_moment_and_until_it_is_removed(node, api):
    node.after(299)
    api.pods[WEB] = manifest(annotations={"stream.com/tolerate-faults": "true"})
    assert node.after(300) == ["NPUUnhealthy"]
    api.pods[WEB] = manifest()
    assert node.after(360) == ["NPUEvicted"]


def test_tainted_claims_are_left_to_kubernetes(node, api, pod_resources):
    node.claims_are_tainted = True
    api.pods["team", "claim"] = manifest("claim")
    pod_resources.answer += reply(claiming_pod("claim", "npu.stream.com", "cluster-6"))
    assert sorted(node.after(300)) == ["NPUEvicted", "NPUUnhealthy"]
    assert list(api.pods) == [("team", "claim")]


@pytest.mark.parametrize(
    "successor",
    [
        manifest(node="node-2"),
        manifest(phase="Succeeded"),
        manifest(deletionTimestamp="1970-01-01T01:00:00Z"),
        manifest(uid="new", creationTimestamp="1970-01-01T01:04:59Z"),
    ],
)
def test_a_pod_that_has_ended_or_only_has_the_same_name_is_not_deleted(node, api, successor):
    node.after(1)
    api.pods[WEB] = successor
    assert "NPUEvicted" not in node.after(300)
    assert WEB in api.pods


def test_what_an_outage_prevents_happens_afterwards(node, api, pod_resources, caplog):
    api.failures = {"POST": 503}
    assert node.after(1) == node.after(2) == []
    assert caplog.text.count("cannot notify or evict") == 1
    api.failures = {"DELETE": 500}
    assert node.after(3) == ["NPUUnhealthy"]
    assert node.after(300) == []
    api.failures = {}
    pod_resources.stop()
    assert node.after(301) == []
    pod_resources.start()
    assert node.after(302) == ["NPUEvicted"]


def test_neither_refused_events_nor_another_pods_error_prevent_an_eviction(
    node, api, pod_resources
):
    pod_resources.answer += reply(pod("a", SHARED, "card-1-share-0"))
    api.failures = {"POST": 403, "/api/v1/namespaces/team/pods/a": 500}
    node.after(1)
    node.after(300)
    assert not api.pods


@pytest.mark.slow
def test_a_new_plugin_evicts_for_a_fault_that_is_old_enough(
    tmp_path, api, pod_resources, reporting
):
    create_cards(tmp_path, 2)
    inject(tmp_path, Kind.LOST, 0, time.time_ns())
    inject(tmp_path, Kind.LOST, 1, time.time_ns() - 300 * 10**9)
    api.pods = {WEB: manifest(), ("team", "recent"): manifest("recent")}
    pod_resources.answer = reply(pod("web", WHOLE, "card-1"), pod("recent", WHOLE, "card-0"))
    with reporting():
        wait_until(lambda: len(api.events) == 4)
    told = {(each["involvedObject"]["name"], each["reason"]) for each in api.events}
    assert told == {("node-1", "NPUUnhealthy"), ("recent", "NPUUnhealthy"), ("web", "NPUEvicted")}
    assert list(api.pods) == [("team", "recent")]
