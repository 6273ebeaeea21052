"""Queueing, batching and draining, on one cluster."""

import asyncio
import threading

import numpy as np
import pytest

from npu.errors import InputError
from serving.errors import QueueFullError, QueueTimeoutError, ShuttingDownError
from tests.support.serving import models
from tests.support.serving.configs import PATIENT
from tests.support.serving.models import TABLE
from tests.support.serving.rig import put_model, running_server

pytestmark = pytest.mark.anyio

IDS = {"ids": np.array([1, 2])}
UNBATCHED = "max_batch_size: 1"


@pytest.fixture
def root(tmp_path):
    put_model(tmp_path, "lookup", models.lookup())
    return tmp_path


def lookups(rig, count):
    return rig.start(*(rig.infer("lookup", IDS) for _ in range(count)))


async def assert_answered(tasks):
    for outputs in await asyncio.gather(*tasks):
        np.testing.assert_array_equal(outputs["rows"], TABLE[IDS["ids"]])


@pytest.mark.parametrize(
    ("limits", "room"),
    [({"requests": 3}, 3), ({"input_bytes": 32}, 2), ({"input_bytes": 1}, 1)],
    ids=["requests", "bytes", "an empty queue takes any size"],
)
async def test_a_full_queue_refuses_the_excess_and_then_recovers(root, limits, room):
    async with running_server(root, **limits) as rig:
        accepted = await lookups(rig, room)
        assert rig.metric("stc_serving_queued_requests", "lookup") == room
        with pytest.raises(QueueFullError):
            await rig.infer("lookup", IDS)
        with pytest.raises(InputError):
            await rig.infer("lookup", {"ids": np.array([1.0])})
        await assert_answered(accepted)
        await assert_answered(await lookups(rig, room))
        assert rig.metric("stc_serving_queued_requests", "lookup") == 0
        assert rig.metric("stc_serving_requests_total", "lookup", outcome="queue_full") == 1
        assert rig.metric("nv_inference_request_failure", "lookup", reason="REJECTED") == 1
        assert rig.metric("nv_inference_count", "lookup") == 4 * room


async def test_cancelled_requests_that_wait_never_run(root):
    async with running_server(root) as rig:
        for task in await lookups(rig, 6):
            task.cancel()
        await assert_answered([rig.infer("lookup", IDS)])
        assert rig.metric("stc_serving_requests_total", "lookup", outcome="cancelled") == 6
        assert rig.batches("lookup") == {2: 1}


async def test_a_request_that_outwaits_its_timeout_never_runs(root):
    put_model(root, "patient", models.lookup(), config=PATIENT)
    async with running_server(root) as rig:
        with pytest.raises(QueueTimeoutError):
            await rig.infer("patient", IDS, timeout_s=0.01)
        assert rig.batches("patient") == {}


async def test_draining_answers_what_was_accepted_and_refuses_the_rest(root):
    async with running_server(root) as rig:
        accepted = await lookups(rig, 12)
        (draining,) = await rig.start(rig.local.drain())
        assert not rig.local.ready
        assert rig.metric("stc_serving_model_ready", "lookup") == 0
        with pytest.raises(ShuttingDownError):
            await rig.infer("lookup", IDS)
        await draining
        assert all(task.done() for task in accepted)
        await assert_answered(accepted)


async def test_each_caller_in_a_batch_gets_its_own_rows_and_outputs(tmp_path):
    put_model(tmp_path, "m", models.arithmetic())
    feeds = [np.full((rows, 3), number, np.float32) for number, rows in enumerate([1, 2, 2, 1, 2])]
    wanted = [{}, {"sum": 0}, {"product": 0, "sum": 0}, {}, {"product": 0}]
    async with running_server(tmp_path) as rig:
        pairs = zip(feeds, wanted, strict=True)
        tasks = await rig.start(*(rig.infer("m", {"a": x, "b": x}, outputs=o) for x, o in pairs))
        for x, names, outputs in zip(feeds, wanted, await asyncio.gather(*tasks), strict=True):
            expected = {"sum": x + x, "product": x * x}
            assert list(outputs) == list(names or expected)
            for name, tensor in outputs.items():
                np.testing.assert_array_equal(tensor, expected[name], strict=True)
        assert rig.batches("m") == {8: 1}


