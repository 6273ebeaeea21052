"""Work stops when nobody wants it."""

import asyncio
import threading

import numpy as np
import pytest

from npu.cancellation import current_cancellation
from npu.errors import WorkerError
from npu.runtime.execution import flow
from serving.errors import QueueTimeoutError, ShuttingDownError
from serving.models import shared_loads
from serving.models.model_control import ControlMode
from tests.support.serving import models
from tests.support.serving.models import TABLE
from tests.support.serving.rig import put_model, running_server, until

pytestmark = pytest.mark.anyio

ENDLESS = {"x": np.ones(1, np.float32)}


def ids(count):
    return {"ids": np.zeros(count, np.int64)}


@pytest.fixture
def root(tmp_path, monkeypatch):
    put_model(tmp_path, "lookup", models.lookup())
    put_model(tmp_path, "spin", models.spin())
    monkeypatch.setattr(flow, "MAX_TRIPS", 2**63)
    return tmp_path


class Gate:
    """Holds each call to a worker until it is opened, or the call is cancelled."""

    def __init__(self):
        self.started = self.cancelled = 0
        self.is_open = threading.Event()

    def __call__(self):
        self.started += 1
        cancellation = current_cancellation()
        while not (self.is_open.wait(0.002) or cancellation.is_cancelled):
            pass
        self.cancelled += cancellation.is_cancelled
        cancellation.check()


async def test_a_run_whose_caller_has_left_gives_up_its_npc_cluster(root):
    async with running_server(root) as rig:
        (endless,) = await rig.start(rig.infer("spin", ENDLESS))
        await until(lambda: not rig.metric("stc_serving_queued_requests", "spin"))
        endless.cancel()
        np.testing.assert_array_equal((await rig.infer("lookup", ids(2)))["rows"], TABLE[[0, 0]])


async def test_a_batch_runs_on_while_one_of_its_callers_is_left(root, monkeypatch):
    async with running_server(root) as rig:
        model, gate = rig.registry.find("lookup", "").model, Gate()
        run = model.run
        monkeypatch.setattr(model, "is_quick", lambda *_: False)
        monkeypatch.setattr(model, "run", lambda *args, **named: gate() or run(*args, **named))
        leaving, staying = await rig.start(*(rig.infer("lookup", ids(1)) for _ in range(2)))
        await until(lambda: gate.started)
        leaving.cancel()
        await asyncio.wait([leaving])
        gate.is_open.set()
        np.testing.assert_array_equal((await staying)["rows"], TABLE[:1])
        assert rig.batches("lookup") == {2: 1}


@pytest.mark.usefixtures("scheduled")
async def test_a_compilation_ends_with_its_last_caller_and_the_smallest_is_next(root):
    async with running_server(root) as rig:
        rig.workers.before_call = gate = Gate()
        first, second, *others = await rig.start(
            *(rig.infer("lookup", ids(count), tag=count) for count in (900, 900, 50, 13))
        )
        await until(lambda: gate.started)
        first.cancel()
        await asyncio.wait([first])
        assert not gate.cancelled
        second.cancel()
        await until(lambda: gate.cancelled == 1 and gate.started == 2)
        gate.is_open.set()
        await asyncio.gather(*others)
        assert rig.answered == [13, 50]
        assert (await rig.infer("lookup", ids(900)))["rows"].shape == (900, 4)


@pytest.mark.usefixtures("scheduled")
async def test_the_default_timeout_ends_a_wait_for_the_compiler(root):
    async with running_server(root, timeout_s=0.05) as rig:
        rig.workers.before_call = gate = Gate()
        with pytest.raises(QueueTimeoutError, match=r"0\.05 s"):
            await rig.infer("lookup", ids(13), timeout_s=3600)
        await until(lambda: gate.cancelled == gate.started)


@pytest.mark.usefixtures("scheduled")
async def test_a_failed_worker_is_not_blamed_on_the_caller_or_remembered(root):
    def fail():
        raise WorkerError("a worker process was stuck")

    async with running_server(root) as rig:
        rig.workers.before_call = fail
        with pytest.raises(WorkerError):
            await rig.infer("lookup", ids(13))
        assert rig.metric("stc_serving_requests_total", "lookup", outcome="model_unavailable") == 1
        del rig.workers.before_call
        assert (await rig.infer("lookup", ids(13)))["rows"].shape == (13, 4)


@pytest.mark.usefixtures("scheduled")
async def test_a_batch_that_fails_to_compile_is_logged_once_and_ends_no_other(tmp_path, caplog):
    def fail():
        raise WorkerError("a worker process was stuck")

    async def send_pair(length):
        feeds = {"x": np.ones((1, length), np.float32)}
        await asyncio.gather(rig.infer("m", feeds), rig.infer("m", feeds))

    put_model(tmp_path, "m", models.model("m (float[n,k] x) => (float[n,k] y) { y = Neg (x) }"))
    async with running_server(tmp_path) as rig, asyncio.timeout(60):
        await rig.infer("m", {"x": np.ones((1, 2), np.float32)})
        rig.workers.before_call = fail
        while not caplog.records:
            await send_pair(2)
        for _ in range(20):
            await send_pair(2)
        del rig.workers.before_call
        while 2 not in rig.batches("m"):
            await send_pair(3)
    assert [each.getMessage() for each in caplog.records] == [
        'model "m": a batch could not be compiled: a worker process was stuck'
    ]


async def test_a_load_on_demand_ends_soon_after_its_last_caller(root, monkeypatch):
    async with running_server(root, ControlMode.ON_DEMAND) as rig:
        rig.workers.before_call = gate = Gate()
        (first,) = await rig.start(rig.infer("lookup", ids(1)))
        await until(lambda: gate.started)
        first.cancel()
        await asyncio.wait([first])
        monkeypatch.setattr(shared_loads, "GRACE_S", 0)
        (retry,) = await rig.start(rig.infer("lookup", ids(1)))
        retry.cancel()
        await until(lambda: gate.cancelled)
        assert gate.started == 1
        gate.is_open.set()
        assert (await rig.infer("lookup", ids(1)))["rows"].shape == (1, 4)


async def test_the_end_of_a_drain_fails_what_is_running_and_what_is_queued(root):
    async with running_server(root) as rig:
        tasks = await rig.start(*(rig.infer("spin", ENDLESS) for _ in range(3)))
        await until(lambda: rig.metric("stc_serving_queued_requests", "spin") == 2)
        rig.local.turn_unready(time_left_s=1.05)
        await rig.local.drain()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            assert isinstance(outcome, ShuttingDownError)


async def test_a_short_request_passes_the_long_ones_of_its_own_model(tmp_path, monkeypatch):
    monkeypatch.setattr("serving.engines.engine.usable_cores", lambda: 2)
    put_model(tmp_path, "lookup", models.lookup())
    async with running_server(tmp_path, clusters=4) as rig:
        model, gate = rig.registry.find("lookup", "").model, Gate()
        run = model.run

        def run_slowly_if_long(feeds, *arguments, **named):
            if len(feeds["ids"]) > 100:
                gate()
            return run(feeds, *arguments, **named)

        monkeypatch.setattr(model, "is_quick", lambda *_: False)
        monkeypatch.setattr(model, "run", run_slowly_if_long)
        long = await rig.start(*(rig.infer("lookup", ids(1000)) for _ in range(6)))
        await until(lambda: gate.started == 2)
        np.testing.assert_array_equal((await rig.infer("lookup", ids(1)))["rows"], TABLE[:1])
        assert gate.started == 2
        gate.is_open.set()
        await asyncio.gather(*long)
