"""Requests to ensembles, and the tensors between their steps."""

import asyncio

import numpy as np
import pytest

from npu.errors import InputError
from npu.hardware.faults.injection import reset_card
from serving.errors import MemberError, Outcome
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
from tests.support.small_ddr import kill, reserved_bytes, usages

pytestmark = pytest.mark.anyio


def runs(rig, *names):
    return [sum(rig.batches(name).values()) for name in names]


def queued(rig, name):
    return rig.local.served(name)[0].queued


async def test_only_the_steps_that_the_outputs_need_are_run_and_each_member_counts_its_own(
    tmp_path,
):
    put_diamond(tmp_path)
    async with running_server(tmp_path) as rig:
        outputs = await rig.infer("diamond", {"x": X})
        np.testing.assert_array_equal(outputs["y"], 5 * X + 1)
        np.testing.assert_array_equal(outputs["left"], 2 * X)
        assert list(await rig.infer("diamond", {"x": X}, outputs={"left": 0})) == ["left"]
        assert runs(rig, "diamond", "double", "triple", "add") == [2, 2, 1, 1]
        assert rig.metric("stc_serving_requests_total", "double", outcome="ok") == 2


async def test_independent_steps_wait_side_by_side_and_are_batched_by_their_members(tmp_path):
    put_diamond(tmp_path)
    for name in ("double", "triple"):
        put_config(tmp_path, name, PATIENT)
    async with running_server(tmp_path) as rig:
        (first,) = await rig.start(rig.infer("diamond", {"x": X}))
        await until(lambda: queued(rig, "double") == queued(rig, "triple") == 1)
        second = await rig.infer("diamond", {"x": -X})
        np.testing.assert_array_equal((await first)["y"], 5 * X + 1)
        np.testing.assert_array_equal(second["y"], 1 - 5 * X)
        assert rig.batches("double") == rig.batches("triple") == {4: 1}


@pytest.mark.parametrize("ending", ["answer", "cancellation", "timeout", "abort"])
async def test_a_tensor_between_steps_is_in_ddr_until_the_request_ends(tmp_path, node, ending):
    put_model(tmp_path, "double", affine(2))
    put_model(tmp_path, "patient", affine(3), config=PATIENT)
    put_config(tmp_path, "both", chain("double", "patient"))
    async with running_server(tmp_path) as rig:
        await rig.infer("both", {"x": np.vstack([X, X])})  # The arenas have their sizes now.
        idle, timeout_s = reserved_bytes(node), 0.2 if ending == "timeout" else 0
        (request,) = await rig.start(rig.infer("both", {"x": X}, timeout_s=timeout_s))
        await until(lambda: queued(rig, "patient") or request.done())
        assert request.done() or reserved_bytes(node)[0] > idle[0]
        if ending == "answer":
            await rig.infer("patient", {"x": X})
        elif ending == "cancellation":
            request.cancel()
        elif ending == "abort":
            rig.registry.abort(InputError("stop"))
        (result,) = await asyncio.gather(request, return_exceptions=True)
        assert isinstance(result, dict) == (ending == "answer")
        assert (reserved_bytes(node), queued(rig, "patient")) == (idle, 0)
        assert sum(each.counters.peer_bytes for each in usages(node)) == 0


async def test_a_step_on_another_npc_cluster_costs_one_peer_copy(tmp_path, node):
    put_model(tmp_path, "double", affine(2))
    put_model(tmp_path, "patient", affine(3), config=PATIENT)
    put_config(tmp_path, "both", chain("double", "patient"))
    async with running_server(tmp_path, clusters=2) as rig:
        kill(node, 0)
        (request,) = await rig.start(rig.infer("both", {"x": X}))
        await until(lambda: queued(rig, "patient"))
        reset_card(node, 0)  # The next step takes the first NPC cluster, and the tensor is on 1.
        await rig.infer("patient", {"x": X})
        np.testing.assert_array_equal((await request)["y"], 6 * X)
        assert [each.counters.peer_bytes for each in usages(node)] == [0, X.nbytes, 0, 0]


async def test_a_request_whose_tensor_is_lost_in_a_fault_starts_again(tmp_path, node):
    put_model(tmp_path, "double", affine(2))
    put_model(tmp_path, "patient", affine(3), config=PATIENT)
    put_config(tmp_path, "both", chain("double", "patient"))
    async with running_server(tmp_path, clusters=2) as rig:
        (request,) = await rig.start(rig.infer("both", {"x": X}))
        await until(lambda: queued(rig, "patient"))
        kill(node, 0)
        await rig.infer("patient", {"x": X})
        await until(lambda: queued(rig, "patient"))
        await rig.infer("patient", {"x": X})
        np.testing.assert_array_equal((await request)["y"], 6 * X)
        assert runs(rig, "double") == [2]


