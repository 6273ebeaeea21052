import asyncio
import os
import threading
from contextlib import closing

import pytest

from npu.cancellation import on_cancel
from npu.errors import CardFaultError, InputError
from npu.hardware.access.holder import held_clusters
from serving.engines.queue import QueueLimits
from serving.engines.scheduler import Scheduler
from serving.engines.unbatched.calls import CallEngine
from serving.errors import QueueFullError, QueueTimeoutError

pytestmark = pytest.mark.anyio


@pytest.fixture
async def start():
    with closing(Scheduler(held_clusters(os.environ)[:1])) as scheduler:

        def start(**limits):
            scheduler.add(engine := CallEngine(QueueLimits(**limits), scheduler.wake))
            return engine, scheduler.npc_clusters[0]

        yield start


async def occupy(engine):
    """A task whose call holds the NPC cluster until it is cancelled."""
    started, cancelled = threading.Event(), threading.Event()

    def hold(_):
        with on_cancel(cancelled.set):
            started.set()
            cancelled.wait()

    task = asyncio.create_task(engine.call(hold))
    await asyncio.to_thread(started.wait)
    return task


async def test_a_call_gets_its_lease_and_after_a_fault_any_npc_cluster(start):
    engine, npc_cluster = start()

    def fail(error, at):
        if at:
            raise error
        return "elsewhere"

    assert await engine.call(lambda at: at) is npc_cluster
    assert await engine.call(lambda at: fail(CardFaultError(), at)) == "elsewhere"
    with pytest.raises(InputError):
        await engine.call(lambda at: fail(InputError(), at))


async def test_the_queue_is_bounded_and_cancelling_frees_the_lease(start):
    engine, _ = start(requests=1)
    running = await occupy(engine)
    waiting = asyncio.create_task(engine.call(lambda _: 7))
    await asyncio.sleep(0)
    with pytest.raises(QueueFullError):
        await engine.call(lambda _: 8)
    running.cancel()
    assert await waiting == 7


async def test_a_call_times_out_only_while_it_waits(start):
    patient, _ = start()
    engine, _ = start(timeout_s=0.01)
    running = await occupy(patient)
    with pytest.raises(QueueTimeoutError):
        await engine.call(lambda _: 7)
    assert engine.queued == 0
    running.cancel()
