"""A configuration that is read from the daemon can be loaded back."""

import json
import random

import numpy as np
import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from npu.errors import InputError, ModelError
from serving.api.kserve.grpc.protocol import METHODS
from serving.api.kserve.responses import model_config
from serving.models.model_control import ControlMode
from tests.support.serving import models
from tests.support.serving.rig import DirectCall, put_model, running_server

pytestmark = pytest.mark.anyio

# Each with the shape of its input `x` and its output `y`.
GRAPHS = [
    ("(float[n,2] x) => (float[n,2] y) { y = Neg (x) }", [-1, 2]),
    ("(float[n] x) => (float[n] y) { y = Neg (x) }", [-1]),
    ("(float[n,2] x) => (float[n,2] y) { y = Softmax <axis=0> (x) }", [-1, 2]),
    ("(float[1,2] x) => (float[1,2] y) { y = Neg (x) }", [1, 2]),
    ("(float x) => (float y) { y = Neg (x) }", []),
]
REQUEST_SHAPES = [(), (1,), (3,), (9,), (1, 1), (3, 1), (2,), (1, 2), (3, 2), (9, 2), (1, 2, 1)]
SETTINGS = [
    ['name: "m"'],
    ['platform: "onnxruntime_onnx"', 'backend: "onnxruntime"'],
    ["version_policy { all {} }", "version_policy { specific { versions: [0, 5] } }"],
    ['default_model_filename: "model.onnx"'],
    [
        "dynamic_batching {}",
        "dynamic_batching { preferred_batch_size: 1 max_queue_delay_microseconds: 30 }",
        "dynamic_batching { default_queue_policy {} }",
        """dynamic_batching {
            priority_levels: 2 default_priority_level: 2
            default_queue_policy { max_queue_size: 5 default_timeout_microseconds: 60000000 }
            priority_queue_policy { key: 1 value { timeout_action: DELAY } } }""",
    ],
    ["instance_group [{ count: 2 kind: KIND_GPU gpus: [0, 1] }]"],
    ["optimization { graph { level: -1 } }", "response_cache {}"],
    ["parameters { key: \"metadata\" value { string_value: \"{'names': {0: '猫'}}\" } }"],
    ['parameters { key: "precision" value { string_value: "fp16" } }'],
]
SIGNED = "https://user:SECRET@127.0.0.1/m.onnx?signature=SECRET"


def random_config(rng, shape):
    lines = [rng.choice(choices) for choices in SETTINGS if rng.random() < 0.4]
    max_batch_size = rng.choice([None, None, 0, *{-1: [1, 4], 1: [1]}.get(sum(shape[:1]), [])])
    if max_batch_size is not None:
        lines.append(f"max_batch_size: {max_batch_size}")
    dims = shape[1:] if max_batch_size else shape
    forms = [f"dims: {dims or [1]}", f"dims: {[*dims, 1]} reshape {{ shape: {dims} }}"]
    for role, name, extra in (
        ("input", "x", "format: FORMAT_NCHW"),
        ("output", "y", 'label_filename: "labels"'),
    ):
        if rng.random() < 0.4:
            fields = f"{rng.choice(forms)} {rng.choice(['', extra])}"
            lines.append(f'{role} {{ name: "{name}" data_type: TYPE_FP32 {fields} }}')
    if shape == [-1, 2] and max_batch_size is None and "dims" not in str(lines):
        sample = rng.choice(["batch_size: 3 inputs { key: 'x' value { dims: 2 } }", ""])
        lines += [f"model_warmup {{ {sample} }}"] if sample else []
    return "\n".join(lines)


async def get(rig):
    return await model_config(rig.local, DirectCall("m", ""))


def over_grpc(fields):
    """As tritonclient gives it with `as_json`: no zero values, and 64-bit numbers as text."""
    data = METHODS["ModelConfig"].response(config=fields).config.SerializeToString()
    return json_format.MessageToDict(ModelConfig.FromString(data), preserving_proto_field_name=True)


async def behaviour(rig):
    spec, interface = rig.local.spec("m"), rig.local.loaded("m", "").interface
    config = spec.config
    seen = [list(spec.versions), config.queue, config.options, config.warmup_shapes]
    seen += [interface.inputs, interface.outputs, interface.batching]
    for shape in REQUEST_SHAPES:
        feeds = {"x": np.arange(np.prod(shape), dtype=np.float32).reshape(shape)}
        try:
            seen += [(await rig.infer("m", feeds, outputs={"y": n}))["y"].tolist() for n in (0, 1)]
        except InputError:
            seen.append("refused")
    assert seen.count("refused") < len(REQUEST_SHAPES)
    return seen


