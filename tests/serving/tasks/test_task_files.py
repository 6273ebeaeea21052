"""Which files come with an ONNX model, and what becomes of a task whose files are wrong."""

import hashlib
import json
import subprocess
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx
import pytest

import npu
from npu.compiler.options import DEFAULT_OPTIONS
from npu.errors import DeviceFullError, HostMemoryError, HostMemoryFullError, InputError, ModelError
from npu.runtime.loading.checksum import HashedModel
from npu.runtime.loading.models import open_model
from npu.runtime.loading.task_files import problem_of
from npu.sources.bundle import Bundle
from npu.sources.policy import Prefix, SourcePolicy
from npu.sources.transfers import SourceDownError
from npu.tasks.text.encoder import RowOptions
from npu.tasks.text.settings import Choices, read_tokeniser_settings, task_of
from npu.tools.inspect import inspect
from serving.k8s.npu_model import NpuModel
from serving.models.compile_cache import compiled_file
from serving.repository.spec import Source
from serving.tasks.task import GraphPlacer
from serving.tasks.text import Embedding
from serving.tasks.tokenising import MAX_REQUEST_TOKENS, LengthLimit
from tests.support.file_servers import files_of, hub_server
from tests.support.serving import encoders
from tests.support.serving.configs import parameters_text
from tests.support.serving.encoders import modules, write_embedder
from tests.support.serving.pipelines import put_config
from tests.support.serving.rig import running_server

FILES = {
    "tokenizer.json",
    "tokenizer_config.json",
    "config.json",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
}
GRAPH = encoders.encoder().SerializeToString()
PUBLISHED = {"model.onnx": None, "onnx/model.onnx": GRAPH, "onnx/model_quantized.onnx": GRAPH}


@pytest.fixture
def folder(tmp_path):
    return write_embedder(tmp_path / "m", PUBLISHED)


@pytest.fixture
def hub(tmp_path, monkeypatch, folder):
    with hub_server(tmp_path, monkeypatch) as server:
        server.publish(files_of(folder, "owner/m"))
        yield server


def cached(source, tmp_path):
    return open_model(compiled_file(source, DEFAULT_OPTIONS, tmp_path / "cache").path).files


def configure(root, **parameters):
    (root / "m/config.pbtxt").write_text(parameters_text(**parameters))


async def embed(rig, text):
    task = rig.registry.find("m", "").task_of(Embedding, "embed text")
    tokens = await task.tokenising.tokenise([text], LengthLimit(task.max_length))
    return (await task.rows(tokens, RowOptions()))[0]


@pytest.mark.parametrize("name", ["", "/onnx/model_quantized.onnx"])
@pytest.mark.usefixtures("hub")
def test_the_files_last_through_the_cache_and_a_stcm_file(folder, tmp_path, name):
    expected = {each: (folder / each).read_bytes() for each in FILES}
    for location in (f"{folder}{name}", f"hf://owner/m{name}"):
        assert cached(Source(location), tmp_path) == expected
        npu.compile(location).save(tmp_path / "m.stcm")
        assert cached(Source(str(tmp_path / "m.stcm")), tmp_path) == expected


def test_a_session_asks_the_hub_for_none_of_them(hub):
    for name in ("", "/onnx/model_quantized.onnx"):
        npu.InferenceSession(f"hf://owner/m{name}")
    assert hub.requests
    assert not [each for each in hub.requests if ".json" in each.path]


def test_a_changed_file_is_not_hidden_by_the_cache(folder, tmp_path):
    cached(Source(str(folder)), tmp_path)
    (folder / "1_Pooling/config.json").write_bytes(b'\xef\xbb\xbf{"pooling_mode":\r\n"cls"}')
    found = cached(Source(str(folder)), tmp_path)["1_Pooling/config.json"]
    assert found == b'{"pooling_mode":\n"cls"}'


def test_a_checksum_covers_the_files_and_spares_the_download(hub, folder, tmp_path, capsys):
    listed = subprocess.check_output(
        ["sha256sum", *sorted({*FILES, "onnx/model.onnx"})], cwd=folder
    )
    pinned = Source("hf://owner/m", hashlib.sha256(listed).hexdigest())
    for location in (pinned.location, str(folder), f"{folder}/onnx/model.onnx"):
        inspect(location, sha256=True)
        assert capsys.readouterr().out == f"{pinned.sha256}\n"
    assert cached(pinned, tmp_path).keys() == FILES
    hub.requests.clear()
    assert cached(pinned, tmp_path).keys() == FILES
    assert not hub.requests


