"""The engine for long jobs, with the real scheduler."""

import asyncio
import os
import threading
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace

import pytest

from npu.errors import CardFaultError, DeviceFullError
from npu.hardware.access.holder import held_clusters
from serving.engines.queue import QueueLimits
from serving.engines.scheduler import Scheduler
from serving.engines.unbatched import resumable
from serving.engines.unbatched.resumable import MAX_JOBS_PER_NPC_CLUSTER, ResumableEngine
from serving.errors import QueueFullError, QueueTimeoutError
from tests.support.serving.rig import until

pytestmark = pytest.mark.anyio


@contextmanager
def engine_on(count, **limits):
    with closing(Scheduler(held_clusters(os.environ)[:count])) as scheduler:
        engine = ResumableEngine(scheduler.npc_clusters, QueueLimits(**limits), scheduler.wake)
        scheduler.add(engine)
        yield engine


async def test_jobs_take_turns_and_the_rest_wait_within_the_limits():
    running = []

    def endless(_):
        running.append(token := object())
        try:
            while True:
                yield
        finally:
            running.remove(token)

    with engine_on(1, requests=1, timeout_s=0.5) as engine:
        tasks = []
        for _ in range(MAX_JOBS_PER_NPC_CLUSTER):
            tasks.append(asyncio.create_task(engine.run(endless, 0)))
            await until(lambda: len(running) == len(tasks))
        errors = await asyncio.gather(
            *(engine.run(endless, 0) for _ in "ab"), return_exceptions=True
        )
        assert list(map(type, errors)) == [QueueTimeoutError, QueueFullError]
        assert all(each.cancel() for each in tasks)
        await until(lambda: not (running or engine.has_work))


async def test_a_turn_is_a_time_slice_and_not_one_token(monkeypatch):
    done = []
    clock = SimpleNamespace(monotonic_ns=lambda: len(done) * resumable.TIME_SLICE_NS // 4)
    monkeypatch.setattr(resumable, "time", clock)

    def tokens(name, _):
        for _ in range(10):
            done.append(name)
            yield

    with engine_on(1) as engine:
        await asyncio.gather(*(engine.run(partial(tokens, name), 0) for name in "ab"))
    assert "".join(done) == "aaaabbbbaaaabbbbaabb"


async def test_a_job_whose_caller_has_left_does_not_use_up_its_slice(monkeypatch):
    monkeypatch.setattr(resumable, "TIME_SLICE_NS", 10**18)
    started, has_left, went_on = threading.Event(), threading.Event(), []

    def tokens(_):
        started.set()
        has_left.wait()
        yield
        went_on.append(True)

    with engine_on(1) as engine:
        task = asyncio.create_task(engine.run(tokens, 0))
        await until(started.is_set)
        task.cancel()
        await asyncio.wait([task])
        has_left.set()
        await until(lambda: not engine.has_work)
    assert not went_on


@pytest.mark.parametrize("error", [CardFaultError, DeviceFullError])
async def test_a_job_fails_once_it_has_tried_every_npc_cluster(error):
    tried = []

    def failing(npc_cluster):
        tried.append(npc_cluster)
        yield
        raise error("no")

    with engine_on(3) as engine, pytest.raises(error):
        await engine.run(failing, 0)
    assert tried == list(held_clusters(os.environ)[:3])


async def test_a_job_that_finds_ddr_full_waits_for_another_to_end(monkeypatch):
    monkeypatch.setattr(resumable, "TIME_SLICE_NS", 0)
    ddr = threading.Lock()

    def hungry(_):
        if not ddr.acquire(blocking=False):
            raise DeviceFullError("full")
        yield from [None] * 20
        ddr.release()
        return "done"

    with engine_on(2) as engine:
        finished = await asyncio.gather(*(engine.run(hungry, 0) for _ in range(9)))
    assert [each.result for each in finished] == ["done"] * 9
