"""How the cluster reacts to a broken card, and to its recovery."""

from tests.e2e.examples import card_of, wait_for_report, wait_for_right_answers
from tests.e2e.kubectl import wait_for
from tests.e2e.release import ALL_DEVICES, CLUSTER_CARD, SHARED_CARD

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