@pytest.mark.parametrize("change", [b'{"pooling_mode": "cls"}', None, lambda x: x.answer(403)])
def test_two_nodes_cannot_have_different_files_under_one_checksum(hub, folder, tmp_path, change):
    with closing(HashedModel.read(Bundle(folder, "onnx/model.onnx", settings=(*FILES,)))) as hashed:
        pinned = Source("hf://owner/m", hashed.sha256())
    assert cached(pinned, tmp_path / "first").keys() == FILES
    files = files_of(folder, "owner/m") | {"owner/m/1_Pooling/config.json": change}
    hub.publish({name: each for name, each in files.items() if each})
    with pytest.raises(ModelError, match=f"expected the sha256 {pinned.sha256}"):
        cached(pinned, tmp_path / "second")


def test_the_checksum_of_the_onnx_file_alone_gives_only_its_tensors(hub, folder, tmp_path):
    assert cached(Source("hf://owner/m"), tmp_path).keys() == FILES
    pinned = Source("hf://owner/m", hashlib.sha256(GRAPH).hexdigest())
    for source in (pinned, replace(pinned, location=str(folder)), pinned):
        hub.requests.clear()
        files = cached(source, tmp_path)
        assert "covers only its ONNX graph" in problem_of(files)
        assert not files.keys() & FILES
    assert not hub.requests


def test_no_file_is_read_outside_the_allowed_sources(hub, folder, tmp_path):
    def files(location):
        return cached(Source(location, policy=SourcePolicy([Prefix.parse(location)])), tmp_path)

    assert "not an allowed source" in problem_of(files("hf://owner/m/onnx/model.onnx"))
    assert not [each for each in hub.requests if ".json" in each.path]
    assert not files(f"{folder}/onnx/model.onnx")


def test_a_file_that_the_hub_withholds_does_not_stop_the_model(hub, folder, tmp_path):
    withheld = {"owner/m/modules.json": lambda call: call.answer(403)}
    hub.publish(files_of(folder, "owner/m") | withheld)
    assert "modules.json" in problem_of(cached(Source("hf://owner/m"), tmp_path))


def test_a_pinned_file_that_is_allowed_alone_spares_the_download_too(hub, tmp_path):
    pinned = Source("hf://owner/m/onnx/model.onnx", hashlib.sha256(GRAPH).hexdigest())
    alone = replace(pinned, policy=SourcePolicy([Prefix.parse(pinned.location)]))
    assert problem_of(cached(alone, tmp_path))
    hub.requests.clear()
    assert problem_of(cached(alone, tmp_path))
    assert not hub.requests


@pytest.mark.parametrize("revision", ["", f"@{1:040}"])
@pytest.mark.parametrize("name", ["", "/onnx/model.onnx"])
def test_a_model_that_was_cached_without_its_files_does_not_wait_for_the_hub(
    hub, tmp_path, monkeypatch, revision, name
):
    npu.InferenceSession(location := f"hf://owner/m{revision}{name}")
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr("time.sleep", (retries := []).append)
    assert "tokenizer.json" in problem_of(cached(Source(location), tmp_path))
    assert not retries


def test_an_npu_model_does_not_lose_its_task_to_an_outage(hub, tmp_path):
    def source(**spec):
        declared = NpuModel("m", "uid", 1, {"source": "hf://owner/m", **spec}, {}, unplaced=False)
        return declared.model_spec(SourcePolicy([Prefix.parse("hf://")])).versions[1]

    npu.InferenceSession("hf://owner/m")  # Its graph has come, and no other file.
    hub.shutdown()
    hub.server_close()
    with pytest.raises(SourceDownError, match=r"tokenizer\.json"):
        cached(source(), tmp_path)
    assert problem_of(cached(source(task="none"), tmp_path))


def test_a_link_out_of_the_folder_is_not_followed(folder, tmp_path):
    (folder / "tokenizer.json").rename(tmp_path / "outside.json")
    (folder / "tokenizer.json").symlink_to(tmp_path / "outside.json")
    problem = problem_of(cached(Source(str(folder)), tmp_path))
    assert problem == '"tokenizer.json" leads outside its folder'


