"""Loading, swapping, evicting and unloading models, and what their configuration makes of them."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from npu.errors import DeviceMemoryError, InputError, ModelError, NpuError
from npu.hardware.spec import KIB, STCP920
from serving.errors import ForbiddenError, UnavailableModelError, UnknownModelError
from serving.models.model_control import ControlMode
from tests.support.cards import usage
from tests.support.serving import models
from tests.support.serving.rig import put_model, running_server

pytestmark = pytest.mark.anyio

ONE = {"x": np.ones(1, np.float32)}
BROKEN = models.model("m (float[1] x) => (float[1] y) { y = Multinomial (x) }")


async def answer(rig, name, version=""):
    return (await rig.infer(name, ONE, version))["y"].item()


def table(rows):
    graph = "m (int64[n] ids) => (float[n,64] rows) { rows = Gather (table, ids) }"
    return models.model(graph, table=np.ones((rows, 64), np.float32))


async def test_a_broken_version_leaves_the_old_one_serving_and_the_daemon_ready(tmp_path):
    put_model(tmp_path, "m", models.times(2))
    async with running_server(tmp_path, ControlMode.EXPLICIT) as rig:
        await rig.control.load("m")
        put_model(tmp_path, "m", BROKEN, version=2)
        with pytest.raises(ModelError, match="Multinomial"):
            await rig.control.load("m")
        assert (rig.local.ready, await answer(rig, "m")) == (True, 2)
        (entry,) = await rig.local.index(ready_only=False)
        assert (entry.version, entry.ready) == ("1", True)
        assert "Multinomial" in entry.reason
        put_model(tmp_path, "m", models.times(3), version=3)
        await rig.control.load("m")
        assert await answer(rig, "m") == 3


async def test_a_repository_whose_only_model_is_broken_does_not_start(tmp_path):
    put_model(tmp_path, "m", BROKEN)
    with pytest.raises(ModelError, match=r"model\.onnx: unsupported"):
        await running_server(tmp_path).__aenter__()


@pytest.mark.parametrize("mode", [ControlMode.NONE, ControlMode.POLL])
@pytest.mark.parametrize("file", ["model.onnx", "notes.txt"])
async def test_an_older_version_does_not_stand_in_for_a_broken_one_at_the_start(
    tmp_path, mode, file
):
    put_model(tmp_path, "m", models.times(2))
    (tmp_path / "m/2").mkdir()
    (tmp_path / "m/2" / file).write_text("half a model")
    with pytest.raises(ModelError, match="m/2"):
        await running_server(tmp_path, mode).__aenter__()


async def test_several_versions_are_served_with_the_newest_by_default(tmp_path):
    for version in (2, 10):
        put_model(tmp_path, "m", models.times(version), version, "version_policy { all {} }")
    async with running_server(tmp_path) as rig:
        assert [await answer(rig, "m", version) for version in ("2", "10", "")] == [2, 10, 10]
        assert [model.version for model in rig.local.served("m")] == ["2", "10"]
        with pytest.raises(UnknownModelError, match='expected version "2" or "10", got "3"'):
            await answer(rig, "m", "3")
        with pytest.raises(ForbiddenError, match="model control is off"):
            await rig.control.unload("m")


async def test_unloading_answers_what_waits_then_frees_the_card_and_the_series(tmp_path, use_card):
    node = use_card(STCP920)
    put_model(tmp_path, "m", models.times(2))
    async with running_server(tmp_path, ControlMode.EXPLICIT) as rig:
        for _ in range(3):
            await rig.control.load("m")
            waiting = await rig.start(*(answer(rig, "m") for _ in range(5)))
            await rig.control.unload("m")
            assert await asyncio.gather(*waiting) == [2] * 5
            assert usage(node).reserved_bytes == 0
            assert rig.metric("stc_serving_requests_total", "m", outcome="ok") is None


async def test_models_load_on_demand_and_the_least_recently_used_makes_room(tmp_path, use_card):
    use_card(replace(STCP920, ddr_bytes=300 * KIB))
    for name, rows in {"a": 1024, "b": 1024, "c": 1024, "huge": 4096}.items():
        put_model(tmp_path, name, table(rows))
    put_model(tmp_path, "broken", BROKEN)
    ids = {"ids": np.array([1])}
    async with running_server(tmp_path, ControlMode.ON_DEMAND) as rig:
        assert rig.local.served() == []
        await asyncio.gather(*(rig.infer("a", ids) for _ in range(3)))
        for name in ("b", "a", "c"):
            assert (await rig.infer(name, ids))["rows"].sum() == 64
        for name, kind in (("huge", NpuError), ("broken", UnavailableModelError)):
            with pytest.raises(kind):
                await rig.infer(name, ids)
        with pytest.raises(UnknownModelError):
            await rig.infer("../a", ids)
        assert [model.name for model in rig.local.served()] == ["a", "c"]


async def test_two_models_that_each_need_the_other_s_memory_do_not_wait_for_ever(
    tmp_path, use_card
):
    use_card(replace(STCP920, ddr_bytes=300 * KIB))
    for name in "ab":
        put_model(tmp_path, name, table(1024))
    many = {"ids": np.zeros(400, np.int64)}
    async with running_server(tmp_path, ControlMode.ON_DEMAND) as rig, asyncio.timeout(60):
        for name in "ab":
            await rig.infer(name, {"ids": np.array([1])})
            rig.registry.find(name, "").model.prepare({"ids": (400,)})
        results = await asyncio.gather(*(rig.infer(n, many) for n in "aab"), return_exceptions=True)
    answered = [each["rows"].shape for each in results if isinstance(each, dict)]
    assert (400, 64) in answered
    assert all(isinstance(each, dict | DeviceMemoryError) for each in results)


async def test_a_configuration_restates_shapes_limits_batches_and_names_classes(tmp_path):
    config = """
        max_batch_size: 2
        input { name: "ids" data_type: TYPE_INT64 dims: [1] reshape { shape: [] } }
        output { name: "rows" data_type: TYPE_FP32 dims: [2, 2] reshape { shape: [4] }
                 label_filename: "labels.txt" }"""
    put_model(tmp_path, "m", models.lookup(), config=config)
    (tmp_path / "m/labels.txt").write_text("north\nsouth\neast\nwest\n")
    async with running_server(tmp_path) as rig:
        assert rig.local.loaded("m", "").interface.inputs["ids"].shape == (-1, 1)
        feeds = {"ids": np.array([[0], [1]])}
        assert (await rig.infer("m", feeds))["rows"].shape == (2, 2, 2)
        assert (await rig.infer("m", feeds, outputs={"rows": 2}))["rows"].tolist() == [
            [b"3.000000:3:west", b"2.000000:2:east"],
            [b"7.000000:3:west", b"6.000000:2:east"],
        ]
        with pytest.raises(InputError, match=r"expected the shape \[-1, 1\], got \[2\]"):
            await rig.infer("m", {"ids": np.array([0, 1])})
        with pytest.raises(InputError, match=r"at most 2, got \[3\]"):
            await rig.infer("m", {"ids": np.zeros((3, 1), np.int64)})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("max_batch_size: 4", "with no batch axis"),
        ('input { name: "z" data_type: TYPE_FP32 dims: [1] }', 'there is no input "z"'),
        ('input { name: "x" data_type: TYPE_INT8 dims: [1] }', "configuration says INT8"),
        ('output { name: "y" data_type: TYPE_FP32 dims: [2] }', r"says FP32 \[2\]"),
    ],
)
async def test_a_configuration_that_does_not_describe_the_model_is_refused(
    tmp_path, config, message
):
    put_model(tmp_path, "m", models.times(2), config=config)
    with pytest.raises(ModelError, match=message):
        await running_server(tmp_path).__aenter__()
