"""A full disk gives a clear error, loses nothing that was there, and is forgotten once freed."""

import re
from functools import partial

import numpy as np
import pytest

import npu
from npu.compiler.options import CompileOptions
from npu.errors import StorageError
from npu.sources.resolve import fetched
from serving.errors import Outcome, UnavailableModelError, outcome_of
from serving.models.compile_cache import compiled_file
from serving.models.model_control import ControlMode
from serving.repository.spec import Source
from tests.support.daemons import only_error, stc
from tests.support.file_servers import https_server, hub_server, s3_server
from tests.support.serving import models
from tests.support.serving.rig import put_model, running_server
from tests.support.small_disk import NO_SPACE, ROOM_BYTES, Disk, small_disk

FIRST_ROW = {"ids": np.array([0])}


def _made(disk, name):
    (disk.path / name).mkdir(exist_ok=True)
    return disk.path / name


@pytest.fixture
def disk(tmp_path_factory, monkeypatch):
    with small_disk(tmp_path_factory.mktemp("disk")) as mounted:
        monkeypatch.setattr(
            "serving.models.cache.scratch.writable_cache_dir", partial(_made, mounted)
        )
        yield mounted


@pytest.fixture
def anyio_backend():
    return "asyncio"


def table_of(value):
    """It does not fit in what a full disk has left."""
    graph = "m (int64[n] ids) => (float[n,2] rows) { rows = Gather (table, ids) }"
    return models.model(graph, table=np.full((ROOM_BYTES, 2), value, np.float32))


def value_in(model):
    return npu.InferenceSession(model).run(None, FIRST_ROW)[0][0, 0]


def test_compiling_keeps_the_file_that_it_would_replace(disk, tmp_path):
    output = disk.path / "m.stcm"
    npu.compile(table_of(1)).save(output)
    before, (source,) = disk.files(), models.save(tmp_path, table_of(2))
    with disk.full():
        message = only_error(stc("compile", source, "-o", output))
    assert re.fullmatch(f"error: cannot write {output}: ({NO_SPACE})\n", message)
    assert disk.files() == before


@pytest.mark.anyio
async def test_the_daemon_serves_the_old_version_until_there_is_room(disk, tmp_path):
    put_model(tmp_path, "m", table_of(1))
    async with running_server(tmp_path, ControlMode.EXPLICIT, cache_dir=disk.path) as rig:
        await rig.control.load("m")
        put_model(tmp_path, "m", table_of(2), version=2)
        before = disk.files()
        with disk.full():
            with pytest.raises(StorageError, match=f"m/2/model.onnx: .*({NO_SPACE})") as caught:
                await rig.control.load("m")
            assert (await rig.infer("m", FIRST_ROW))["rows"][0, 0] == 1
        assert outcome_of(caught.value) is Outcome.MODEL_UNAVAILABLE
        assert disk.files() == before
        await rig.control.load("m")
        assert (await rig.infer("m", FIRST_ROW))["rows"][0, 0] == 2


@pytest.mark.anyio
async def test_a_model_that_met_a_full_disk_is_tried_again(disk, tmp_path):
    put_model(tmp_path, "m", table_of(1))
    async with running_server(tmp_path, ControlMode.ON_DEMAND, cache_dir=disk.path) as rig:
        with disk.full(), pytest.raises(UnavailableModelError, match=NO_SPACE):
            await rig.infer("m", FIRST_ROW)
        assert (await rig.infer("m", FIRST_ROW))["rows"][0, 0] == 1


@pytest.mark.parametrize("scheme", ["https", "s3"])
def test_a_download_leaves_the_cache_as_it_was(disk, tmp_path, monkeypatch, scheme):
    def get():
        return compiled_file(Source(f"{store.url}/b/m.onnx"), CompileOptions(), disk.path).path

    with s3_server(monkeypatch) if scheme == "s3" else https_server(tmp_path, monkeypatch) as store:
        store.files["/b/m.onnx"] = table_of(1).SerializeToString()
        get()
        before = disk.files()
        store.files["/b/m.onnx"] = table_of(2).SerializeToString()
        with disk.full(), pytest.raises(StorageError, match=f"m.onnx: cannot write .*({NO_SPACE})"):
            get()
        assert (disk.files(), list((disk.path / "loading").iterdir())) == (before, [])
        assert value_in(get()) == 2


def test_a_download_from_the_hub_succeeds_once_there_is_room(tmp_path, monkeypatch):
    disk = Disk(tmp_path, is_mounted=False)  # Its client resolves the link that leads to a mount.

    def value():
        with fetched("hf://acme/m") as bundle:
            return value_in(bundle.graph_path)

    with hub_server(disk.path, monkeypatch) as hub:
        hub.publish({"acme/m/model.onnx": table_of(1).SerializeToString()})
        assert value() == 1
        hub.publish({"acme/m/model.onnx": table_of(2).SerializeToString()})
        with disk.full(), pytest.raises(StorageError, match=f"cannot write to .*({NO_SPACE})"):
            value()
        assert value() == 2
