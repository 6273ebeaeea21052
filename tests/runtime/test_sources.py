import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest
from huggingface_hub import constants
from onnx import helper, numpy_helper

from npu.errors import ModelError
from npu.runtime.sources import fetched, model_name

WEIGHTS = np.arange(4, dtype=np.float32)


class HubHandler(BaseHTTPRequestHandler):
    """As much of the Hub as a download needs: `/owner/repo/resolve/REVISION/path`."""

    def do_HEAD(self):
        _, owner, repo, _, _, file = self.path.split("/", 5)
        contents = self.server.files.get(f"{owner}/{repo}/{file}", b"")
        self.send_response(200 if contents else 401 if repo == "private" else 404)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(contents).hexdigest())
        self.send_header("Content-Length", len(contents))
        self.end_headers()
        return contents

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of a Hub on loopback, by `owner/repo/path`, behind an empty cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(
            "huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "assets")
        )
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.files
        server.shutdown()


def resolve(source):
    with fetched(source) as path:
        return path


def model_file(weights_location=None):
    weights = numpy_helper.from_array(WEIGHTS, "w")
    if weights_location:
        onnx.external_data_helper.set_external_data(weights, weights_location)
        weights.ClearField("raw_data")
    return helper.make_model(helper.make_graph([], "g", [], [], [weights])).SerializeToString()


def weights_of(path):
    return numpy_helper.to_array(onnx.load(path).graph.initializer[0])


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("models/resnet.v2.onnx", "resnet.v2"),
        ("hf://acme/tiny-1.5", "tiny-1.5"),
        ("hf://acme/tiny/onnx/model_fp16.onnx", "tiny"),
        ("https://localhost/models/my%2Dnet.onnx?signature=a/b.c", "my-net"),
        ("s3://bucket/models/net.stcm", "net"),
    ],
)
def test_a_model_is_named_after_its_file_or_repository(source, name):
    assert model_name(source) == name


def test_a_local_file_is_used_where_it_is(tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(model_file())
    assert resolve(path) == resolve(str(path)) == path


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("onnx/model.onnx", "hf://acme/tiny"),
        ("model.onnx", "hf://acme/tiny/"),
        ("exports/small.onnx", "hf://acme/tiny/exports/small.onnx"),
    ],
)
def test_a_repositorys_model_is_found_and_then_works_offline(hub, monkeypatch, file, source):
    hub[f"acme/tiny/{file}"] = model_file()
    assert resolve(source).read_bytes() == model_file()
    hub.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(source).read_bytes() == model_file()


def test_external_data_comes_with_the_model_and_then_works_offline(hub, monkeypatch):
    hub["acme/big/onnx/model.onnx"] = model_file("weights.bin")
    hub["acme/big/onnx/weights.bin"] = WEIGHTS.tobytes()
    np.testing.assert_array_equal(weights_of(resolve("hf://acme/big")), WEIGHTS)
    hub.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_array_equal(weights_of(resolve("hf://acme/big")), WEIGHTS)


@pytest.mark.parametrize("location", ["../weights.bin", "/weights.bin"])
def test_external_data_may_not_leave_the_models_folder(hub, location):
    hub["acme/big/model.onnx"] = model_file(location)
    with pytest.raises(ModelError, match="is outside its folder"):
        resolve("hf://acme/big")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.onnx", "cannot read absent.onnx: No such file"),
        (".", "Is a directory"),
        ("ftp://localhost/m.onnx", "unknown kind of source"),
        ("http://localhost/m.onnx", "use https://"),
        ("hf://tiny", "expected hf://owner/repo"),
        ("hf://acme/tiny/../m.onnx", "expected hf://owner/repo"),
        ("hf://acme/tiny", "not found; name another file as hf://acme/tiny/path/file.onnx"),
        ("hf://acme/private/m.onnx", "needs a token in HF_TOKEN"),
    ],
)
def test_a_source_that_leads_nowhere_is_explained(hub, source, message):
    with pytest.raises(ModelError, match=message):
        resolve(source)


def test_offline_an_uncached_model_is_explained(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="not cached and the Hub cannot be reached"):
        resolve("hf://acme/tiny")
