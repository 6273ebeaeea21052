"""What containers are given."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from deviceplugin.inventory.card import Card
from deviceplugin.inventory.device_ids import npc_clusters_of
from npu.hardware.state.node import cluster_folder
from tests.support.daemons import wait_until
from tests.support.plugins import (
    CLUSTER,
    EVERY_MODE,
    SECOND_BROKEN,
    SHARED,
    WHOLE,
    first_connections,
    running_plugin,
)


def clusters(response):
    """The numbers of the clusters that are mounted, with any repeats."""
    folders = [Path(mount.host_path) for mount in response.mounts if mount.read_only]
    return [int(folder.name.removeprefix("cluster-")) for folder in folders]


@pytest.fixture
def every_mode(tmp_path, kubelet):
    with running_plugin(tmp_path, kubelet, EVERY_MODE):
        yield first_connections(kubelet)


def test_allocate_mounts_only_the_allocated_clusters(tmp_path, connection):
    (response,) = connection.allocate(["card-1"])
    assert response.envs == {"STC_STATE_DIR": "/var/lib/stream-npu"}
    assert [(m.host_path, m.container_path, m.read_only) for m in response.mounts] == [
        (f"{tmp_path}/{path}", f"/var/lib/stream-npu/{path}", not path.endswith("holders"))
        for number in (4, 5, 6, 7)
        for path in (f"card-1/cluster-{number}", f"card-1/cluster-{number}/holders")
    ]


def test_allocate_mounts_a_cleared_folder_of_the_holders_dir(tmp_path, kubelet, monkeypatch):
    monkeypatch.setattr("deviceplugin.plugin._POLLS_PER_MAINTENANCE", 10**6)
    with running_plugin(tmp_path / "state", kubelet, holders_dir=tmp_path / "memory"):
        connection = kubelet.next_registration()
        (tmp_path / "memory/cluster-4/note").touch()
        (response,) = connection.allocate(["card-1"])
        assert not any((tmp_path / "memory/cluster-4").iterdir())
    assert {m.container_path: m.host_path for m in response.mounts if not m.read_only} == {
        f"/var/lib/stream-npu/card-1/cluster-{n}/holders": f"{tmp_path}/memory/cluster-{n}"
        for n in (4, 5, 6, 7)
    }


def test_allocate_answers_each_container_alike_in_any_order(connection):
    both, one = connection.allocate(["card-0", "card-1"], ["card-0"])
    assert (len(both.mounts), len(one.mounts)) == (16, 8)
    assert list(connection.allocate(["card-1", "card-0"])) == [both]


def test_allocate_refuses_unknown_and_unhealthy_cards_and_carries_on(tmp_path, connection):
    (tmp_path / "card-1").rename(tmp_path / "gone")
    assert connection.next_listing() == SECOND_BROKEN
    with pytest.raises(grpc.RpcError, match=r"no device '\.\./card-0'"):
        connection.allocate(["../card-0"])
    with pytest.raises(grpc.RpcError, match="card-1 is unhealthy: cannot read"):
        connection.allocate(["card-0", "card-1"])
    assert len(connection.allocate(["card-0"])) == 1


def test_every_listed_id_parses_to_the_clusters_that_it_mounts(tmp_path, every_mode):
    for connection in every_mode:
        for device_id in connection.devices:
            (response,) = connection.allocate([device_id])
            folders = [str(cluster_folder(tmp_path, each)) for each in npc_clusters_of(device_id)]
            assert [mount.host_path for mount in response.mounts if mount.read_only] == folders


@pytest.mark.parametrize(
    "device_id",
    ["", "GPU-0", "card-01", "card-0\n", "cluster-1-share-0", "card-" + "9" * 5000],
    ids=lambda name: name[:20],
)
def test_a_foreign_id_names_no_cluster(device_id):
    assert npc_clusters_of(device_id) is None


def test_clusters_of_different_cards_can_go_to_one_container(every_mode):
    (response,) = every_mode[1].allocate(["cluster-10", "cluster-5"])
    assert clusters(response) == [5, 10]


def test_several_shares_of_one_card_mount_it_once(every_mode):
    (response,) = every_mode[2].allocate(["card-3-share-1", "card-3-share-0"])
    assert clusters(response) == [12, 13, 14, 15]


def test_a_resource_never_gives_out_the_devices_of_another(every_mode):
    for device_id in ("card-1", "cluster-4"):
        with pytest.raises(grpc.RpcError, match="no device"):
            every_mode[0].allocate([device_id])


def test_a_container_can_ask_for_all_three_resources_without_a_clash(kubelet, every_mode):
    response = kubelet.admit("pod", {WHOLE: 1, CLUSTER: 1, SHARED: 1})
    assert clusters(response) == [0, 1, 2, 3, 4, 12, 13, 14, 15]
    assert len({mount.container_path for mount in response.mounts}) == len(response.mounts)
    assert response.envs == {"STC_STATE_DIR": "/var/lib/stream-npu"}


def test_an_init_containers_devices_are_handed_on(kubelet, every_mode):
    assert clusters(kubelet.admit("first", {CLUSTER: 3}, init_limits={CLUSTER: 1})) == [4, 5, 6]
    assert clusters(kubelet.admit("second", {WHOLE: 1}, init_limits={WHOLE: 1})) == [0, 1, 2, 3]
    assert kubelet.admit("third", {WHOLE: 1}) is None


@pytest.mark.parametrize(
    ("placement", "expected"),
    [("pack", [[4], [5, 6], [8, 9]]), ("spread", [[4], [5, 8], [6, 9]])],
)
def test_pods_are_placed_as_configured(tmp_path, kubelet, placement, expected):
    with running_plugin(tmp_path, kubelet, EVERY_MODE, placement=placement):
        first_connections(kubelet)
        pods = [kubelet.admit(pod, {CLUSTER: size}) for pod, size in enumerate([1, 2, 2])]
    assert list(map(clusters, pods)) == expected


def test_a_preference_avoids_unhealthy_devices_and_is_never_an_error(tmp_path, connection):
    shutil.rmtree(tmp_path / "card-0")
    connection.wait_for_unhealthy("card-0")
    assert connection.prefer(["card-0", "card-1"], 1) == ["card-1"]
    assert connection.prefer(["unknown", "card-1"], 2**31 - 1) == ["card-1", "unknown"]
    assert connection.prefer([], -1) == []


def test_concurrent_allocations_each_get_their_own_devices(every_mode):
    numbers = [*range(4, 12)] * 4
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda number: every_mode[1].allocate([f"cluster-{number}"]), numbers)
    assert [clusters(response) for (response,) in answers] == [[number] for number in numbers]


def test_allocate_answers_while_the_cards_files_hang(connection, monkeypatch):
    hanging, released = threading.Event(), threading.Event()

    def hang(card, now_ns):
        hanging.set()
        released.wait()
        return {}

    monkeypatch.setattr(Card, "outages", hang)
    try:
        wait_until(hanging.is_set)
        assert connection.allocate(["card-0"])
    finally:
        released.set()


def test_a_stored_answer_still_holds_after_a_reboot_that_wiped_the_cards(tmp_path, kubelet):
    with running_plugin(tmp_path / "node", kubelet, EVERY_MODE):
        before = [each.devices for each in first_connections(kubelet)]
        kubelet.admit("pod", {WHOLE: 1, CLUSTER: 2, SHARED: 1})
    kubelet.stop()
    shutil.rmtree(tmp_path / "node")
    kubelet.start()
    with running_plugin(tmp_path / "node", kubelet, EVERY_MODE):
        assert [each.devices for each in first_connections(kubelet)] == before
    assert {Path(mount.host_path).is_dir() for mount in kubelet.checkpoint["pod"].mounts} == {True}
