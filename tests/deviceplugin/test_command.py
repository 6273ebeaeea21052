"""The real `stc plugin` process."""

import signal
import time

import grpc
import numpy as np
import onnx
import pytest

from npu.hardware.access.holder import held_clusters
from npu.hardware.ids import ClusterId
from npu.hardware.spec import MIB
from npu.hardware.state.node import read_cluster
from npu.hardware.state.usage import read_usage
from tests.deviceplugin.container import run_in_container
from tests.support.cards import ONE_RUN, python_command, usage
from tests.support.daemons import STC, only_error, stc
from tests.support.onnx_models import assert_close, normal, oracle, small_classifier
from tests.support.plugins import final_log, stc_plugin

pytestmark = pytest.mark.slow


def failure(*arguments):
    with stc_plugin(*arguments) as process:
        log = final_log(process)
    assert process.returncode != 0
    return log


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_the_stream_removes_the_socket_and_leaves_the_cards(
    tmp_path, kubelet, stop_signal
):
    with stc_plugin(tmp_path, kubelet.folder) as process:
        connection = kubelet.next_registration()
        assert connection.next_listing() == {"card-0": "Healthy", "card-1": "Healthy"}
        process.send_signal(stop_signal)
        final_log(process)
    assert process.returncode == 0
    assert connection.next_listing() is None
    assert not connection.socket.exists()
    assert len(held_clusters({"STC_STATE_DIR": str(tmp_path)})) == 8


def test_a_killed_plugin_is_replaced_without_disturbing_holders(tmp_path, kubelet):
    with stc_plugin(tmp_path, kubelet.folder):
        killed = kubelet.next_registration()
        allocation = list(killed.allocate(["card-0"]))
        held_clusters({"STC_STATE_DIR": str(tmp_path)})[0].reserve(MIB, "weights")
    with stc_plugin(tmp_path, kubelet.folder):
        assert list(kubelet.next_registration().allocate(["card-0"])) == allocation
    assert not killed.socket.exists()
    assert usage(tmp_path).reserved_bytes == MIB


def test_a_container_works_on_its_card_alone_and_cannot_change_its_identity(tmp_path, kubelet):
    with stc_plugin(node := tmp_path / "节点 [1]", kubelet.folder):
        (allocation,) = kubelet.next_registration().allocate(["card-1"])
    script = """
        for cluster in held_clusters(os.environ):
            cluster.record(Counters(**ONE_RUN))
            print(int(cluster.id))
        open(os.environ["STC_STATE_DIR"] + "/card-1/cluster-4/identity.json", "w")
    """
    result = run_in_container(allocation, tmp_path / "pod", python_command(script))
    assert result.stdout.split() == ["4", "5", "6", "7"], result.stderr
    assert "Read-only file system" in result.stderr
    on_the_node = read_usage(read_cluster(node, ClusterId(1, 0)), time.time_ns())
    assert on_the_node.counters.macs == ONE_RUN["macs"]


def test_a_model_runs_on_the_card_that_was_allocated(tmp_path, kubelet):
    with stc_plugin(tmp_path / "node", kubelet.folder):
        (allocation,) = kubelet.next_registration().allocate(["card-1"])
    model, images, answer = (tmp_path / name for name in ("m.onnx", "x.npy", "y.npy"))
    onnx.save(small_classifier(), model)
    np.save(images, normal(2, 3, 8, 8))
    command = [STC, "run", model, "-i", images, "-o", answer]
    assert run_in_container(allocation, tmp_path / "pod", command).stderr == ""
    assert_close([np.load(answer)], oracle(model, {"x": np.load(images)}))
    clusters = [read_cluster(tmp_path / "node", ClusterId(card, 0)) for card in (0, 1)]
    assert [read_usage(each, time.time_ns()).counters.macs > 0 for each in clusters] == [
        False,
        True,
    ]


def test_a_refusal_by_the_kubelet_ends_the_plugin_with_its_reason(tmp_path, kubelet):
    kubelet.refusals = [(grpc.StatusCode.UNKNOWN, "unsupported version")]
    log = failure(tmp_path, kubelet.folder)
    assert log.endswith("error: the kubelet refused stream.com/npu: unsupported version\n")


def test_a_kubelet_dir_too_long_for_a_socket_is_refused(tmp_path):
    assert "give a shorter --kubelet-dir" in failure(tmp_path, tmp_path / ("x" * 100))


def test_an_unusable_state_dir_is_refused(tmp_path, kubelet):
    (tmp_path / "file").touch()
    assert "set STC_STATE_DIR" in failure(tmp_path / "file", kubelet.folder)


@pytest.mark.parametrize(
    "flags",
    [
        ("--cards", "-1"),
        ("--cards", "65"),
        ("--cards", "1", "--config", "any.yaml"),
        ("--node-name", ""),
        ("--node-name", "a/b"),
    ],
)
def test_a_bad_flag_is_refused_by_name(tmp_path, kubelet, flags):
    assert flags[0] in failure(tmp_path, kubelet.folder, *flags)


def test_a_bad_configuration_is_refused_before_any_card_is_made(tmp_path, kubelet):
    (tmp_path / "config.yaml").write_text("cards: [{mode: half}]")
    log = failure(tmp_path / "node", kubelet.folder, "--config", tmp_path / "config.yaml")
    assert "cards[0].mode" in log
    assert not (tmp_path / "node").exists()


def test_the_probe_passes_while_the_plugin_runs_and_fails_when_it_hangs(tmp_path, kubelet):
    probe = ("plugin", "--probe", "--kubelet-dir", kubelet.folder)
    with stc_plugin(tmp_path, kubelet.folder) as process:
        kubelet.next_registration()
        assert stc(*probe).returncode == 0
        process.send_signal(signal.SIGSTOP)
        assert "the plugin does not answer" in only_error(stc(*probe))
