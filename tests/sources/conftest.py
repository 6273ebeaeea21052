import pytest

from tests.support.file_servers import https_server


@pytest.fixture
def web(tmp_path_factory, monkeypatch):
    with https_server(tmp_path_factory.mktemp("tls"), monkeypatch) as server:
        yield server
