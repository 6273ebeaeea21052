import os
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from huggingface_hub import constants, hf_hub_download
from onnx import helper, numpy_helper

from npu.compiler.frontend.tensors import tensor_data
from npu.errors import ModelError
from npu.runtime.loading.models import parsed_model
from npu.sources.local.external_data import external_files
from npu.sources.policy import Prefix, SourcePolicy
from npu.sources.resolve import fetched, model_name
from npu.sources.transfers import Limits
from tests.support.file_servers import hub_server

WEIGHTS = np.arange(4, dtype=np.float32)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(wraps=time, sleep=Mock()))
    with hub_server(tmp_path, monkeypatch) as server:
        yield server


def refusing(status, code=""):
    return lambda reply: reply.answer(status, **{"X-Error-Code": code})


def resolve(source, **options):
    with fetched(source, **options) as bundle:
        return bundle.graph_path


def model_file(weights_location=None):
    weights = numpy_helper.from_array(WEIGHTS, "w")
    if weights_location:
        onnx.external_data_helper.set_external_data(weights, weights_location)
        weights.ClearField("raw_data")
    graph = helper.make_graph([], "g", [], [onnx.ValueInfoProto(name="w")], [weights])
    return helper.make_model(graph).SerializeToString()


def weights_of(path):
    with parsed_model(path) as model:
        return tensor_data(model.proto.graph.initializer[0], model.external)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("models/resnet.v2.onnx", "resnet.v2"),
        ("hf://acme/tiny-1.5", "tiny-1.5"),
        ("hf://acme/tiny/onnx/model_fp16.onnx", "tiny"),
        ("hf://acme/tiny@v1.0", "tiny"),
        ("hf://acme/tiny@refs/pr/3/model.onnx", "tiny"),
        ("https://localhost/models/my%2Dnet.onnx?signature=a/b.c", "my-net"),
        ("s3://bucket/models/net.stcm", "net"),
        ("s3://bucket/net.onnx?versionId=a/b.c", "net"),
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
    hub.publish({f"acme/tiny/{file}": model_file()})
    assert resolve(source).read_bytes() == model_file()
    hub.commits.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(source).read_bytes() == model_file()


def test_external_data_comes_with_the_model_and_then_works_offline(hub, monkeypatch):
    model = model_file("weights.bin")
    hub.publish({"acme/big/onnx/model.onnx": model, "acme/big/onnx/weights.bin": WEIGHTS.tobytes()})
    np.testing.assert_array_equal(weights_of(resolve("hf://acme/big")), WEIGHTS)
    hub.commits.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_array_equal(weights_of(resolve("hf://acme/big")), WEIGHTS)


@pytest.mark.parametrize("file", ["", "/model.onnx"])
@pytest.mark.parametrize("revision", [f"{1:040}", "v1", "refs/pr/3", "release%2F1"])
def test_a_revision_gives_its_own_graph_and_weights_offline_too(hub, monkeypatch, revision, file):
    for weights in (WEIGHTS, WEIGHTS + 1):
        hub.publish({"acme/big/model.onnx": model_file("w"), "acme/big/w": weights.tobytes()})
    hub.references |= dict.fromkeys(["v1", "refs/pr/3", "release/1"], f"{1:040}")
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        paths = [resolve(f"hf://acme/big{at}{file}") for at in (f"@{revision}", "")]
        np.testing.assert_array_equal(list(map(weights_of, paths)), [WEIGHTS, WEIGHTS + 1])


def test_what_another_program_cached_loads_by_its_path_and_offline(hub, monkeypatch):
    files = {"onnx/model.onnx": model_file("w"), "onnx/w": WEIGHTS.tobytes()}
    hub.publish({f"acme/big/{name}": contents for name, contents in files.items()})
    snapshot, _ = (Path(hf_hub_download("acme/big", name)) for name in files)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for source in (snapshot, "hf://acme/big"):
        np.testing.assert_array_equal(weights_of(resolve(source)), WEIGHTS)


def test_a_link_in_a_snapshot_may_lead_only_to_the_caches_blobs(hub, tmp_path):
    hub.publish({"acme/big/model.onnx": model_file("w")})
    snapshot = Path(hf_hub_download("acme/big", "model.onnx"))
    (tmp_path / "hub/token").write_bytes(WEIGHTS.tobytes())
    snapshot.with_name("w").symlink_to(tmp_path / "hub/token")
    with pytest.raises(ModelError, match="is outside its folder"):
        weights_of(snapshot)


