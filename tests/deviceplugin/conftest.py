import tempfile
from pathlib import Path

import pytest

from tests.support.fake_kubelet import FakeKubelet
from tests.support.fake_pod_resources import FakePodResources
from tests.support.plugins import ALL_HEALTHY, pod_resources_dir, running_plugin


@pytest.fixture
def stopped_kubelet():
    # pytest's own folders can be too long for a socket's path. The odd name must survive a URI.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        kubelet = FakeKubelet(Path(folder) / "插件 %41?")
        yield kubelet
        kubelet.stop()


@pytest.fixture
def kubelet(stopped_kubelet):
    stopped_kubelet.start()
    return stopped_kubelet


@pytest.fixture
def pod_resources(stopped_kubelet):
    """In the folder where `stc_plugin` and `running_plugin` look for it."""
    service = FakePodResources(pod_resources_dir(stopped_kubelet.folder))
    service.folder.mkdir()
    service.start()
    yield service
    service.stop()


@pytest.fixture
def connection(tmp_path, kubelet):
    """A plugin with two whole cards, which has registered and sent its first list."""
    with running_plugin(tmp_path, kubelet):
        connection = kubelet.next_registration()
        assert connection.next_listing() == ALL_HEALTHY
        yield connection
