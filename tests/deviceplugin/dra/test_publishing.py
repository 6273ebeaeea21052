"""The slices, in a real API server whose alpha gates are off."""

import json
import time

import pytest

from deviceplugin.dra.slices import SLICES_PATH
from npu.hardware.faults.injection import inject, reset_card
from npu.hardware.faults.records import Kind
from npu.hardware.ids import ClusterId
from tests.deviceplugin.dra.cards import PARTS_1, parts
from tests.deviceplugin.dra.node import RESERVE
from tests.support.control_plane import NODES
from tests.support.daemons import wait_until

pytestmark = pytest.mark.slow


def history(node, version):
    """Every state that the node's slices have had since this resourceVersion."""
    path = f"{node.slices_path}&watch=true&resourceVersion={version}&timeoutSeconds=1"
    events = node.api.run("kubectl", "get", "--raw", path).stdout.splitlines()
    return [json.loads(event)["object"] for event in events]


def test_a_card_and_its_parts_are_never_published_together_and_nothing_is_written_twice(node):
    version = node.api.get(node.slices_path)["metadata"]["resourceVersion"]
    for device in ("card-0", "cluster-4"):
        with node.running():
            node.wait_for_devices("card-0", *PARTS_1)
            assert not node.prepare(node.claim(device)).error
    (only,) = history(node, version)
    assert [device["name"] for device in only["spec"]["devices"]] == ["card-0", *PARTS_1]
    assert only["spec"]["pool"] == {"name": node.name, "generation": 1, "resourceSliceCount": 1}
    assert [owner["uid"] for owner in only["metadata"]["ownerReferences"]] == [node.uid]


def test_each_card_has_one_owner(node):
    with node.running(cards=1, before=[{"count": 1, "mode": "whole"}]):
        assert node.kubelet.next_registration().next_listing() == {"card-0": "Healthy"}
        node.wait_for_devices("card-1")
        assert "mode: dra" in node.prepare(node.claim("card-0")).error
        labels = wait_until_labelled(node)
        assert labels["stream.com/npu-dra.offered"] == labels["stream.com/npu.offered"] == "true"


def wait_until_labelled(node):
    def labels():
        return node.api.get(f"{NODES}/{node.name}")["metadata"].get("labels")

    wait_until(labels)
    return labels()


def test_deleted_changed_and_stray_slices_are_put_right(node):
    with node.running():
        node.wait_for_devices("card-0", *PARTS_1)
        (first,) = node.slices()
        node.api.delete(f"{SLICES_PATH}/{first['metadata']['name']}")
        node.wait_for_devices("card-0", *PARTS_1)

        (second,) = node.slices()
        change = {"spec": {"devices": [{"name": "card-1"}]}}
        node.api.patch(f"{SLICES_PATH}/{second['metadata']['name']}", change)
        node.wait_for_devices("card-0", *PARTS_1)

        node.api.create(SLICES_PATH, {"metadata": {"name": node.name}, "spec": second["spec"]})
        wait_until(lambda: [each["spec"]["pool"]["generation"] for each in node.slices()] == [2])


def test_a_faulty_device_is_withdrawn_until_it_recovers(node):
    with node.running():
        node.wait_for_devices("card-0", *PARTS_1)
        for number in (1, 5):
            inject(
                node.state_dir,
                Kind.ECC_UNCORRECTABLE,
                ClusterId.from_number(number),
                time.time_ns(),
            )
        node.wait_for_devices("cluster-4", "cluster-6", "cluster-7")
        inject(node.state_dir, Kind.LOST, 1, time.time_ns())
        node.wait_for_devices()
        reset_card(node.state_dir, 0)
        node.wait_for_devices("card-0")


def test_a_held_card_is_split_only_once_it_is_free(node):
    claim = node.claim("card-1")
    with node.running(dra={"splitCards": 0}):
        assert not node.prepare(claim).error
    with node.running(dra={"splitCards": 2}):
        node.wait_for_devices(*parts(0), "card-1")
        node.unprepare(claim)
        node.wait_for_devices(*parts(0), *PARTS_1)


def test_the_reservation_follows_the_daemon_and_outlasts_its_pod_and_the_driver(node):
    def reserved():
        return [n for n, each in node.devices().items() if each["attributes"]["reserved"]["bool"]]

    claim = node.claim("card-0", config=[RESERVE])
    with node.running(cards=3, dra={"reservedCards": 1}):
        wait_until(lambda: reserved() == ["card-2"])
        assert not node.prepare(claim).error
        wait_until(lambda: reserved() == ["card-0"])
        node.unprepare(claim)
    with node.running(cards=4, dra={"reservedCards": 1}):
        node.wait_for_devices("card-0", "card-1", *parts(2), "card-3")
        assert reserved() == ["card-0"]


def test_slices_go_with_the_last_card(node):
    with node.running():
        wait_until(node.slices)
    with node.running(cards=0):
        wait_until(lambda: not node.slices())
