"""The slices, in a real API server that has partitionable devices and taints."""

import time
from datetime import datetime

import pytest

from deviceplugin.resources import MAX_CARDS
from npu.hardware.faults.injection import inject, reset_card
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from tests.deviceplugin.dra.cards import CARD_0, PARTS_1
from tests.deviceplugin.dra.node import GATES
from tests.support.control_plane import control_plane
from tests.support.daemons import wait_until

pytestmark = pytest.mark.slow

BOTH = ["NoSchedule", "NoExecute"]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("api"), GATES) as plane:
        yield plane


def break_npc_cluster(node, number, ago_s=0):
    at_ns = time.time_ns() - ago_s * 10**9
    inject(node.state_dir, Kind.ECC_UNCORRECTABLE, ClusterId.from_number(number), at_ns)
    return at_ns / 1e9


def test_the_largest_node_is_one_complete_pool_and_a_fault_rewrites_one_slice(node):
    def versions():
        return {each["metadata"]["resourceVersion"] for each in node.slices()}

    with node.running(cards=MAX_CARDS):
        wait_until(lambda: len(node.devices()) == 5 * MAX_CARDS)
        assert all(device["consumesCounters"] for device in node.devices().values())
        pool = {"name": node.name, "generation": 1, "resourceSliceCount": 8}
        assert [each["spec"]["pool"] for each in node.slices()] == [pool] * 8
        before = versions()
        break_npc_cluster(node, 255)
        wait_until(node.taints)
        assert len(versions() - before) == 1
    with node.running(cards=9):
        pool |= {"generation": 2, "resourceSliceCount": 2}
        wait_until(lambda: [each["spec"]["pool"] for each in node.slices()] == [pool] * 2)


def test_a_fault_taints_at_once_and_evicts_when_its_time_is_up(node):
    with node.running(health={"evictAfterSeconds": 3600}):
        node.wait_for_devices(*CARD_0, "card-1", *PARTS_1)
        break_npc_cluster(node, 1)
        fresh = {"card-0": ["NoSchedule"], "cluster-1": ["NoSchedule"]}
        wait_until(lambda: node.taints() == fresh)

        due_s = break_npc_cluster(node, 6, ago_s=3599) + 3600
        wait_until(lambda: node.taints() == fresh | {"card-1": BOTH, "cluster-6": BOTH})
        assert time.time() >= due_s
        added = node.devices()["card-1"]["taints"][1]["timeAdded"]
        assert datetime.fromisoformat(added).timestamp() == int(due_s)
        reset_card(node.state_dir, 1)
        wait_until(lambda: node.taints() == fresh)


def test_a_restart_does_not_put_an_eviction_off_and_zero_never_evicts(node):
    with node.running(cards=1, health={"evictAfterSeconds": 0}):
        break_npc_cluster(node, 0, ago_s=3600)
        wait_until(lambda: node.taints() == {"card-0": ["NoSchedule"], "cluster-0": ["NoSchedule"]})
    with node.running(cards=1, health={"evictAfterSeconds": 3600}):
        wait_until(lambda: node.taints() == {"card-0": BOTH, "cluster-0": BOTH})


def test_the_daemons_card_is_tainted_only_when_nothing_of_it_is_left(node):
    with node.running(cards=1, dra={"reservedCards": 1}):
        break_npc_cluster(node, 0, ago_s=3600)
        wait_until(lambda: node.taints() == {"cluster-0": BOTH})
        inject(node.state_dir, Kind.LOST, 0, time.time_ns())
        wait_until(lambda: node.taints().get("card-0") == ["NoSchedule"])


def test_the_driver_follows_a_server_that_restarts_with_its_gates_off(node):
    with node.running():
        node.wait_for_devices(*CARD_0, "card-1", *PARTS_1)
        assert not node.prepare(node.claim("cluster-0")).error
        node.api.kill("kube-apiserver")
        try:
            node.api.options = ""
            node.api.start_api_server()
            break_npc_cluster(node, 7)
            node.wait_for_devices(*CARD_0[1:], *PARTS_1[:3])
        finally:
            node.api.options = GATES
