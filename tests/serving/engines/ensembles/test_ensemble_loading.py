"""What an ensemble must be to load, and how it follows its members."""

import asyncio
import json
import shutil

import numpy as np
import pytest

from npu.errors import DeviceFullError, ModelError
from serving.errors import UnavailableModelError
from serving.models.model_control import ControlMode
from serving.repository.reporting import reported_config
from tests.support.serving import models
from tests.support.serving.configs import PATIENT
from tests.support.serving.pipelines import (
    ROW,
    X,
    affine,
    chain,
    ensemble_config,
    put_config,
    put_diamond,
    step,
)
from tests.support.serving.rig import put_model, running_server, until
from tests.support.small_ddr import WIDTH, rows, tower

pytestmark = pytest.mark.anyio

DOUBLE = step("double", {"x": "x"}, {"y": "y"})


def loaded(rig):
    return sorted({each.name for each in rig.registry.served()})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('platform: "ensemble"', "expected 1 to 256 steps, got 0"),
        (chain(*["double"] * 257), "expected 1 to 256 steps, got 257"),
        (chain("double").replace('"ensemble"', '"onnxruntime_onnx"'), 'expected "ensemble"'),
        (ensemble_config(DOUBLE, outputs=()), 'ensemble "e": .*must list its input and output'),
        (chain("missing"), 'ensemble "e": step "missing": the repository has no model "missing"'),
        (chain("e"), 'an ensemble contains itself: "e" -> "e"'),
        (chain("back"), 'an ensemble contains itself: "e" -> "back" -> "e"'),
        (chain("level1"), "nested over 8 deep"),
        (chain(*["wide"] * 16), "expected at most 256 steps in all"),
        (chain("python"), 'step "python": .*backend "python" is not supported'),
        (
            ensemble_config(DOUBLE, DOUBLE),
            r'pbtxt:\d+: step "double": it gives "y", which is given',
        ),
        (ensemble_config(step("double", {"x": "z"}, {"y": "y"})), 'it takes "z", which is neither'),
        (ensemble_config(DOUBLE, outputs=["z"]), 'output "z": no step gives it'),
        (ensemble_config(step("double", {"x": "y"}, {"y": "y"})), 'cycle: "double" -> "double"'),
        (ensemble_config(step("double", {"z": "x"}, {"y": "y"})), 'there is no input "z"'),
        (ensemble_config(step("double", {"x": "x"}, {"z": "y"})), 'there is no output "z"'),
        (ensemble_config(step("double", {}, {"y": "y"})), 'input "x" is not in the input_map'),
        (ensemble_config(step("double", {"x": "x"}, {"y": "y"}, 2)), "version 2 of its model is"),
        (ensemble_config(step("double", {"x": "x"}, {"y": "y"}, -2)), "or -1 for the newest"),
        (chain("double", max_batch_size=9), "max_batch_size is 8, less than the ensemble's 9"),
        (
            chain("double", inputs={"x": ROW.replace("FP32", "INT32")}),
            r'"x" is INT32 \[-1, 2\] as input "x" of the ensemble, but FP32 \[-1, 2\] as input',
        ),
        (
            chain("double", outputs={"y": ROW.replace("[ 2", "[ 3")}),
            r'"y" is FP32 \[-1, 2\] as output "y" of model "double", but FP32 \[-1, 3\]',
        ),
        (
            chain("double") + 'parameters { key: "precision" value { string_value: "fp16" } }',
            "precision does not apply to an ensemble",
        ),
    ],
    ids=lambda each: "" if "platform" in each else each[:30],
)
async def test_a_wrong_ensemble_is_refused_with_its_fault(tmp_path, config, message):
    put_model(tmp_path, "double", affine(2), config="max_batch_size: 8")
    others = {"e": config, "back": chain("e"), "wide": chain(*["double"] * 16)}
    others |= {f"level{n}": chain(f"level{n + 1}") for n in range(1, 9)}
    for name, text in (others | {"python": 'backend: "python"'}).items():
        put_config(tmp_path, name, text)
    async with running_server(tmp_path, ControlMode.EXPLICIT) as rig:
        with pytest.raises(ModelError, match=message):
            await rig.control.load("e")
        assert "e" not in rig.registry


@pytest.mark.parametrize("mode", ControlMode)
async def test_members_are_loaded_with_it_in_every_mode(tmp_path, mode):
    put_diamond(tmp_path)
    put_config(tmp_path, "a_first", chain("diamond", "double"))
    async with running_server(tmp_path, mode) as rig:
        if mode is ControlMode.EXPLICIT:
            await rig.control.load("a_first")
        np.testing.assert_array_equal((await rig.infer("a_first", {"x": X}))["y"], 10 * X + 2)