def make_read_only(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("npu.sources.hub.can_write", lambda folder: False)


def test_a_read_only_cache_that_lacks_the_weights_is_passed_over(hub, monkeypatch, tmp_path):
    hub.publish({"acme/big/model.onnx": model_file("w"), "acme/big/w": WEIGHTS.tobytes()})
    hf_hub_download("acme/big", "model.onnx")
    make_read_only(monkeypatch, tmp_path)
    before = dict(os.environ)
    np.testing.assert_array_equal(weights_of(resolve("hf://acme/big/model.onnx")), WEIGHTS)
    assert os.environ == before


def test_a_read_only_cache_does_not_answer_with_another_revision(hub, monkeypatch, tmp_path):
    hub.publish({"acme/tiny/model.onnx": b"first"})
    hub.publish({"acme/tiny/model.onnx": b"second"})
    resolve("hf://acme/tiny/model.onnx")
    make_read_only(monkeypatch, tmp_path)
    assert resolve(f"hf://acme/tiny@{1:040}/model.onnx").read_bytes() == b"first"


def test_an_allowed_revision_has_its_external_data(hub):
    hub.publish({"acme/big/model.onnx": model_file("w"), "acme/big/w": WEIGHTS.tobytes()})
    hub.references["refs/pr/3"] = f"{1:040}"
    source = "hf://acme/big@refs/pr/3"
    path = resolve(source, policy=SourcePolicy([Prefix.parse(source)]))
    np.testing.assert_array_equal(weights_of(path), WEIGHTS)


@pytest.mark.parametrize("location", ["../weights.bin", "/weights.bin"])
def test_external_data_may_not_leave_the_models_folder(hub, location):
    hub.publish({"acme/big/model.onnx": model_file(location)})
    with pytest.raises(ModelError, match="is outside its folder"):
        resolve("hf://acme/big")


def test_a_checkpoints_weights_are_no_model_without_their_folder(tmp_path):
    (path := tmp_path / "model.safetensors").touch()
    with pytest.raises(ModelError, match="only weights; give its folder"):
        resolve(str(path))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.onnx", "cannot read absent.onnx: No such file or directory$"),
        ("acme/tiny-0.5B", "it would be hf://acme/tiny-0.5B"),
        (".", r"not found; name another file as \./path/file.onnx"),
        ("ftp://localhost/m.onnx", "unknown kind of source"),
        ("http://localhost/m.onnx", "use https://"),
        ("hf://tiny", "expected hf://owner/repo"),
        ("hf://acme/tiny/../m.onnx", "expected hf://owner/repo"),
        ("hf://acme/tiny@", "expected hf://owner/repo"),
        ("hf://acme/tiny@..%2Fother", "expected hf://owner/repo"),
        ("hf://acme/tiny@v9", "tiny@v9/onnx/model.onnx: the repository has no such branch"),
        ("hf://acme/tiny", "not found; name another file as hf://acme/tiny/path/file.onnx"),
    ],
)
def test_a_source_that_leads_nowhere_is_explained(hub, source, message):
    with pytest.raises(ModelError, match=message):
        resolve(source)


def test_offline_an_uncached_model_is_explained(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="not cached and the Hub cannot be reached"):
        resolve("hf://acme/tiny")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (refusing(401), "needs a token in HF_TOKEN"),
        (refusing(404, "RepoNotFound"), "no such repository"),
        (refusing(403, "GatedRepo"), "it is gated; ask for access"),
        (refusing(429), "limits this caller's rate"),
        (refusing(503), "answered with status 503"),
        (refusing(200), "what answered is not the Hub"),
    ],
)
def test_a_refusal_is_explained_and_never_fetches_the_other_model(hub, answer, message):
    hub.publish({"acme/tiny/onnx/model.onnx": answer, "acme/tiny/model.onnx": model_file()})
    with pytest.raises(
        ModelError, match=f"^cannot get hf://acme/tiny/onnx/model.onnx: .*{message}"
    ):
        resolve("hf://acme/tiny")


def test_a_graph_gets_the_weights_of_its_own_commit(hub, monkeypatch):
    files = {"acme/big/model.onnx": model_file("w"), "acme/big/w": WEIGHTS.tobytes()}
    hub.publish(files)

    def push_then_read(path):
        hub.publish(files | {"acme/big/w": (WEIGHTS + 1).tobytes()})
        return external_files(path)

    monkeypatch.setattr("npu.sources.local.external_data.external_files", push_then_read)
    first, second = resolve("hf://acme/big"), resolve("hf://acme/big")
    np.testing.assert_array_equal([weights_of(first), weights_of(second)], [WEIGHTS, WEIGHTS + 1])


def test_the_size_limit_covers_all_that_must_be_downloaded(hub, tmp_path):
    model = model_file("w")
    hub.publish({"acme/big/model.onnx": model, "acme/big/w": WEIGHTS.tobytes()})
    limits = Limits(size_bytes=len(model) + WEIGHTS.nbytes - 1)
    with pytest.raises(ModelError, match=r"^hf://acme/big/w: .* over the limit of \d+ bytes"):
        resolve("hf://acme/big", limits=limits)
    assert [each.read_bytes() for each in tmp_path.glob("hub/*/blobs/*")] == [model]
    np.testing.assert_array_equal(weights_of(resolve("hf://acme/big", limits=limits)), WEIGHTS)
