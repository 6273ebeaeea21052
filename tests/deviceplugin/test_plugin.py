import asyncio
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import pytest

from deviceplugin.plugin import run
from npu.errors import NpuError
from npu.hardware.holder import held_clusters
from npu.hardware.node import create_cards
from npu.hardware.usage import kept_totals
from tests.deviceplugin.kubelet import PATIENCE_S
from tests.hardware.cards import ONE_RUN, first_cluster

ALL_HEALTHY = {"card-0": "Healthy", "card-1": "Healthy"}
SECOND_BROKEN = {"card-0": "Healthy", "card-1": "Unhealthy"}
POLL_S = 0.01


@contextmanager
def running_plugin(state_dir, kubelet, cards=2):
    started = Future()

    async def main():
        started.set_result(asyncio.current_task())
        with suppress(asyncio.CancelledError):
            await run(state_dir, cards, kubelet.folder, POLL_S)

    with ThreadPoolExecutor(1) as pool:
        finished = pool.submit(asyncio.run, main())
        try:
            yield
        finally:
            task = started.result()
            if not task.done():
                task.get_loop().call_soon_threadsafe(task.cancel)
            finished.result()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(POLL_S)


@pytest.fixture
def connection(tmp_path, kubelet):
    """A plugin with two cards, which has registered and sent its first list."""
    with running_plugin(tmp_path, kubelet):
        connection = kubelet.next_registration()
        assert connection.next_listing() == ALL_HEALTHY
        yield connection


def test_the_plugin_registers_its_resource(connection):
    request = connection.request
    assert (request.version, request.resource_name) == ("v1beta1", "stream.com/npu")
    assert "/" not in request.endpoint


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda folder: (folder / "identity.json").write_text("{"), id="identity"),
        pytest.param(lambda folder: (folder / "holders").chmod(0o700), id="permissions"),
        pytest.param(shutil.rmtree, id="lost"),
    ],
)
def test_a_broken_card_is_unhealthy_until_it_is_mended(tmp_path, connection, spoil):
    spoil(tmp_path / "card-1/cluster-6")
    assert connection.next_listing() == SECOND_BROKEN
    create_cards(tmp_path, 2)
    assert connection.next_listing() == ALL_HEALTHY


def test_only_a_change_of_health_is_sent(tmp_path, connection, caplog):
    (tmp_path / "card-0/cluster-0/holders/slot-0").write_text("a holder's rubbish")
    (tmp_path / "card-1/cluster-6/identity.json").write_text("{")
    assert connection.next_listing() == SECOND_BROKEN
    (tmp_path / "card-1/cluster-6/identity.json").unlink()
    wait_until(lambda: "No such file" in caplog.text)
    create_cards(tmp_path, 2)
    assert connection.next_listing() == ALL_HEALTHY


def test_a_card_that_cannot_be_made_harms_no_other(tmp_path, kubelet):
    (tmp_path / "card-1").write_text("in the way")
    with running_plugin(tmp_path, kubelet):
        assert kubelet.next_registration().next_listing() == SECOND_BROKEN


def test_a_node_without_cards_stays_up_and_says_why(tmp_path, kubelet, caplog):
    with running_plugin(tmp_path, kubelet, cards=0):
        assert kubelet.next_registration().next_listing() == {}
    assert "--cards is 0" in caplog.text


def test_allocate_mounts_only_the_allocated_clusters(tmp_path, connection):
    (response,) = connection.allocate(["card-1"])
    assert response.envs == {"STC_STATE_DIR": "/var/lib/stream-npu"}
    assert [(m.host_path, m.container_path, m.read_only) for m in response.mounts] == [
        (f"{tmp_path}/{path}", f"/var/lib/stream-npu/{path}", not path.endswith("holders"))
        for number in (4, 5, 6, 7)
        for path in (f"card-1/cluster-{number}", f"card-1/cluster-{number}/holders")
    ]


def test_allocate_answers_each_container_alike_in_any_order(connection):
    both, one = connection.allocate(["card-0", "card-1"], ["card-0"])
    assert (len(both.mounts), len(one.mounts)) == (16, 8)
    assert list(connection.allocate(["card-1", "card-0"])) == [both]


def test_allocate_refuses_unknown_and_unhealthy_cards_and_carries_on(tmp_path, connection):
    shutil.rmtree(tmp_path / "card-1")
    assert connection.next_listing() == SECOND_BROKEN
    with pytest.raises(grpc.RpcError, match=r"no device '\.\./card-0'"):
        connection.allocate(["../card-0"])
    with pytest.raises(grpc.RpcError, match="card-1 is unhealthy: cannot read"):
        connection.allocate(["card-0", "card-1"])
    assert len(connection.allocate(["card-0"])) == 1


def test_the_plugin_keeps_the_holders_totals(tmp_path, connection):
    held_clusters({"STC_STATE_DIR": str(tmp_path)})[0].record(**ONE_RUN)
    wait_until(lambda: kept_totals(first_cluster(tmp_path)) == {"slot-0": (*ONE_RUN.values(),)})


def test_the_plugin_returns_after_each_kubelet_restart(kubelet, connection):
    for _ in range(3):
        kubelet.stop()
        kubelet.start()
        assert kubelet.next_registration().next_listing() == ALL_HEALTHY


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
        asyncio.run(run(tmp_path, 2, kubelet.folder))
    assert connection.socket.is_socket()
