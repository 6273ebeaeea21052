import tempfile
from pathlib import Path

import pytest

from tests.support.fake_kubelet import FakeKubelet
from tests.support.plugins import ALL_HEALTHY, running_plugin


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
def connection(tmp_path, kubelet):
    """A plugin with two whole cards, which has registered and sent its first list."""
    with running_plugin(tmp_path, kubelet):
        connection = kubelet.next_registration()
        assert connection.next_listing() == ALL_HEALTHY
        yield connection
