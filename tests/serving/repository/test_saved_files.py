"""Text as people's editors save it, and the files that they leave in a repository."""

import asyncio
import json
import shutil

import numpy as np
import onnx
import pytest
import tritonclient.http as http

import npu
from npu.errors import ModelError, NpuError
from npu.runtime.user_files.node_lists import node_names
from npu.sources.policy import parse_tokens
from serving.models.model_control import ControlMode
from serving.security.tokens import read_tokens
from tests.support.daemons import serve
from tests.support.serving import models
from tests.support.serving.rig import put_model, running_server

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 90\n".encode()
MODEL = models.lookup().SerializeToString()
NO_MODEL = "not an ONNX or .stcm model, or it is truncated or damaged"
CONFIG = """# 分类
max_batch_size: 2
output { name: "rows" data_type: TYPE_FP32 dims: 4 label_filename: "my 标签.txt" }
parameters { key: "keep_fp32" value { string_value: "nodes.txt" } }
"""
SAVED = {
    "plain": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "empty last lines": lambda text: f"{text}\n \n".encode(),
    "blanks at the ends": lambda text: "".join(f"\t{x} \t\n" for x in text.splitlines()).encode(),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_text_means_the_same_however_it_is_saved(repository, write, saved):
    folder = write("我的 model/1/model.onnx").parents[1]
    texts = {
        "config.pbtxt": CONFIG,
        "my 标签.txt": "猫\n\nsea lion\n",
        "nodes.txt": '# Kept\n层 1\n" edge"\n',
        "令牌 file": "first\nsecond\n",
    }
    for name, text in texts.items():
        (folder / name).write_bytes(saved(text))
    config = repository.read("我的 model").config
    assert (config.max_batch_size, config.outputs[0].labels) == (2, ("猫", "", "sea lion"))
    assert config.options.keep_fp32 == node_names(folder / "nodes.txt") == ("层 1", " edge")
    assert read_tokens(folder / "令牌 file") == ["first", "second"]


def test_a_no_break_space_is_part_of_a_label(repository, write):
    labels = ("10\xa0km", "\xa0", "\u3000猫\u202f", "last\xa0")
    write("m/1/model.onnx")
    write("m/config.pbtxt", CONFIG)
    write("m/my 标签.txt", "\n".join(labels))
    nodes = write("m/nodes.txt", "层\xa01\n")
    config = repository.read("m").config
    assert (config.max_batch_size, config.outputs[0].labels) == (2, labels)
    assert config.options.keep_fp32 == node_names(nodes) == ("层\xa01",)


def test_a_configuration_in_json_may_start_with_a_byte_order_mark(repository, write):
    write("m/1/model.onnx")
    assert repository.read("m", '\ufeff{"max_batch_size": 2}').config.max_batch_size == 2


def test_a_character_that_cannot_be_seen_is_spelt_out(repository, write):
    write("m/config.pbtxt", "\n\u200bmax_batch_size: 2")
    with pytest.raises(ModelError, match=r"config.pbtxt:2: .*got \\u200b"):
        repository.read("m")


def test_the_sources_tokens_may_start_with_a_byte_order_mark():
    ((_, token),) = parse_tokens("\ufeffhttps://127.0.0.1/models\tsecret\r\n")
    assert token == "secret"


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("cat\n海狮\n".encode("gbk"), "is not UTF-8 text, at line 2"),
        ("cat\n".encode("utf-16"), "is not UTF-8 text"),
        ("cat\n".encode("utf-16-le"), "is not UTF-8 text"),
        (POINTER, "is a Git LFS pointer"),
    ],
    ids=["GBK", "UTF-16", "UTF-16 with no mark", "pointer"],
)
def test_labels_that_would_be_misread_are_refused(repository, write, contents, message):
    write("m/config.pbtxt", CONFIG).with_name("my 标签.txt").write_bytes(contents)
    with pytest.raises(ModelError, match=f"config.pbtxt:3: .*标签.txt {message}"):
        repository.read("m")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (POINTER, "a Git LFS pointer.*git lfs pull"),
        (b"", NO_MODEL),
        (MODEL[: len(MODEL) // 2], NO_MODEL),
        (MODEL[:-20].ljust(len(MODEL), b"\0"), NO_MODEL),
        (b"\n<!DOCTYPE html>", NO_MODEL),
        (b"\x1f\x8b\x08", NO_MODEL),
        (b"PK\x03\x04", NO_MODEL),
    ],
    ids=["pointer", "empty", "half", "preallocated", "page", "gzip", "zip"],
)
def test_a_file_that_is_no_model_is_refused_by_name(tmp_path, contents, message):
    (tmp_path / "m.onnx").write_bytes(contents)
    with pytest.raises(NpuError, match=f"m.onnx: it is .*{message}"):
        npu.compile(tmp_path / "m.onnx")
    with pytest.raises(NpuError, match=message):
        npu.InferenceSession(contents)


