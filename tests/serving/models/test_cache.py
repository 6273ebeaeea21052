import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

from npu.compiler.options import CompileOptions
from npu.errors import ModelError, NpuError
from npu.folders import writable_cache_dir
from npu.hardware.spec import CardSpec
from npu.runtime.loading.models import open_model
from serving.models import compile_cache as cache
from serving.models.compile_cache import compiled_file
from serving.repository.spec import Source
from tests.support.daemons import stc
from tests.support.file_servers import https_server
from tests.support.serving import models


@pytest.fixture
def model_file(tmp_path):
    return models.save(tmp_path, models.lookup())[0]


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def get(cache_dir):
    def get_file(location, precision=None, sha256=None, **options):
        source = Source(str(location), sha256)
        return compiled_file(source, CompileOptions(precision), cache_dir, **options)

    return get_file


def sha256_of(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_the_same_content_is_not_compiled_twice(get, model_file, monkeypatch):
    first = get(model_file)
    monkeypatch.delattr("npu.compiler.from_onnx.compile_onnx")
    assert get(model_file.rename(model_file.with_name("moved.onnx")), "fp32") == first


def test_each_precision_has_its_own_entry_and_the_default_converts_nothing(get, model_file):
    half, default = get(model_file, "fp16"), get(model_file)
    assert [open_model(each.path).precision for each in (half, default)] == ["fp16", "fp32"]


@pytest.mark.parametrize("module", ["compiler/passes/precision.py", "isa/stcm.py"])
def test_other_code_with_the_same_version_has_its_own_entry(
    get, model_file, tmp_path, monkeypatch, module
):
    (tmp_path / module).parent.mkdir(parents=True)
    monkeypatch.setattr("npu.__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(cache, "_release", cache._release.__wrapped__)
    entries = []
    for code in ("old", "new"):
        (tmp_path / module).write_text(code)
        entries.append(get(model_file, "fp16"))
    assert entries[0] != entries[1]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_each_level_has_its_own_entry(model_file, cache_dir, is_compiled):
    if is_compiled:
        open_model(model_file).save(model_file)
    for level in (0, 3, 1):
        entry = compiled_file(Source(str(model_file)), CompileOptions(level=level), cache_dir)
        assert open_model(entry.path).level == level


def test_a_change_to_external_data_alone_is_compiled(get, model_file):
    onnx.save(
        models.lookup(), model_file, save_as_external_data=True, location="table", size_threshold=0
    )
    before = get(model_file)
    model_file.with_name("table").write_bytes((models.TABLE + 1).tobytes())
    assert get(model_file).path.read_bytes() != before.path.read_bytes()


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_corrupt_entry_is_made_again(get, model_file, damage):
    entry = get(model_file).path
    intact = entry.read_bytes()
    entry.write_bytes(damage(intact))
    assert get(model_file).path.read_bytes() == intact


def test_a_compiled_source_gives_up_its_programs_for_their_shapes(get, model_file, tmp_path):
    model = open_model(model_file, CompileOptions("fp32"))
    programs = tuple(model.lower({"n": rows}, CardSpec()) for rows in (2, 5))
    replace(model, programs=programs).save(tmp_path / "m.stcm")
    miss, hit = get(tmp_path / "m.stcm"), get(tmp_path / "m.stcm")
    assert miss == hit
    assert hit.shapes == ({"ids": (2,)}, {"ids": (5,)})
    assert open_model(hit.path, CompileOptions("fp32")).programs == ()
    with pytest.raises(NpuError, match=r"m.stcm: the model was compiled for fp32"):
        get(tmp_path / "m.stcm", "fp16")


def test_a_wrong_checksum_is_refused_even_when_the_model_is_cached(get, model_file):
    get(model_file, sha256=sha256_of(model_file))
    with pytest.raises(
        ModelError, match=f"lookup.onnx: expected the sha256 0+, got {sha256_of(model_file)}"
    ):
        get(model_file, sha256="0" * 64)


def test_the_checksum_covers_every_file_of_external_data(get, tmp_path, monkeypatch):
    graph = "m (float[2] x) => (float[2] y) { t = Add (x, b) y = Mul (t, a) }"
    model = models.model(graph, b=np.float32([1, 2]), a=np.float32([3, 4]))
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **options)
    recipe = "sha256sum m.onnx a b | cut -c 1-64 | sha256sum"
    pin = subprocess.check_output(recipe, shell=True, cwd=tmp_path, text=True)[:64]
    assert stc("inspect", tmp_path / "m.onnx", "--sha256").stdout == f"{pin}\n"
    with https_server(tmp_path, monkeypatch) as web:
        files = {f"/{name}": (tmp_path / name).read_bytes() for name in ("m.onnx", "a", "b")}
        web.files |= files
        assert get(f"{web.url}/m.onnx", sha256=pin) == get(tmp_path / "m.onnx", sha256=pin)
        with pytest.raises(ModelError, match=f"got {pin}, for its file and its external data"):
            get(f"{web.url}/m.onnx", sha256=sha256_of(tmp_path / "m.onnx"))
        for name in ("/a", "/b"):
            web.files = files | {name: bytes(8)}
            with pytest.raises(ModelError, match=f"expected the sha256 {pin}"):
                get(f"{web.url}/m.onnx", "fp16", sha256=pin)
            assert get(f"{web.url}/m.onnx", sha256=pin) == get(tmp_path / "m.onnx", sha256=pin)


def test_only_a_pinned_address_is_spared_a_second_download(get, model_file, tmp_path, monkeypatch):
    with https_server(tmp_path, monkeypatch) as web:
        web.files["/m.onnx"] = model_file.read_bytes()
        first = get(f"{web.url}/m.onnx")
        web.files["/m.onnx"] = b"no model"
        assert get(f"{web.url}/m.onnx", sha256=sha256_of(model_file)) == first
        with pytest.raises(ModelError, match=f"^{web.url}/m.onnx: it is not an ONNX"):
            get(f"{web.url}/m.onnx")
    assert list(first.path.parent.glob("*.stcm")) == [first.path]


def test_many_may_fill_the_cache_at_once(get, model_file, cache_dir):
    with ThreadPoolExecutor(4) as threads:
        paths = set(threads.map(lambda _: get(model_file).path, range(8)))
    assert paths == set(cache_dir.iterdir())
    open_model(paths.pop())


def test_a_full_cache_drops_the_least_recently_used_that_is_not_in_use(get, tmp_path, cache_dir):
    def times(factor, **options):
        return get(*models.save(tmp_path, models.times(factor)), **options)

    in_use, (reused, oldest, newer) = times(2), [times(factor).path for factor in (3, 4, 5)]
    (foreign := cache_dir / "mine.stcm").write_bytes(b"not the cache's")
    for used_at, path in enumerate((foreign, in_use.path, reused, oldest, newer)):
        os.utime(path, (used_at, used_at))
    times(3)
    newest = times(6, max_bytes=4 * 4096).path
    assert set(cache_dir.iterdir()) == {foreign, in_use.path, reused, newer, newest}


def test_a_model_with_no_room_is_loaded_uncached_and_evicts_nothing(
    get, model_file, tmp_path, cache_dir, caplog
):
    kept = get(model_file).path
    file = get(*models.save(tmp_path, models.cube()), max_bytes=100)
    assert open_model(path := file.path).precision == "fp32"
    assert (list(cache_dir.iterdir()), "raise --cache-limit" in caplog.text) == ([kept], True)
    file.release()
    assert not path.parent.exists()


def test_a_cache_folder_that_cannot_be_made_is_explained(model_file):
    with pytest.raises(NpuError, match="cannot make the cache folder"):
        compiled_file(Source(str(model_file)), CompileOptions(), model_file / "cache")


def test_the_default_folder_is_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert writable_cache_dir("compiled") == tmp_path / ".cache/stream-npu/compiled"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert writable_cache_dir("compiled") == tmp_path / "xdg/stream-npu/compiled"


def test_without_a_writable_home_a_temporary_folder_is_used_if_it_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = writable_cache_dir("compiled")
    assert (folder.parent, folder.stat().st_mode & 0o777) == (tmp_path, 0o700)
    folder.chmod(0o777)
    with pytest.raises(NpuError, match="is not private"):
        writable_cache_dir("compiled")
