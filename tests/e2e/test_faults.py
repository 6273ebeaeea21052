"""How the cluster reacts to a broken card, and to its recovery."""

import pytest

from tests.e2e.examples import card_of, wait_for_report, wait_for_right_answers
from tests.e2e.kubectl import wait_for
from tests.e2e.release import ALL_DEVICES, CLUSTER_CARD, SHARED_CARD, Node

LOWERED = "from a fault to a lower allocatable count"


def test_a_fault_stops_a_pods_work_and_recovery_resumes_it(
    drill, drill_node, break_card, stopwatch
):
    node, card = drill_node, card_of(drill)
    pods = drill, node.pod("plugin")
    containers = [pod.container_id() for pod in pods]
    old_events = node.events()

    with stopwatch(LOWERED):
        break_card(node, card, "overheat")
        node.wait_for_devices(ALL_DEVICES | {"npu": 1})
    assert node.devices("capacity") == ALL_DEVICES
    wait_for_report(drill, "fault: ")

    node.stc("fault", "clear", "--card", card)
    node.wait_for_devices(ALL_DEVICES)
    wait_for_right_answers(drill)
    assert [pod.container_id() for pod in pods] == containers

    def new_reasons():
        return {reason for name, reason in node.events().items() if name not in old_events}

    wait_for("both events", lambda: new_reasons() >= {"NPUUnhealthy", "NPUHealthy"})


def test_a_card_fault_takes_all_its_clusters_and_replicas(release, break_card, stopwatch):
    node, *others = release.nodes()
    with stopwatch(LOWERED):
        break_card(node, CLUSTER_CARD, "lost")
        node.wait_for_devices(ALL_DEVICES | {"npu-cluster": 0})
    with stopwatch(LOWERED):
        break_card(node, SHARED_CARD, "lost")
        node.wait_for_devices(ALL_DEVICES | {"npu-cluster": 0, "npu-shared": 0})
    assert all(other.devices() == ALL_DEVICES for other in others)


def test_a_cluster_fault_takes_that_cluster_until_a_reset(release, break_card, stopwatch):
    node = release.nodes()[0]
    with stopwatch(LOWERED):
        break_card(node, CLUSTER_CARD, "ecc-uncorrectable", "--cluster", 4 * CLUSTER_CARD + 1)
        node.wait_for_devices(ALL_DEVICES | {"npu-cluster": 3})
    with stopwatch("from a reset to the full allocatable count"):
        node.stc("smi", "-r", "-i", CLUSTER_CARD)
        node.wait_for_devices(ALL_DEVICES)


def test_the_daemon_is_unready_while_its_card_is_dead(release, break_card):
    node = release.nodes()[0]
    daemon = node.pod("serving")
    card, container = card_of(daemon), daemon.container_id()
    break_card(node, card, "lost")
    wait_for("the daemon to turn unready", lambda: not daemon.is_ready())
    node.stc("smi", "-r", "-i", card)
    wait_for("the daemon to turn ready", daemon.is_ready)
    assert daemon.container_id() == container


@pytest.mark.long
def test_a_deployment_is_told_of_its_dead_card_and_moves_and_blocks_no_upgrade(
    release, workloads, drill, break_card, stopwatch
):
    def kill_card_of(pod):
        node, card = Node(release, pod.node), card_of(pod)
        break_card(node, card, "lost")
        wait_for("an Event", lambda: "NPUUnhealthy" in reasons_of(pod))
        return node, card

    def reasons_of(pod):
        events = workloads.get("events", f"--field-selector=involvedObject.name={pod.name}")
        return {each["reason"] for each in events}

    def successor_of(pod):
        def found():
            return [x for x in workloads.pods("app=drill") if x.node and x.name != pod.name]

        (new,) = wait_for("another pod", found)
        wait_for_right_answers(new)
        return new

    node, card = kill_card_of(drill)
    assert "NPUUnhealthy" in workloads.kubectl("describe", "pod", drill.name)
    node.wait_for_devices(ALL_DEVICES | {"npu": 1})
    try:
        # The pod counts against the node's one healthy card, which the new daemon needs.
        release.upgrade({"serving": {"podAnnotations": {"revision": "2"}}})
        release.wait_until_ready()
        assert card_of(node.pod("serving")) != card
        second = successor_of(drill)
        node.stc("smi", "-r", "-i", card)

        release.upgrade({"plugin": {"health": {"evictAfterSeconds": 5}}})
        release.wait_until_ready()
        with stopwatch("from a card's death until its pod runs on another (evictAfterSeconds: 5)"):
            kill_card_of(second)
            assert successor_of(second).node == node.name
        assert "NPUEvicted" in reasons_of(second)
    finally:
        release.upgrade({"plugin": {"health": {"evictAfterSeconds": 300}}})
        release.wait_until_ready()
