"""A card is never offered under a new resource while someone has it under the old one."""

import pytest

from deviceplugin.config import CardGroup, Config
from deviceplugin.inventory.devices import Inventory
from deviceplugin.kubelet.podresources import PodResources
from deviceplugin.resources import Mode
from npu.hardware.access.holder import held_clusters
from npu.hardware.state.node import create_cards
from tests.support.cards import other_process
from tests.support.fake_pod_resources import claiming_pod, pod, reply
from tests.support.plugins import CLUSTER, SHARED, WHOLE, running_plugin

ONE_IN_CLUSTERS = [{"mode": "cluster"}, {"mode": "whole"}]


def first_device(state_dir, mode, prefix="stream.com", pod_resources=None):
    config = Config(prefix, cards=(CardGroup(mode=mode),))
    source = PodResources(pod_resources.folder).allocations if pod_resources else frozenset
    return Inventory(state_dir, config, source).devices[0]


def test_a_held_card_is_not_offered_in_its_new_mode_until_it_is_idle(tmp_path, kubelet):
    create_cards(tmp_path, 2)
    environ = {"STC_STATE_DIR": str(tmp_path), "STC_SET_DEVICES": "1,4"}
    with other_process(environ, "held_clusters(os.environ)") as holder:
        with running_plugin(tmp_path, kubelet, ONE_IN_CLUSTERS):
            assert set(kubelet.next_registration(CLUSTER).next_listing().values()) == {"Unhealthy"}
            assert kubelet.next_registration().next_listing() == {"card-1": "Healthy"}
        with running_plugin(tmp_path, kubelet, ONE_IN_CLUSTERS):
            connection = kubelet.next_registration(CLUSTER)
            assert set(connection.next_listing().values()) == {"Unhealthy"}
            holder.kill()
            connection.wait_for_unhealthy()


def test_an_idle_pod_keeps_its_card_from_the_new_mode_until_it_ends(
    tmp_path, kubelet, pod_resources
):
    other_card = pod("other", WHOLE, "card-1")
    pod_resources.answer = reply(pod("idle", WHOLE, "card-0"), other_card)
    with running_plugin(tmp_path, kubelet, ONE_IN_CLUSTERS):
        connection = kubelet.next_registration(CLUSTER)
        assert set(connection.next_listing().values()) == {"Unhealthy"}
        pod_resources.answer = reply(other_card)
        connection.wait_for_unhealthy()


@pytest.mark.parametrize(
    ("idle", "prefix", "blocks"),
    [
        (pod("idle", CLUSTER, "cluster-3"), "stream.com", True),
        (pod("idle", CLUSTER, "cluster-3"), "a.example", True),
        (claiming_pod("idle", "npu.stream.com", "cluster-3"), "stream.com", True),
        (claiming_pod("idle", "npu.stream.com", "card-0"), "a.example", True),
        (pod("idle", SHARED, "card-0-share-1"), "stream.com", False),
        (pod("idle", "other-vendor.example/npu", "card-0"), "stream.com", False),
    ],
)
def test_the_pod_in_the_way_is_named_and_its_card_is_not_dead(
    tmp_path, pod_resources, idle, prefix, blocks
):
    first_device(tmp_path, Mode.CLUSTER)
    pod_resources.answer = reply(idle)
    device = first_device(tmp_path, Mode.SHARED, prefix, pod_resources)
    assert device.problem.startswith('pod "team/idle" has') if blocks else device.problem is None
    assert not device.is_dead


def test_a_card_goes_to_dra_only_once_the_device_plugins_pods_have_ended(tmp_path, pod_resources):
    pod_resources.answer = reply(pod("idle", WHOLE, "card-0"))
    assert "team/idle" in first_device(tmp_path, Mode.DRA, pod_resources=pod_resources).problem
    pod_resources.answer = reply(claiming_pod("new", "npu.stream.com", "card-0"))
    assert first_device(tmp_path, Mode.DRA, pod_resources=pod_resources).problem is None


def test_only_a_change_of_mode_waits_for_a_kubelet_that_is_down_or_starting(
    tmp_path, pod_resources
):
    def problem(mode):
        return first_device(tmp_path, mode, pod_resources=pod_resources).problem

    pod_resources.stop()
    assert problem(Mode.WHOLE) is None
    assert "pod-resources" in problem(Mode.SHARED)
    pod_resources.start(age_s=0)
    assert "pod-resources" in problem(Mode.SHARED)
    pod_resources.answer = reply({"name": "kube-proxy"})
    assert problem(Mode.SHARED) is None


@pytest.mark.parametrize(
    ("mode", "prefix", "usable"),
    [
        (Mode.SHARED, "stream.com", True),
        (Mode.WHOLE, "stream.com", False),
        (Mode.SHARED, "a.example", False),
    ],
)
def test_a_held_card_is_usable_only_as_the_resource_that_it_was(tmp_path, mode, prefix, usable):
    assert first_device(tmp_path, Mode.SHARED).problem is None
    held_clusters({"STC_STATE_DIR": str(tmp_path)})
    assert (first_device(tmp_path, mode, prefix).problem is None) is usable


def test_a_spoiled_record_of_the_resource_is_reported_and_written_anew(tmp_path, caplog):
    create_cards(tmp_path, 1)
    (tmp_path / "card-0/offer.json").write_text('{"resource": "stream.com/npu"}')
    assert first_device(tmp_path, Mode.SHARED).problem is None
    assert "offer.json is not in version 1" in caplog.text
    assert SHARED in (tmp_path / "card-0/offer.json").read_text()