def assert_contains(whole, part):
    if isinstance(part, dict):
        for key, value in part.items():
            assert_contains(whole[key], value)
    elif isinstance(part, list):
        for pair in zip(whole, part, strict=True):
            assert_contains(*pair)
    else:
        assert whole == part


@pytest.mark.parametrize("seed", range(60))
async def test_get_and_load_change_neither_the_report_nor_the_behaviour(root, write, seed):
    graph, shape = GRAPHS[seed % len(GRAPHS)]
    text = random_config(random.Random(seed), shape)
    for version in (0, 1):
        put_model(root, "m", models.model(f"m {graph}"), version, config=text or None)
    write("m/labels", "cat\ndog")
    async with running_server(root, ControlMode.EXPLICIT) as rig:
        await rig.control.load("m")
        first, expected = await get(rig), await behaviour(rig)
        written = text_format.Parse(text, ModelConfig())
        assert_contains(
            over_grpc(first), json_format.MessageToDict(written, preserving_proto_field_name=True)
        )
        assert json_format.ParseDict(first, ModelConfig()) == json_format.ParseDict(
            over_grpc(first), ModelConfig()
        )
        for form in (first, over_grpc(first)):
            await rig.control.load("m", json.dumps(form))
            assert await get(rig) == first
            assert await behaviour(rig) == expected


async def test_an_inferred_batch_size_limits_requests_once_it_is_edited(root):
    put_model(root, "m", models.lookup())
    feeds = {"ids": np.zeros(9, np.int64)}
    async with running_server(root, ControlMode.EXPLICIT) as rig:
        await rig.control.load("m")
        config = await get(rig)
        await rig.control.load("m", json.dumps(config))
        assert rig.local.spec("m").warnings == ()
        assert len((await rig.infer("m", feeds))["rows"]) == 9
        await rig.control.load("m", json.dumps(config | {"max_batch_size": 4}))
        assert (await get(rig))["parameters"] == {}
        with pytest.raises(InputError, match="batch size of at most 4"):
            await rig.infer("m", feeds)


async def test_an_edit_that_only_callers_read_reloads_nothing(root):
    put_model(root, "m", models.lookup())
    async with running_server(root, ControlMode.EXPLICIT) as rig:
        served = []
        for parameters in ({}, {"metadata": {"string_value": "new"}}):
            await rig.control.load("m", json.dumps({"parameters": parameters}))
            served.append(rig.local.loaded("m", ""))
        assert (await get(rig))["parameters"]["metadata"] == {"string_value": "new"}
        assert served[0] is served[1]


def source_config(address):
    return json.dumps({"parameters": {"source": {"string_value": address}}})


def test_a_sources_secret_is_hidden_and_comes_back_on_a_load(repository, write):
    write("m/config.pbtxt", f'parameters {{ key: "source" value {{ string_value: "{SIGNED}" }} }}')
    shown = json.dumps(repository.read("m").written)
    assert "SECRET" not in shown
    assert repository.read("m", shown) == repository.read("m")
    served = repository.read("m", source_config(f"{SIGNED}2"))
    assert repository.read("m", shown, served).versions[1].location == f"{SIGNED}2"


def test_a_secret_goes_to_no_other_address(repository, write):
    write("m/config.pbtxt", "")
    served = repository.read("m", source_config(SIGNED))
    with pytest.raises(ModelError, match=r'"source" is redacted, .* give the whole address'):
        repository.read("m", json.dumps(served.written).replace("m.onnx", "n.onnx"), served)
    plain = "https://127.0.0.1/m.onnx"
    assert repository.read("m", source_config(plain), served).versions[1].location == plain


def test_an_accelerators_folder_is_hidden(repository, root, write):
    write("m/1/model.onnx")
    accelerator = {"parameters": {"trt_engine_cache_path": str(root), "precision_mode": "FP16"}}
    optimization = {"execution_accelerators": {"gpu_execution_accelerator": [accelerator]}}
    shown = json.dumps(repository.read("m", json.dumps({"optimization": optimization})).written)
    assert str(root) not in shown
    assert "FP16" in shown
