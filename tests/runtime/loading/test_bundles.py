"""A language model is a bundle of files, in a folder, on the Hub or in a .stcm file."""

import codecs
import json
import os
import subprocess
import time
from unittest.mock import Mock

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download

import npu
from npu.compiler.options import CompileOptions
from npu.errors import InputError, ModelError
from npu.isa.storage import stcm
from npu.runtime.loading.models import open_model
from npu.runtime.loading.selection import select_model
from npu.sources.local import bundle_files
from npu.sources.policy import Prefix, SourcePolicy
from npu.sources.resolve import fetched, model_name
from npu.sources.transfers import Limits
from npu.tools.main import application
from tests.formats.stcm_files import sections_of
from tests.support.checkpoints import compile_folder, write_checkpoint
from tests.support.file_servers import files_of, hub_server
from tests.support.serving import models

SETTINGS = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
INDEX = "model.safetensors.index.json"
ONNX = models.times(2).SerializeToString()


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "Tiny2.5-0.1B", shards=2, num_hidden_layers=1)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(wraps=time, sleep=Mock()))
    with hub_server(tmp_path, monkeypatch) as server:
        yield server


def selected(source, **options):
    with fetched(source, select=select_model, **options) as bundle:
        return bundle


def stc(*arguments):
    application(list(arguments))(arguments, standalone_mode=False)


def names_in(folder):
    return {each.name for each in folder.iterdir()}


def downloaded(tmp_path):
    return {x.name for x in tmp_path.glob("hub/*/snapshots/**/*") if x.is_file()}


def test_a_folder_the_hub_and_a_saved_file_give_one_model(folder, hub, tmp_path):
    hub.publish(files_of(folder, "acme/tiny") | files_of(folder, "acme/many/small"))
    npu.compile(folder).save(tmp_path / "m.stcm")
    expected = compile_folder(folder)
    for source in (folder, "hf://acme/tiny", "hf://acme/many@main/small/", tmp_path / "m.stcm"):
        model = open_model(source)
        assert model.decoder == expected.decoder
        assert model.files == {name: (folder / name).read_bytes() for name in SETTINGS}
        np.testing.assert_array_equal(model.weights, expected.weights)


def test_a_folder_names_its_model_however_it_is_written(folder, monkeypatch):
    (folder / "inner").mkdir()
    (link := folder.with_name("chat")).symlink_to(folder)
    monkeypatch.chdir(folder)
    for source in (".", "./", "inner/..", f"{folder}/", f"../{folder.name}"):
        assert model_name(source) == "Tiny2.5-0.1B"
    assert model_name(link) == "chat"


def test_settings_that_windows_saved_give_the_same_model(folder):
    clean = open_model(folder).files
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert open_model(folder).files == clean


def test_only_the_needed_files_are_downloaded_and_then_work_offline(
    folder, hub, tmp_path, monkeypatch
):
    others = ("pytorch_model.bin", "onnx/model.onnx", "consolidated.safetensors", "vocab.json")
    hub.publish(files_of(folder, "acme/tiny") | {f"acme/tiny/{name}": ONNX for name in others})
    first = selected("hf://acme/tiny")
    assert downloaded(tmp_path) == names_in(folder)
    hub.shutdown()
    hub.server_close()
    assert selected("hf://acme/tiny") == first
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert selected("hf://acme/tiny") == first


def test_a_push_during_the_download_mixes_no_files(folder, hub, tmp_path, monkeypatch):
    newer = write_checkpoint(tmp_path / "newer", shards=2, num_hidden_layers=1, seed=1)
    hub.publish(files_of(folder, "acme/tiny"))

    def push_then_read(*arguments):
        hub.publish(files_of(newer, "acme/tiny") | {"acme/tiny/chat_template.jinja": b"new"})
        return bundle_files.read_settings(*arguments)

    monkeypatch.setattr("npu.runtime.loading.selection.read_settings", push_then_read)
    bundle = selected("hf://acme/tiny")
    assert set(bundle.settings) == SETTINGS
    assert all((bundle.folder / x).read_bytes() == (folder / x).read_bytes() for x in bundle.names)