async def test_a_failed_step_is_named_and_cancels_the_others(tmp_path):
    put_model(tmp_path, "lookup", models.lookup())
    put_model(tmp_path, "patient", affine(3), config=PATIENT)
    config = ensemble_config(
        step("patient", {"x": "x"}, {"y": "y"}),
        step("lookup", {"ids": "ids"}, {"rows": "rows"}),
        inputs={"x": ROW, "ids": "data_type: TYPE_INT64 dims: 1"},
        outputs={"y": ROW, "rows": "data_type: TYPE_FP32 dims: 4"},
    )
    put_config(tmp_path, "both", config)
    async with running_server(tmp_path) as rig:
        with pytest.raises(MemberError, match=r'step "lookup": .*index 9 is out of') as caught:
            await rig.infer("both", {"x": X, "ids": np.int64([[1], [9]])})
        assert caught.value.outcome is Outcome.INVALID_INPUT
        assert rig.metric("stc_serving_requests_total", "patient", outcome="cancelled") == 1


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, 'missing input "x"'),
        ({"x": X, "z": X}, 'unknown input "z"'),
        ({"x": np.float64(X)}, r'input "x": expected FP32 \[\?,2\], got FP64'),
        ({"x": X[:, :1]}, r'input "x": expected the shape \[-1, 2\]'),
        ({"x": np.vstack([X] * 3)}, "batch size of at most 4"),
    ],
)
async def test_a_request_is_checked_against_the_ensembles_own_tensors(tmp_path, feeds, message):
    put_diamond(tmp_path)
    async with running_server(tmp_path) as rig:
        with pytest.raises(InputError, match=message):
            await rig.infer("diamond", feeds)


async def test_labels_are_the_ensembles_own_or_else_the_innermost_members(tmp_path):
    labelled = f'max_batch_size: 4 output {{ name: "y" {ROW} label_filename: "labels" }}'
    put_model(tmp_path, "double", affine(2), config=labelled)
    put_config(tmp_path, "inner", chain("double"))
    put_config(tmp_path, "outer", chain("double", "inner"))
    put_config(tmp_path, "own", chain("inner", outputs={"y": f'{ROW} label_filename: "labels"'}))
    (tmp_path / "double/labels").write_text("cat\ndog\n")
    (tmp_path / "own/labels").write_text("chat\nchien\n")
    async with running_server(tmp_path) as rig:
        for name, best in (("outer", b"8.000000:1:dog"), ("own", b"4.000000:1:chien")):
            outputs = await rig.infer(name, {"x": X[:1]}, outputs={"y": 1})
            assert outputs["y"].tolist() == [[best]]


async def test_a_model_with_a_batch_axis_is_joined_to_one_without(tmp_path):
    put_model(tmp_path, "double", affine(2), config="max_batch_size: 4")
    put_model(tmp_path, "flat", models.times(5, length=2), config="max_batch_size: 0")
    put_config(tmp_path, "mixed", chain("double", "flat", "double", max_batch_size=0))
    async with running_server(tmp_path) as rig:
        np.testing.assert_array_equal((await rig.infer("mixed", {"x": X[0]}))["y"], 20 * X[0])


async def test_an_optional_input_that_is_left_out_gets_the_members_default(tmp_path):
    graph = "scale (float[2] x, float[2] factor) => (float[2] y) { y = Mul (x, factor) }"
    optional = f'input {{ name: "factor" {ROW} optional: true }}'
    put_model(tmp_path, "scale", models.model(graph, factor=np.float32([7, 7])), config=optional)
    inputs = {"x": ROW, "by": f"{ROW} optional: true"}
    only = step("scale", {"x": "x", "factor": "by"}, {"y": "y"})
    put_config(tmp_path, "outer", ensemble_config(only, inputs=inputs, max_batch_size=0))
    async with running_server(tmp_path) as rig:
        assert (await rig.infer("outer", {"x": X[0]}))["y"].tolist() == [7, 14]
        assert (await rig.infer("outer", {"x": X[0], "by": X[1]}))["y"].tolist() == [3, 8]