@pytest.mark.parametrize(
    ("architecture", "labels", "task"),
    [
        ("RoFormerModel", 2, "embedding"),
        ("BertForMaskedLM", 2, "embedding"),
        ("BertForSequenceClassification", 1, "reranking"),
        ("BertForSequenceClassification", 0, "text-classification"),
        ("BertForTokenClassification", 9, None),
        ("GPT2LMHeadModel", 0, None),
        ("CLIPTextModelWithProjection", 0, None),
    ],
)
def test_the_architecture_decides_the_task(architecture, labels, task):
    config = {"architectures": [architecture], "id2label": dict.fromkeys(range(labels), "x")}
    assert task_of({"tokenizer.json": b"", "config.json": json.dumps(config).encode()}) == task


@pytest.mark.parametrize(
    ("config", "stated", "length"),
    [
        ({"model_type": "roberta", "max_position_embeddings": 514}, 1e30, 512),
        ({"max_position_embeddings": 512}, 128, 128),
        ({}, int(1e30), 512),
    ],
)
def test_the_maximum_length_is_within_the_models_positions(config, stated, length):
    files = {"config.json": config, "tokenizer_config.json": {"model_max_length": stated}}
    files = {name: json.dumps(each).encode() for name, each in files.items()}
    assert read_tokeniser_settings(files, Choices()).max_length == length


def test_the_older_names_of_a_transformers_settings_are_read(tmp_path):
    older = {"sentence_bert_config.json": None, "sentence_xlnet_config.json": {"max_seq_length": 9}}
    files = cached(Source(str(write_embedder(tmp_path / "m", older))), tmp_path)
    assert read_tokeniser_settings(files, Choices()).max_length == 9


def with_outputs(*names):
    model = encoders.encoder()
    states, model.graph.node[-1].output[0] = model.graph.output.pop(), "states"
    for name in names:
        model.graph.node.append(onnx.helper.make_node("Identity", ["states"], [name]))
        model.graph.output.append(onnx.ValueInfoProto(name=name, type=states.type))
    return {"model.onnx": model.SerializeToString()}


_POOLER = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
_DENSE = {"modules.json": modules("Pooling", "Dense"), "2_Dense/config.json": {}}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"modules.json": modules("Pooling", "LayerNorm")}, "module 2, .*models.LayerNorm"),
        ({"modules.json": [{"type": "custom_st.Transformer"}]}, "custom_st.Transformer"),
        ({"modules.json": modules("Pooling", "Normalize", "Dense")}, "in that order"),
        ({"modules.json": b"[{"}, "cannot read modules.json"),
        ({"modules.json": [{"type": "x", "path": "../2"}]}, "outside its folder"),
        ({"1_Pooling/config.json": None}, "it has no .*1_Pooling/config.json"),
        ({"1_Pooling/config.json": {"pooling_mode": "median"}}, "median"),
        (_DENSE, "it has no .*2_Dense/model.safetensors"),
        (_DENSE | {"2_Dense/model.safetensors": b"junk" * 9}, "cannot read 2_Dense"),
        ({"tokenizer.json": b"{}"}, "tokenizer.json is not valid"),
        ({"tokenizer_config.json": b"\xff\x00\xfe"}, "tokenizer_config.json"),
        ({"config.json": b"{}".ljust(5 << 20)}, "config.json is over the limit of 4 MiB"),
        (
            {
                "tokenizer_config.json": b'{"model_max_length": NaN}',
                "sentence_bert_config.json": None,
            },
            "model_max_length",
        ),
        ({"config.json": []}, "must hold a JSON object"),
        ({"sentence_bert_config.json": {"max_seq_length": "9"}}, "max_seq_length"),
        ({"config_sentence_transformers.json": {"default_prompt_name": "q"}}, "no prompt"),
        ({"sentence_bert_config.json": {"tokenizer_args": {"do_lower_case": 1}}}, "tokenizer_args"),
        ({"sentence_bert_config.json": {"modality_config": _POOLER}}, "another output"),
        (with_outputs("layer_0", "layer_1"), "nor just one"),
        (with_outputs("output_0") | {"config.json": {"hidden_size": 99}}, "nor just one"),
    ],
)
async def test_a_model_whose_task_is_broken_loads_and_says_why(tmp_path, caplog, changes, reason):
    write_embedder(tmp_path / "m/1", changes)
    async with running_server(tmp_path) as rig:
        with pytest.raises(InputError, match=f"cannot embed text: .*{reason}") as caught:
            await embed(rig, "a")
    assert f"serves only tensors: {str(caught.value).partition('text: ')[2]}" in caplog.text


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("parameters", "reason"),
    [
        ({"task": "reranking"}, "Pooling is not supported for reranking"),
        ({"task": "reranking", "pooling": "cls"}, "pooling does not apply to reranking"),
        ({"max_length": 65}, "the model has 64 positions"),
        ({"max_length": 2}, "no room"),
    ],
)
async def test_a_task_that_the_user_set_fails_its_model(tmp_path, parameters, reason):
    write_embedder(tmp_path / "m/1")
    configure(tmp_path, **parameters)
    with pytest.raises(ModelError, match=reason):
        async with running_server(tmp_path):
            pass


