import socket

import pytest

from deviceplugin.kubelet.probe import probe
from npu.errors import NpuError
from tests.support.fake_kubelet import PATIENCE_S
from tests.support.plugins import EVERY_MODE, first_connections, running_plugin


def leave_dead_socket(path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))


def test_every_socket_must_answer(tmp_path, kubelet):
    with running_plugin(tmp_path, kubelet, EVERY_MODE):
        first_connections(kubelet)
        probe(kubelet.folder, PATIENCE_S)
        leave_dead_socket(kubelet.folder / "stc-z.sock")
        with pytest.raises(NpuError, match="does not answer"):
            probe(kubelet.folder, 0.2)


def test_no_socket_is_right_while_the_kubelet_is_absent_or_dead(stopped_kubelet):
    probe(stopped_kubelet.folder, 0)
    stopped_kubelet.folder.mkdir()
    leave_dead_socket(stopped_kubelet.folder / "kubelet.sock")
    probe(stopped_kubelet.folder, 0)


def test_no_socket_is_wrong_while_the_kubelet_is_up(kubelet):
    with pytest.raises(NpuError, match="the plugin has no socket"):
        probe(kubelet.folder, 0)
