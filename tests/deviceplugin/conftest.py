import tempfile
from pathlib import Path

import pytest

from tests.deviceplugin.kubelet import FakeKubelet


@pytest.fixture
def stopped_kubelet():
    # pytest's own folders can be too long for a socket's path. The odd name must survive a URI.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        kubelet = FakeKubelet(Path(folder) / "plugins %41?")
        yield kubelet
        kubelet.stop()


@pytest.fixture
def kubelet(stopped_kubelet):
    stopped_kubelet.start()
    return stopped_kubelet
