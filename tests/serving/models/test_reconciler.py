"""The reconciler's work in the background, driven by NPUModels with no Kubernetes."""

import asyncio

import pytest

from daemonkit.backoff import Backoff
from npu.sources.policy import UNRESTRICTED
from serving.k8s.agent.placement import Placement
from serving.k8s.npu_model import NpuModel
from serving.k8s.report import Phase
from tests.support.serving import models
from tests.support.serving.rig import put_model, running_server, until

pytestmark = pytest.mark.anyio


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    """`own` is the daemon's own model, and `good.onnx` a file that NPUModels can name."""
    monkeypatch.setattr(Backoff, "next_s", lambda _: 0.01)
    monkeypatch.setattr("serving.k8s.agent.placement._NOTICE_S", 0)
    put_model(tmp_path, "own", models.times(2))
    (tmp_path / "good.onnx").write_bytes(models.times(3).SerializeToString())

    async def has_successor(_):
        return await rig.successor.wait()

    def declare(file, name="m", uid="first", generation=1, selector=()):
        spec = {"source": str(tmp_path / file)}
        model = NpuModel(name, uid, generation, spec, dict(selector), unplaced=False)
        rig.placement.update({name: model}, {})

    async with running_server(tmp_path) as rig:
        rig.successor, rig.declare = asyncio.Event(), declare
        rig.placement = Placement(
            rig.registry, rig.reconciler, UNRESTRICTED, ["own"], has_successor
        )
        yield rig


def state(rig, name="m"):
    found = rig.placement.states()[name]
    return found.phase, found.serving_generation


async def tried(rig, file, **fields):
    rig.declare(file, **fields)
    while any(state.phase is Phase.LOADING for state in rig.placement.states().values()):
        rig.reconciler.changed.clear()
        await rig.reconciler.changed.wait()
    return state(rig, fields.get("name", "m"))


async def test_the_old_generation_serves_while_a_failing_one_is_retried(rig, tmp_path):
    assert await tried(rig, "good.onnx") == (Phase.READY, 1)
    assert await tried(rig, "late.onnx", generation=2) == (Phase.FAILED, 1)
    assert "late.onnx" in rig.placement.states()["m"].message
    (tmp_path / "good.onnx").rename(tmp_path / "late.onnx")
    await until(lambda: state(rig) == (Phase.READY, 2))


async def test_a_model_does_not_answer_for_another_that_has_taken_its_name(rig):
    await tried(rig, "good.onnx")
    assert await tried(rig, "absent.onnx", uid="second") == (Phase.FAILED, 0)
    assert "m" not in rig.registry


async def test_a_model_that_no_longer_selects_the_node_stays_until_a_peer_has_it(rig):
    await tried(rig, "good.onnx")
    assert await tried(rig, "good.onnx", generation=2, selector={"a": "b"}) == (Phase.LEAVING, 1)
    assert "m" in rig.registry
    rig.successor.set()
    await until(lambda: "m" not in rig.registry)
    assert rig.placement.states() == {}


async def test_an_npumodel_neither_replaces_nor_unloads_the_daemons_own_model(rig):
    own = rig.registry.find("own", "")
    assert await tried(rig, "good.onnx", name="own") == (Phase.FAILED, 0)
    await tried(rig, "good.onnx")
    rig.placement.update({}, {})
    await until(lambda: "m" not in rig.registry)
    assert rig.registry.find("own", "") is own