@pytest.mark.parametrize(
    ("contents", "message"),
    [(POINTER, "a Git LFS pointer"), (b"half", r"truncated \(4 of at least \d+ bytes\)")],
    ids=["pointer", "half"],
)
def test_external_data_is_named_for_what_it_is(tmp_path, contents, message):
    graph = "m (float[2] x) => (float[2] y) { y = Add (x, w) }"
    model, path = models.model(graph, w=np.ones(2, np.float32)), tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="w", size_threshold=0)
    (tmp_path / "w").write_bytes(contents)
    with pytest.raises(NpuError, match=f'external data "w": it is {message}'):
        npu.compile(path)


def test_hidden_files_reload_nothing(repository, write):
    write("m/1/model.onnx")
    before = repository.read("m")
    for name in (".DS_Store", "._model.onnx", ".model.onnx.Xa81bQ"):
        write(f"m/1/{name}")
    assert repository.read("m") == before


@pytest.mark.anyio
async def test_a_repository_with_no_whole_model_does_not_start(root, write):
    write("m/1/model.onnx", POINTER.decode())
    with pytest.raises(ModelError, match=r"m/1/model\.onnx: it is a Git LFS pointer"):
        await running_server(root, ControlMode.POLL).__aenter__()


@pytest.mark.anyio
async def test_a_copy_is_served_once_it_is_whole(root, write):
    async def until(**expected):
        async with asyncio.timeout(60):
            while not any(expected.items() <= vars(x).items() for x in await control.index()):
                await asyncio.sleep(0.01)

    async with running_server(root, ControlMode.POLL) as rig:
        control = rig.control
        polling = asyncio.create_task(control.poll_repository())
        path = write("m/1/model.onnx")
        await until(reason=f"m/1/model.onnx: it is {NO_MODEL}")
        path.write_bytes(MODEL)
        await until(ready=True, reason="")
        polling.cancel()


def test_stray_files_leave_the_whole_models_served(tmp_path, capfd):
    root = tmp_path / "我的 models"
    put_model(root, "查找 table", models.lookup())
    put_model(root, "older", models.lookup())
    shutil.copytree(root / "older", root / "unlabelled")
    strays = {
        ".DS_Store": b"\0\0\0\1Bud1",
        "older/.DS_Store": b"\0\0\0\1Bud1",
        "older/2/model.onnx": MODEL[:50],
        "half/1/model.onnx": MODEL[:50],
        "pointer/1/model.onnx": POINTER,
        "unlabelled/config.pbtxt": CONFIG.encode(),
        "__MACOSX/older/._1": b"",
    }
    for name, contents in strays.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(contents)
    with serve("--model-repository", root, "--cache-dir", tmp_path / "缓 存") as daemon:
        assert daemon.client.is_server_ready()
        rows = daemon.infer("查找 table", {"ids": np.array([2])})["rows"]
        np.testing.assert_array_equal(rows, models.TABLE[[2]])
        with http.InferenceServerClient(daemon.http_address) as client:
            assert client.is_model_ready("查找 table")
            index = {each["name"]: each for each in client.get_model_repository_index()}
    log = [json.loads(line)["message"] for line in capfd.readouterr().err.splitlines()]
    for name, state, words in (
        ("older", "UNAVAILABLE", f"2/model.onnx: it is {NO_MODEL}"),
        ("half", "UNAVAILABLE", NO_MODEL),
        ("pointer", "UNAVAILABLE", "Git LFS pointer"),
        ("unlabelled", "UNAVAILABLE", "has no file"),
        ("__MACOSX", "UNAVAILABLE", "has no versions"),
    ):
        assert index[name]["state"] == state
        assert words in index[name]["reason"]
        assert any(line.replace(f"{root}/", "") == index[name]["reason"] for line in log)