async def test_readiness_follows_the_members(tmp_path):
    put_diamond(tmp_path)
    async with running_server(tmp_path, ControlMode.EXPLICIT) as rig:
        await rig.control.load("diamond")
        await rig.control.unload("triple")
        assert not rig.local.model_ready("diamond", "")
        (entry,) = (each for each in await rig.control.index() if each.name == "diamond")
        assert (entry.ready, entry.reason) == (False, 'step "triple": its model is not loaded')
        with pytest.raises(UnavailableModelError, match='step "triple"'):
            await rig.infer("diamond", {"x": X})
        put_model(tmp_path, "triple", models.times(3, length=5), version=2)
        await rig.control.load("triple")
        assert "but FP32 [5] as input" in rig.registry.problem("diamond")
        shutil.rmtree(tmp_path / "triple/2")
        await rig.control.load("triple")
        assert rig.local.model_ready("diamond", "")


async def test_unloading_with_dependents_keeps_what_was_asked_for_or_is_needed(tmp_path):
    put_diamond(tmp_path)
    put_config(tmp_path, "other", chain("triple"))
    async with running_server(tmp_path, ControlMode.EXPLICIT) as rig:
        for name in ("diamond", "other", "double"):
            await rig.control.load(name)
        await rig.control.unload("diamond", with_its_members=True)
        assert loaded(rig) == ["double", "other", "triple"]


async def test_a_request_keeps_its_members_through_a_reload_and_the_next_gets_the_new(tmp_path):
    put_model(tmp_path, "patient", affine(1), config=PATIENT)
    put_model(tmp_path, "last", affine(2), config="version_policy { latest { num_versions: 1 } }")
    put_config(tmp_path, "both", chain("patient", "last"))
    async with running_server(tmp_path, ControlMode.EXPLICIT) as rig:
        await rig.control.load("both")
        (old,) = await rig.start(rig.infer("both", {"x": X}))
        put_model(tmp_path, "last", affine(3), version=2)
        reload = asyncio.create_task(rig.control.load("last"))
        await until(lambda: rig.registry.find("last", "").version == "2")
        np.testing.assert_array_equal((await rig.infer("both", {"x": X}))["y"], 3 * X)
        np.testing.assert_array_equal((await old)["y"], 2 * X)
        await reload


async def test_a_step_may_name_an_older_version(tmp_path):
    put_model(tmp_path, "m", affine(2), config="version_policy { all {} }")
    put_model(tmp_path, "m", affine(3), version=2)
    steps = step("m", {"x": "x"}, {"y": "t"}, 1), step("m", {"x": "t"}, {"y": "y"})
    put_config(tmp_path, "both", ensemble_config(*steps))
    async with running_server(tmp_path) as rig:
        np.testing.assert_array_equal((await rig.infer("both", {"x": X}))["y"], 6 * X)


async def test_polling_loads_an_ensemble_once_its_member_has_come(tmp_path):
    put_model(tmp_path, "other", affine(1))
    async with running_server(tmp_path, ControlMode.POLL) as rig:
        polling = asyncio.create_task(rig.control.poll_repository())
        put_config(tmp_path, "early", chain("late"))
        await until(lambda: "early" in rig.reconciler.errors)
        put_model(tmp_path, "late", affine(2))
        await until(lambda: rig.local.model_ready("early", ""))
        polling.cancel()


async def test_members_are_evicted_only_when_idle_and_come_back_with_the_ensemble(tmp_path, node):
    """An NPC cluster has room for three of these models."""
    for name in ("a", "b", "c", "d"):
        put_model(tmp_path, name, tower(1), config=PATIENT if name == "a" else None)
    wide = f"data_type: TYPE_FP32 dims: {WIDTH}"

    def put_chain(name, *members):
        config = chain(*members, inputs={"x": wide}, outputs={"y": wide})
        put_config(tmp_path, name, config.replace('key: "y"', 'key: "y:0"'))

    put_chain("abc", "a", "b", "c")
    put_chain("too_large", "a", "b", "c", "d")
    async with running_server(tmp_path, ControlMode.ON_DEMAND) as rig:
        expected = await rig.infer("abc", rows(4))
        (waiting,) = await rig.start(rig.infer("abc", rows(2)))
        with pytest.raises(DeviceFullError):
            await rig.infer("d", rows(1))
        await asyncio.gather(waiting, rig.infer("a", rows(2)))
        await rig.infer("d", rows(1))
        assert "abc" not in loaded(rig)
        np.testing.assert_array_equal((await rig.infer("abc", rows(4)))["y"], expected["y"])
        with pytest.raises(DeviceFullError):
            await rig.infer("too_large", rows(4))


async def test_its_reported_configuration_loads_back(tmp_path):
    put_diamond(tmp_path)

    def report():
        return reported_config(rig.local.spec("diamond"), rig.local.loaded("diamond", "").interface)

    async with running_server(tmp_path, ControlMode.EXPLICIT) as rig:
        await rig.control.load("diamond")
        first = report()
        await rig.control.load("diamond", json.dumps(first))
        assert (report(), first["platform"]) == (first, "ensemble")
