import pytest
from kubernetes.aio.config import kube_config

from tests.deviceplugin.dra.node import DraNode
from tests.support.control_plane import control_plane


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("api")) as plane:
        yield plane


@pytest.fixture
def node(api, tmp_path, kubelet, monkeypatch):
    monkeypatch.setattr(kube_config, "KUBE_CONFIG_DEFAULT_LOCATION", api.admin["KUBECONFIG"])
    for name, value in api.admin.items():
        monkeypatch.setenv(name, value)
    return DraNode(api, tmp_path / "cards", kubelet)