def test_an_outage_never_passes_for_a_missing_template(folder, hub, monkeypatch):
    template = {"acme/tiny/chat_template.jinja": lambda reply: reply.answer(503)}
    hub.publish(files_of(folder, "acme/tiny") | template)
    for name in names_in(folder):
        hf_hub_download("acme/tiny", name)
    with pytest.raises(ModelError, match=r"status 503; if .* chat_template.jinja.*HF_HUB_OFFLINE"):
        selected("hf://acme/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert set(selected("hf://acme/tiny").settings) == SETTINGS


def test_a_read_only_cache_with_some_of_the_files_is_passed_over(
    folder, hub, tmp_path, monkeypatch
):
    hub.publish(files_of(folder, "acme/tiny"))
    hf_hub_download("acme/tiny", "config.json")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("npu.sources.hub.can_write", lambda folder: False)
    assert open_model("hf://acme/tiny").files.keys() == SETTINGS


def test_the_limit_and_the_allow_list_cover_the_whole_bundle(folder, hub):
    hub.publish(files := files_of(folder, "acme/tiny"))
    with pytest.raises(ModelError, match="not an allowed source"):
        selected("hf://acme/tiny", policy=SourcePolicy([Prefix.parse("hf://acme/tiny/onnx")]))
    with pytest.raises(ModelError, match=r"00002.safetensors: .* over the limit"):
        selected("hf://acme/tiny", limits=Limits(size_bytes=sum(map(len, files.values())) - 1))


def test_a_repository_with_onnx_too_still_gives_that_to_those_who_feed_tensors(folder, hub):
    hub.publish(files_of(folder, "acme/tiny") | {"acme/tiny/onnx/model.onnx": ONNX})
    assert open_model("hf://acme/tiny").decoder
    assert not open_model("hf://acme/tiny/onnx/model.onnx").decoder
    session = npu.InferenceSession("hf://acme/tiny")
    assert session.run(None, {"x": np.ones(1, np.float32)})[0].tolist() == [2]


@pytest.mark.parametrize(
    "changes",
    [
        {"config.json": b'{"model_type": "llama", "architectures": ["LlamaModel"]}'},
        {"config.json": b'{"model_type": "t5", "is_encoder_decoder": true}'},
        {"config.json": b'{"model_type": "phi3", "architectures": ["Phi3ForCausalLM"]}'},
        {"config.json": b"\xff["},
        {"modules.json": b"[]"},
        {"tokenizer.json": None},
        {INDEX: None},
    ],
)
def test_any_other_repository_gives_its_onnx_file_as_tensors(folder, hub, tmp_path, changes):
    changes = {f"acme/tiny/{name}": x for name, x in (changes | {"model.onnx": ONNX}).items()}
    hub.publish(files_of(folder, "acme/tiny") | changes)
    bundle = selected("hf://acme/tiny")
    assert (bundle.names, bundle.is_language_model) == (("model.onnx",), False)
    assert not any(name.endswith(".safetensors") for name in downloaded(tmp_path))


def test_a_file_on_the_hub_may_have_any_name(hub):
    hub.publish({"acme/tiny/exports/graph": ONNX})
    assert selected("hf://acme/tiny/exports/graph").graph_path.read_bytes() == ONNX


def index_naming(shard):
    return {INDEX: json.dumps({"weight_map": {"w": shard}}).encode()}


@pytest.mark.parametrize("where", ["disk", "hub"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({INDEX: None, "pytorch_model.bin": b"PK"}, "pytorch_model.bin are never loaded"),
        ({"model-00002-of-00002.safetensors": None}, 'no "model-00002-of-00002.safetensors"'),
        ({"tokenizer.json": None}, "it has no tokenizer.json"),
        ({"tokenizer.json": b"version https://git-lfs.github.com/spec/v1"}, "git lfs pull"),
        ({"tokenizer.json": "{}".encode("utf-16")}, "tokenizer.json is not UTF-8"),
        ({"config.json": b"{"}, "cannot read config.json"),
        ({"config.json": b"[" * 100_000}, "cannot read config.json"),
        ({"config.json": b'{"model_type": "phi3"}'}, "phi3"),
        ({"config.json": b'{"architectures": ["BertModel"]}'}, '"BertModel" is no causal'),
        ({"config.json": b'{"model_type": "t5", "is_encoder_decoder": true}'}, "encoder-decoder"),
        ({INDEX: b'{"weight_map": {}}'}, "names no shard"),
        ({INDEX: b'{"weight_map": []}'}, f"cannot read {INDEX}"),
        (index_naming("../other/model.safetensors"), "files in its folder"),
        (index_naming("/model.safetensors"), "files in its folder"),
        (index_naming("pytorch_model.bin"), r"expected \.safetensors"),
    ],
)
def test_what_is_wrong_with_a_bundle_is_named(folder, request, where, changes, message):
    for name, content in changes.items():
        (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    if where == "hub":
        request.getfixturevalue("hub").publish(files_of(folder, "acme/tiny"))
    source = "hf://acme/tiny" if where == "hub" else str(folder)
    with pytest.raises(ModelError, match=f"^{source}: .*{message}"):
        open_model(source)


@pytest.mark.parametrize("name", ["tokenizer.json", "model-00001-of-00002.safetensors", INDEX])
def test_a_member_is_a_file_inside_the_folder(folder, tmp_path, name):
    (folder / name).symlink_to((folder / name).rename(tmp_path / "elsewhere"))
    with pytest.raises(ModelError, match="leads outside its folder"):
        open_model(folder)
    (folder / name).unlink()
    os.mkfifo(folder / name)
    with pytest.raises(ModelError, match="it is not a file"):
        open_model(folder)


def test_settings_over_the_limit_are_not_read(folder):
    os.truncate(folder / "tokenizer.json", bundle_files.MAX_SETTINGS_BYTES + 1)
    with pytest.raises(ModelError, match=r"tokenizer\.json is over the limit of 64"):
        open_model(folder)


def test_the_checksum_is_that_of_sha256sums_list(folder, capsys):
    names = sorted(names_in(folder) - {INDEX})
    listed = subprocess.check_output(["sha256sum", *names], cwd=folder)
    expected = subprocess.check_output("sha256sum", input=listed).decode().split()[0]
    stc("inspect", str(folder), "--sha256")
    assert capsys.readouterr().out == f"{expected}\n"


def test_what_takes_tensors_says_what_takes_a_language_model(folder, tmp_path):
    stc("compile", str(folder), "-o", saved := str(tmp_path / "m.stcm"))
    for source in (str(folder), saved):
        with pytest.raises(InputError, match=f"^{source}: it is a language model.*stc chat"):
            npu.InferenceSession(source)
        for command in (["run"], ["gdb"], ["hpaa", "-i", "x.npz"]):
            with pytest.raises(InputError, match="it is a language model"):
                stc(*command, source)


def test_weights_are_quantised_only_where_that_applies(folder):
    with pytest.raises(InputError, match="only a language model's weights"):
        npu.compile(ONNX, weights="int8")
    with pytest.raises(InputError, match="compiled already, and has its weights"):
        npu.compile(npu.compile(folder), weights="int8")
    with pytest.raises(InputError, match='must be int8 or int4, not "fp8"'):
        npu.compile(folder, weights="fp8")
    assert len({CompileOptions(weights=each).key for each in (None, "int8", "int4")}) == 3


@pytest.mark.parametrize(
    "change",
    [
        {"vocabulary": 1},
        {"block_elements": 1},
        {"block_tokens": 16},
        {"context_length": 0},
        {"newer": 1},
    ],
)
def test_a_saved_decoder_must_describe_its_graph(folder, tmp_path, change):
    npu.compile(folder).save(path := tmp_path / "m.stcm")
    decoder = json.loads((sections := sections_of(path))["decoder"])
    stcm.write(path, sections | {"decoder": json.dumps(decoder | change).encode()})
    with pytest.raises(ModelError, match=r"damaged .* decoder"):
        open_model(path)
