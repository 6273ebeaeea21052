"""Scalars, optional inputs and inputs of no declared rank, against ONNX Runtime."""

import asyncio

import numpy as np
import onnx
import onnxruntime
import pytest

from npu.errors import InputError, ModelError
from tests.support.serving import models
from tests.support.serving.configs import PATIENT_BATCHING, PATIENT_PAIR
from tests.support.serving.rig import put_model, running_server

pytestmark = pytest.mark.anyio


def tensor(role, name, dims, extra=""):
    return f'{role} {{ name: "{name}" data_type: TYPE_FP32 dims: {dims} {extra} }}'


def rows(count, start=0):
    return np.arange(start, start + 2 * count, dtype=np.float32).reshape(count, 2)


def shifted():
    graph = "m (float[n,2] x, float[n,2] shift) => (float[n,2] y) { y = Add (x, shift) }"
    return models.model(graph, shift=rows(1, 100))


def shifted_config(extra=""):
    return f"max_batch_size: 4 {tensor('input', 'shift', 2, 'optional: true')} {extra}"


def oracle(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(["y"], feeds)[0]


async def assert_agrees(rig, model, feeds):
    np.testing.assert_array_equal((await rig.infer("m", feeds))["y"], oracle(model, feeds))


@pytest.mark.parametrize("config", [None, tensor("input", "x", 1) + tensor("output", "y", 1)])
async def test_a_scalar_has_the_shape_1(tmp_path, config):
    put_model(tmp_path, "m", models.model("m (float x) => (float y) { y = Neg (x) }"), 1, config)
    async with running_server(tmp_path) as rig:
        assert rig.local.loaded("m", "").interface.inputs["x"].shape == (1,)
        for shape in [(1,), ()]:
            outputs = await rig.infer("m", {"x": np.full(shape, 3, np.float32)})
            assert outputs["y"].tolist() == [-3]
        with pytest.raises(InputError, match=r"expected the shape \[1\], got \[2\]"):
            await rig.infer("m", {"x": np.zeros(2, np.float32)})


async def test_one_value_a_row_may_have_the_axis_that_triton_adds(tmp_path):
    put_model(tmp_path, "m", models.lookup())
    async with running_server(tmp_path) as rig:
        outputs = await rig.infer("m", {"ids": np.array([[3], [1]])})
        np.testing.assert_array_equal(outputs["rows"], models.TABLE[[3, 1]])


@pytest.mark.parametrize("external", [False, True])
async def test_an_optional_input_defaults_to_its_initializer(tmp_path, external):
    put_model(tmp_path, "m", shifted(), config=shifted_config())
    path = tmp_path / "m/1/model.onnx"
    onnx.save(shifted(), path, save_as_external_data=external, size_threshold=0)
    for _ in ("compiled", "from the cache"):
        async with running_server(tmp_path) as rig:
            for count in (1, 3):
                await assert_agrees(rig, shifted(), {"x": rows(count)})
                await assert_agrees(rig, shifted(), {"shift": rows(count, 7), "x": rows(count)})
            with pytest.raises(InputError, match='missing input "x"'):
                await rig.infer("m", {"shift": rows(1)})


async def test_requests_with_and_without_an_optional_input_share_a_batch(tmp_path):
    put_model(tmp_path, "m", shifted(), config=shifted_config(PATIENT_BATCHING))
    requests = [
        {"x": rows(1)},
        {"x": rows(2, 10), "shift": rows(2, 20)},
        {"x": rows(1, 30)},
    ]
    async with running_server(tmp_path) as rig:
        await assert_agrees(rig, shifted(), {"x": rows(3)})  # Its default has 1 row: it runs alone.
        await asyncio.gather(*(assert_agrees(rig, shifted(), feeds) for feeds in requests))
        assert rig.batches("m") == {3: 1, 4: 1}


async def test_an_optional_input_may_decide_a_shape(tmp_path):
    graph = "m (float[6] x, int64[1] k) => (float[m] y) { y, places = TopK (x, k) }"
    model = models.model(graph, k=np.array([2]))
    config = 'input { name: "k" data_type: TYPE_INT64 dims: 1 optional: true }'
    put_model(tmp_path, "m", model, config=config)
    async with running_server(tmp_path) as rig:
        await assert_agrees(rig, model, {"x": rows(3).ravel()})
        await assert_agrees(rig, model, {"x": rows(3).ravel(), "k": np.array([4])})


async def test_an_initializer_is_a_constant_unless_it_is_optional(tmp_path):
    put_model(tmp_path, "m", shifted(), config=shifted_config())
    put_model(tmp_path, "plain", shifted())
    async with running_server(tmp_path) as rig:
        assert list(rig.local.loaded("m", "").interface.inputs) == ["shift", "x"]
        assert list(rig.local.loaded("plain", "").interface.inputs) == ["x"]


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({}, "is optional, but the model has no default"),
        ({"x": np.float32(1)}, r"is FP32 \[2\], but its initializer is FP32 \[\]"),
    ],
)
async def test_an_optional_input_needs_a_default_that_fits(tmp_path, weights, cause):
    model = models.model("m (float[2] x) => (float[2] y) { y = Neg (x) }", **weights)
    put_model(tmp_path, "m", model, config=tensor("input", "x", 2, "optional: true"))
    with pytest.raises(ModelError, match=f'input "x" {cause}'):
        async with running_server(tmp_path):
            pass


async def test_dims_give_the_rank_that_the_graph_lacks(tmp_path):
    model = models.model("m (float[] a, float[rows,2] b) => (float[] y) { y = Mul (a, b) }")
    config = f"{PATIENT_PAIR} {tensor('input', 'a', 2)} {tensor('output', 'y', 2)}"
    put_model(tmp_path, "m", model, config=config)
    async with running_server(tmp_path) as rig:
        requests = [{"a": rows(1, n), "b": rows(1, 2 * n)} for n in (1, 5)]
        await asyncio.gather(*(assert_agrees(rig, model, feeds) for feeds in requests))
        assert rig.batches("m") == {2: 1}


@pytest.mark.parametrize(("axis", "is_batched"), [(1, True), (0, False)])
async def test_a_configuration_without_tensors_batches_independent_rows(tmp_path, axis, is_batched):
    model = models.model(f"m (float[n,2] x) => (float[n,2] y) {{ y = Softmax <axis={axis}> (x) }}")
    put_model(tmp_path, "m", model, config="max_batch_size: 4")
    async with running_server(tmp_path) as rig:
        assert bool(rig.local.loaded("m", "").interface.batching) == is_batched
