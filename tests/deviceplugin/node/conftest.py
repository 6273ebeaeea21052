import threading
from contextlib import contextmanager

import pytest

from tests.support.mock_api_server import MockApiServer
from tests.support.plugins import stc_plugin


@pytest.fixture
def api(tmp_path):
    with MockApiServer(tmp_path / "kubeconfig") as server:
        server.labels["node-1"] = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()


@pytest.fixture
def reporting(tmp_path, kubelet, api):
    @contextmanager
    def start(*flags):
        flags = ("--node-name", "node-1", *(flags or ("--cards", "2")))
        with stc_plugin(tmp_path, kubelet.folder, *flags, **api.environ) as process:
            yield process

    return start