@pytest.mark.anyio
async def test_parameters_replace_assumptions_and_an_unload_frees_all(tmp_path, caplog):
    write_embedder(tmp_path / "m/1", {"modules.json": None} | with_outputs("output_0"))
    configure(tmp_path, pooling="max", max_length=40)
    async with running_server(tmp_path) as rig:
        expected = encoders.normalised(encoders.outputs_of(["b" * 38])[0].max(axis=0))
        np.testing.assert_allclose(await embed(rig, "b" * 38), expected, atol=1e-5)
        assert 'model "m": assumed normalise=true, which' in caplog.text
        tokenising = rig.registry.find("m", "").task.tokenising
        with pytest.raises(InputError, match=f"at most {MAX_REQUEST_TOKENS} tokens in all"):
            await tokenising.tokenise(["a " * 200] * 2000, LengthLimit(512))
        child = tokenising.tokeniser._sandbox._process._child
        await rig.registry.remove("m")
        assert child.returncode is not None
        assert rig.registry._loader.memory.used_bytes == 0
        assert rig.metric("stc_serving_task_inputs_total", "m", task="embedding") is None


@pytest.mark.anyio
async def test_a_task_can_be_turned_off(tmp_path):
    write_embedder(tmp_path / "m/1")
    configure(tmp_path, task="none")
    async with running_server(tmp_path) as rig:
        assert rig.registry.find("m", "").task is None


@pytest.mark.anyio
async def test_a_load_runs_nothing_at_full_length_so_it_cannot_exhaust_memory(tmp_path):
    vast = {"config.json": None, "sentence_bert_config.json": {"max_seq_length": 10**8}}
    write_embedder(tmp_path / "m/1", vast)
    async with running_server(tmp_path) as rig:
        assert rig.registry.find("m", "").task.max_length == 10**8
        assert rig.registry._loader.memory.used_bytes < 100 << 20
        np.testing.assert_allclose(
            await embed(rig, "a"), encoders.embeddings_of(["a"])[0], atol=1e-5
        )


@pytest.mark.anyio
@pytest.mark.parametrize("shortage", [DeviceFullError, HostMemoryError, HostMemoryFullError])
async def test_a_model_with_no_room_for_its_task_does_not_load_without_it(
    tmp_path, monkeypatch, shortage
):
    def full(*_):
        raise shortage("no room")

    write_embedder(tmp_path / "m/1")
    async with running_server(tmp_path) as rig:
        spec = rig.registry.spec("m")
        monkeypatch.setattr(GraphPlacer, "place", full)
        for other in (replace(spec, versions={2: spec.versions[1]}), replace(spec, name="new")):
            with pytest.raises(shortage, match=r'no room for its task.*"none"'):
                await rig.registry.apply(other)
        assert "new" not in rig.registry
        await embed(rig, "a")
    configure(tmp_path, task="none")
    async with running_server(tmp_path) as rig:
        assert rig.registry.can_run("m")


@pytest.mark.anyio
@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(("names", "expected"), [("a", "a"), ("amz", "m"), ("az", "owner/m")])
async def test_a_repository_names_its_only_model_or_its_namesake(tmp_path, names, expected):
    source = 'parameters { key: "source" value { string_value: "hf://owner/m" } }'
    for name in names:
        put_config(tmp_path / "models", name, source)
    async with running_server(tmp_path / "models") as rig:
        assert rig.local.served_name("owner/m") == expected


@pytest.mark.anyio
async def test_a_model_on_two_npc_clusters_has_its_task(tmp_path):
    write_embedder(tmp_path / "m/1")
    configure(tmp_path, clusters=2)
    async with running_server(tmp_path, clusters=2) as rig:
        expected = encoders.embeddings_of(["a cat"])[0]
        np.testing.assert_allclose(await embed(rig, "a cat"), expected, atol=1e-5)
