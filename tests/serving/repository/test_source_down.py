"""When a source's last copy in the cache stands in for it, and when it must not."""

import hashlib
import socket
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import onnx
import pytest

from npu.compiler.options import CompileOptions
from npu.errors import ModelError
from npu.sources.policy import Prefix, SourcePolicy
from npu.sources.transfers import SourceDownError
from serving.core.config import ModelConfig, TensorConfig
from serving.models import compile_cache
from serving.models.model_control import ControlMode
from serving.repository.spec import Source
from tests.support.file_servers import https_server, hub_server, s3_server
from tests.support.serving import models
from tests.support.serving.rig import running_server

GRAPH = "m (float[2] x, float[2] b) => (float[2] y) { y = Add (x, b) }"
ONE = {"x": np.ones(1, np.float32)}


@dataclass
class Store:
    """A model with external data, on a server of any kind."""

    server: object
    source: Source
    folder: object

    def publish(self, value=1, **answers):
        model = models.model(GRAPH, b=np.float32([value, value]))
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights")
        weights = model.graph.initializer[0].raw_data
        model.graph.initializer[0].ClearField("raw_data")
        files = {"m.onnx": model.SerializeToString(), "weights": weights} | answers
        self.server.files = {f"/a/b/{name}": each for name, each in files.items()}
        if hasattr(self.server, "publish"):
            self.server.publish({f"a/b/{name}": each for name, each in files.items()})

    def stop(self):
        self.server.shutdown()
        self.server.server_close()

    def get(self, source=None, precision=None, may_fall_back=True, **options):
        options |= {"may_fall_back": may_fall_back}
        return compile_cache.compiled_file(
            source or self.source, CompileOptions(precision), self.folder, **options
        )


@pytest.fixture(params=["https", "s3", "hf"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    monkeypatch.setattr("npu.sources.downloads._Download._delay_s", lambda *_: 0)
    with ExitStack() as stack:
        if request.param == "hf":
            server, url = stack.enter_context(hub_server(tmp_path, monkeypatch)), "hf:/"
        else:
            is_s3 = request.param == "s3"
            serving = s3_server(monkeypatch) if is_s3 else https_server(tmp_path, monkeypatch)
            url = (server := stack.enter_context(serving)).url
        store = Store(server, Source(f"{url}/a/b/m.onnx"), tmp_path / "cache")
        store.publish()
        yield store


only_https = pytest.mark.parametrize("store", ["https"], indirect=True)


def status(code):
    return lambda reply: reply.answer(code, **{"Retry-After": 600})


@pytest.mark.parametrize(
    ("file", "outages", "refusal"),
    [("m.onnx", [status(429), None, lambda reply: None], 401), ("weights", [status(503)], 403)],
)
def test_a_failing_source_gives_its_last_copy_and_a_refusing_one_does_not(
    store, file, outages, refusal, caplog
):
    store.get()
    store.publish(2)
    last = store.get()
    for answer in outages:
        store.publish(3, **{file: answer})
        caplog.clear()
        assert store.get() == last
        assert "loading the cached copy instead" in caplog.text
    with pytest.raises(SourceDownError):
        store.get(may_fall_back=False)
    store.publish(3, **{file: status(refusal)})
    with pytest.raises(ModelError, match=f"{refusal}|needs a token"):
        store.get()


def test_a_source_that_is_silent_gone_or_has_no_address_gives_its_last_copy(store, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    last = store.get()
    monkeypatch.setattr(
        compile_cache, "IMPATIENT", replace(compile_cache.IMPATIENT, read_timeout_s=0.05)
    )
    store.publish(2, **{"m.onnx": lambda reply: reply.rfile.read(1)})
    assert store.get() == last
    store.stop()
    assert store.get() == last
    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert store.get() == last


@only_https
def test_an_untrusted_certificate_is_not_hidden(store, monkeypatch):
    store.get()
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(ModelError, match="certificate verify failed"):
        store.get()


@only_https
def test_the_copy_outlasts_an_upgrade_and_has_the_defaults_of_optional_inputs(store, monkeypatch):
    config = ModelConfig(inputs=(TensorConfig("b", "FP32", (2,), optional=True),))
    before = store.get(config=config).path
    monkeypatch.setattr(compile_cache, "_release", lambda: ("next", "other code"))
    files, store.server.files = store.server.files, {}
    copy = store.get(config=config)
    assert (copy.path, copy.defaults["b"].tolist()) == (before, [1, 1])
    with pytest.raises(SourceDownError):
        store.get()
    store.server.files = files
    assert store.get(config=config).path != before


@only_https
def test_the_copy_is_only_for_the_same_source_checksum_and_options_if_allowed(store):
    store.server.files["/one.onnx"] = contents = models.times(2).SerializeToString()
    pinned = Source(f"{store.server.url}/one.onnx", hashlib.sha256(contents).hexdigest())
    store.get(), store.get(pinned)
    store.stop()
    for changes in ({"sha256": "0" * 64}, {"location": f"{store.source.location}?v=2"}):
        with pytest.raises(SourceDownError):
            store.get(replace(store.source, **changes))
    with pytest.raises(SourceDownError):
        store.get(precision="fp16")
    with pytest.raises(ModelError, match="not an allowed source"):
        store.get(replace(store.source, policy=SourcePolicy([Prefix.parse("builtin://")])))


@only_https
def test_a_pinned_model_that_needed_no_download_outlasts_an_upgrade_too(store, monkeypatch):
    (path,) = models.save(store.folder.parent, models.times(2))
    last = store.get(Source(str(path)))
    pinned = Source(f"{store.server.url}/gone.onnx", hashlib.sha256(path.read_bytes()).hexdigest())
    assert store.get(pinned) == last
    monkeypatch.setattr(compile_cache, "_release", lambda: ("next", "other code"))
    assert store.get(pinned) == last


@only_https
@pytest.mark.parametrize("pattern", ["*.stcm", "*.record"])
def test_a_damaged_copy_is_not_used(store, pattern):
    store.get()
    (file,) = store.folder.glob(pattern)
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    store.stop()
    with pytest.raises(SourceDownError):
        store.get()


@only_https
def test_contents_with_no_room_in_the_cache_leave_no_older_copy_to_stand_in(store):
    store.get()
    store.publish(2)
    store.get(max_bytes=1)
    store.stop()
    with pytest.raises(SourceDownError):
        store.get()


@only_https
@pytest.mark.anyio
async def test_a_daemon_starts_from_the_copy_but_a_load_call_fails(store, tmp_path):
    store.server.files["/m.onnx"] = models.times(2).SerializeToString()
    (folder := tmp_path / "models/m").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(
        f'parameters {{ key: "source" value {{ string_value: "{store.server.url}/m.onnx" }} }}'
    )
    for _ in ("with the source", "without"):
        async with running_server(folder.parent) as rig:
            assert (await rig.infer("m", ONE))["y"].item() == 2
        store.server.files.clear()
    async with running_server(folder.parent, ControlMode.EXPLICIT) as rig:
        with pytest.raises(ModelError, match="status 404"):
            await rig.control.load("m")
