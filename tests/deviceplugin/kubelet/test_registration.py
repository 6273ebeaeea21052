"""Registering with the kubelet, and staying registered."""

import asyncio

import grpc
import pytest

from deviceplugin.config import MAX_REPLICAS, Config
from deviceplugin.kubelet import registration
from deviceplugin.plugin import run
from deviceplugin.resources import MAX_CARDS
from npu.errors import NpuError
from tests.support.daemons import wait_until
from tests.support.plugins import ALL_HEALTHY, CLUSTER, EVERY_MODE, SHARED, WHOLE, running_plugin


def test_the_plugin_registers_its_resource(connection):
    request = connection.request
    assert (request.version, request.resource_name) == ("v1beta1", "stream.com/npu")
    assert "/" not in request.endpoint


def test_each_mode_is_a_resource_on_a_socket_of_its_own(tmp_path, kubelet):
    with running_plugin(tmp_path, kubelet, EVERY_MODE, resourcePrefix="a.example"):
        names = ("a.example/npu", "a.example/npu-cluster", "a.example/npu-shared")
        connections = list(map(kubelet.next_registration, names))
        assert len({each.socket for each in connections}) == 3
        assert [list(each.next_listing()) for each in connections] == [
            ["card-0"],
            [f"cluster-{number}" for number in range(4, 12)],
            ["card-3-share-0", "card-3-share-1", "card-4-share-0", "card-4-share-1"],
        ]


def test_the_longest_possible_list_reaches_the_kubelet(tmp_path, kubelet):
    cards = [{"count": MAX_CARDS, "mode": "shared", "replicas": MAX_REPLICAS}]
    with running_plugin(tmp_path, kubelet, cards):
        assert len(kubelet.next_registration(SHARED).next_listing()) == MAX_CARDS * MAX_REPLICAS


def test_a_node_without_cards_stays_up_and_says_why(tmp_path, kubelet, caplog):
    with running_plugin(tmp_path, kubelet, cards=[]):
        assert kubelet.next_registration().next_listing() == {}
    assert "configured with no cards" in caplog.text


def test_every_resource_returns_after_each_kubelet_restart(tmp_path, kubelet):
    with running_plugin(tmp_path, kubelet, EVERY_MODE):
        for _ in range(3):
            listings = [
                kubelet.next_registration(r).next_listing() for r in (WHOLE, CLUSTER, SHARED)
            ]
            assert list(map(len, listings)) == [1, 8, 4]
            kubelet.stop()
            kubelet.start()


def test_a_plugin_that_is_dropped_when_its_predecessor_leaves_comes_back(tmp_path, kubelet):
    with running_plugin(tmp_path, kubelet):
        kubelet.next_registration()
    with running_plugin(tmp_path, kubelet):
        assert kubelet.next_registration().next_listing() == ALL_HEALTHY
        kubelet.clean_up_by_name()
        assert kubelet.next_registration().next_listing() == ALL_HEALTHY


def test_a_registration_that_is_never_watched_is_made_again(tmp_path, kubelet, monkeypatch):
    monkeypatch.setattr(registration, "_FIRST_WATCH_TIMEOUT_S", 0.1)
    kubelet.streams_to_forget = 1
    with running_plugin(tmp_path, kubelet):
        wait_until(lambda: kubelet.next_registration().next_listing() == ALL_HEALTHY)


@pytest.mark.parametrize(
    "interrupt",
    [
        pytest.param(lambda connection: connection.end_stream(), id="stream ended"),
        pytest.param(lambda connection: connection.socket.unlink(), id="socket deleted"),
    ],
)
def test_the_plugin_registers_again_on_a_fresh_socket(kubelet, connection, interrupt):
    interrupt(connection)
    renewed = kubelet.next_registration()
    assert renewed.next_listing() == ALL_HEALTHY
    assert connection.next_listing() is None
    assert set(kubelet.folder.iterdir()) == {kubelet.folder / "kubelet.sock", renewed.socket}


def test_the_plugin_waits_for_a_late_kubelet(tmp_path, stopped_kubelet, caplog):
    with running_plugin(tmp_path, stopped_kubelet):
        wait_until(lambda: "there is no kubelet" in caplog.text)
        stopped_kubelet.start()
        assert stopped_kubelet.next_registration().next_listing() == ALL_HEALTHY


def test_an_unavailable_kubelet_is_tried_again(tmp_path, kubelet):
    kubelet.refusals = [(grpc.StatusCode.UNAVAILABLE, "starting")] * 2
    with running_plugin(tmp_path, kubelet):
        assert kubelet.next_registration().next_listing() == ALL_HEALTHY


def test_a_second_plugin_for_the_same_cards_is_refused(tmp_path, kubelet, connection):
    with pytest.raises(NpuError, match="another `stc plugin` manages"):
        asyncio.run(run(Config(), tmp_path, kubelet.folder))
    assert connection.socket.is_socket()