async def test_one_bad_request_does_not_fail_its_batch_mates(tmp_path):
    put_model(tmp_path, "m", models.lookup(), config=PATIENT)
    async with running_server(tmp_path) as rig:
        requests = (rig.infer("m", {"ids": np.array([index])}) for index in (0, 99, 2, 3))
        results = await asyncio.gather(*requests, return_exceptions=True)
    assert "index 99 is out of range" in str(results.pop(1))
    np.testing.assert_array_equal([each["rows"][0] for each in results], TABLE[[0, 2, 3]])


async def test_only_requests_of_one_shape_are_joined_once_that_batch_is_compiled(tmp_path):
    put_model(tmp_path, "m", models.model("m (float[n,k] x) => (float[n,k] y) { y = Neg (x) }"))
    feeds = [np.full((1, 2 + number % 2), number, np.float32) for number in range(9)]
    async with running_server(tmp_path) as rig, asyncio.timeout(60):
        while max(rig.batches("m"), default=1) == 1:
            results = await asyncio.gather(*(rig.infer("m", {"x": x}) for x in feeds))
            assert [each["y"].tolist() for each in results] == [(-x).tolist() for x in feeds]


async def test_a_model_that_mixes_rows_is_never_batched(tmp_path, caplog):
    graph = "m (float[n,1] x) => (float[n,1] y) { y = Softmax <axis=0> (x) }"
    put_model(tmp_path, "m", models.model(graph), config=PATIENT)
    async with running_server(tmp_path) as rig:
        feeds = {"x": np.ones((1, 1), np.float32)}
        results = await asyncio.gather(*(rig.infer("m", feeds) for _ in range(5)))
        assert [each["y"].item() for each in results] == [1] * 5
        assert rig.local.loaded("m", "").interface.batching is None
    assert "is not batched" in caplog.text


async def test_a_higher_priority_goes_first(tmp_path):
    put_model(tmp_path, "m", models.lookup(), config=UNBATCHED)
    async with running_server(tmp_path) as rig:
        feeds = {"ids": np.array([1])}
        await asyncio.gather(*(rig.infer("m", feeds, tag=p, priority=p) for p in (7, 0, 3, 1, 2)))
        assert rig.answered == [1, 2, 3, 7, 0]


async def test_a_stream_of_high_priorities_does_not_starve_the_default(tmp_path):
    put_model(tmp_path, "m", models.lookup(), config=UNBATCHED)
    async with running_server(tmp_path) as rig:
        feeds, priorities = {"ids": np.array([1])}, [0, 0] + [1] * 20
        await asyncio.gather(*(rig.infer("m", feeds, tag=p, priority=p) for p in priorities))
        assert rig.answered[:10] == [1, 1, 1, 1, 0] * 2


async def test_a_models_queue_policy_cannot_raise_the_operators_limits(tmp_path):
    policy = "default_queue_policy { max_queue_size: 99 default_timeout_microseconds: 3600000000 }"
    put_model(tmp_path, "lookup", models.lookup(), config=PATIENT.replace("}", policy + "}"))
    async with running_server(tmp_path, requests=1, timeout_s=0.01) as rig:
        outcomes = await asyncio.gather(*await lookups(rig, 2), return_exceptions=True)
    assert list(map(type, outcomes)) == [QueueTimeoutError, QueueFullError]


async def test_a_long_queue_does_not_starve_another_model(tmp_path):
    for name in ("busy", "quiet"):
        put_model(tmp_path, name, models.lookup(), config=UNBATCHED)
    async with running_server(tmp_path) as rig:
        names = ["busy"] * 30 + ["quiet"]
        await asyncio.gather(*(rig.infer(name, {"ids": np.array([1])}, tag=name) for name in names))
        assert rig.answered.index("quiet") == 1


@pytest.mark.usefixtures("scheduled")
async def test_compiling_a_new_shape_holds_up_no_other_request(root, monkeypatch):
    may_compile = threading.Event()
    async with running_server(root) as rig:
        model = rig.registry.find("lookup", "").model
        prepare = model.prepare
        monkeypatch.setattr(model, "prepare", lambda x: may_compile.wait(60) and prepare(x))
        (cold,) = await rig.start(rig.infer("lookup", {"ids": np.zeros(13, np.int64)}))
        await assert_answered(await lookups(rig, 3))
        assert not cold.done()
        may_compile.set()
        assert (await cold)["rows"].shape == (13, 4)
