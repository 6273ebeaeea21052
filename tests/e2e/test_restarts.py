"""Cards come back after each kind of restart, and pods compute throughout."""

import pytest

from tests.e2e.examples import wait_for_right_answers
from tests.e2e.kubectl import wait_for
from tests.e2e.release import ALL_DEVICES, SHARED_CARD


@pytest.fixture
def check_aftermath(drill, drill_node, break_card):
    container = drill.container_id()

    def check():
        wait_for_right_answers(drill)
        assert "fault" not in drill.log()
        assert drill.container_id() == container
        assert drill_node.labels()["npu.offered"] == "true"
        # A stale count would look right too, so see it change.
        wait_for("the plugin's pod", lambda: drill_node.pod("plugin").is_ready())
        break_card(drill_node, SHARED_CARD, "lost")
        drill_node.wait_for_devices(ALL_DEVICES | {"npu-shared": 0})

    return check


def wait_until_back(node, old_registrations):
    def renewed():
        return dict(node.registrations().items() - old_registrations.items()).keys()

    wait_for("each resource to be registered again", lambda: renewed() == ALL_DEVICES.keys())
    node.wait_for_devices(ALL_DEVICES)


def test_cards_outlast_a_kubelet_restart(
    on_node, drill_node, check_aftermath, stopwatch, pytestconfig
):
    registrations = drill_node.registrations()
    plugin = drill_node.pod("plugin")
    container = plugin.container_id()
    with stopwatch("from a kubelet's restart until its cards are back"):
        on_node(drill_node, pytestconfig.getoption("restart_kubelet"))
        wait_until_back(drill_node, registrations)
    check_aftermath()
    assert plugin.container_id() == container


def test_cards_outlast_a_killed_plugin(on_node, drill_node, check_aftermath, stopwatch):
    registrations = drill_node.registrations()
    plugin = drill_node.pod("plugin")
    container = plugin.container_id()
    with stopwatch("from a plugin's SIGKILL until its cards are back"):
        on_node(drill_node, f"ctr --namespace k8s.io tasks kill --signal SIGKILL {container}")
        wait_until_back(drill_node, registrations)
    wait_for("a new container", lambda: plugin.container_id() != container)
    check_aftermath()


@pytest.mark.long
def test_cards_outlast_an_upgrade(release, check_aftermath, stopwatch):
    waiting = {node: (node.pod("plugin").name, node.registrations()) for node in release.nodes()}

    def node_whose_turn_it_is():
        pods = release.pods("plugin")
        kept = {pod.name for pod in pods if "deletionTimestamp" not in pod.manifest["metadata"]}
        return next((node for node, (pod, _) in waiting.items() if pod not in kept), None)

    release.upgrade({"plugin": {"placement": "spread"}})
    while waiting:
        node = wait_for("a plugin to be replaced", node_whose_turn_it_is)
        _, registrations = waiting.pop(node)
        with stopwatch("from a plugin's replacement by `helm upgrade` until its cards are back"):
            wait_until_back(node, registrations)
    release.wait_until_ready()
    check_aftermath()
