"""Queueing and draining. Tasks that start together all arrive before the first one can end."""

import asyncio

import grpc
import numpy as np
import pytest
from prometheus_client import CollectorRegistry
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException

from npu.errors import InputError
from serving.core import Core
from serving.daemon import Settings, run_daemon
from serving.errors import QueueFullError, ShuttingDownError
from serving.metrics import Metrics
from serving.scheduler import QueueLimits
from tests.daemons import triton_inputs
from tests.serving.models import TABLE

CLUSTERS = 4
IDS = np.array([1, 2])


class Rig:
    """A core that serves the lookup model, with no transport."""

    def __init__(self, model, **limits):
        self.registry = CollectorRegistry()
        self.core = Core({"lookup": model}, Metrics(self.registry), QueueLimits(**limits))

    async def infer(self, ids=IDS):
        with self.core.request("lookup", "") as model:
            return await model.scheduler.run({"ids": ids}, None)

    async def start(self, count):
        tasks = [asyncio.create_task(self.infer()) for _ in range(count)]
        await asyncio.sleep(0)
        return tasks

    def metric(self, name, **labels):
        labels |= {"model": "lookup", "version": "1"}
        return self.registry.get_sample_value(f"stc_serving_{name}", labels)


async def assert_answered(tasks):
    for outputs in await asyncio.gather(*tasks):
        np.testing.assert_array_equal(outputs["rows"], TABLE[IDS])


@pytest.mark.parametrize(
    ("limits", "room"),
    [({"requests": 3}, 3), ({"input_bytes": 2 * IDS.nbytes}, 2), ({"input_bytes": 1}, 1)],
    ids=["requests", "bytes", "an empty queue takes any size"],
)
def test_a_full_queue_refuses_the_excess_and_then_recovers(lookup, limits, room):
    async def scenario():
        rig = Rig(lookup, **limits)
        accepted = await rig.start(CLUSTERS + room)
        assert rig.metric("queued_requests") == room
        with pytest.raises(QueueFullError):
            await rig.infer()
        await assert_answered(accepted)
        await assert_answered(await rig.start(CLUSTERS + room))
        assert rig.metric("queued_requests") == 0
        assert rig.metric("requests_total", outcome="queue_full") == 1

    asyncio.run(scenario())


def test_a_wrong_input_is_refused_before_it_queues(lookup):
    rig = Rig(lookup, requests=0)
    with pytest.raises(InputError):
        asyncio.run(rig.infer(IDS.astype(np.int32)))


def test_cancelled_requests_free_their_place_and_waiting_ones_never_run(lookup):
    async def scenario():
        rig = Rig(lookup)
        for task in await rig.start(CLUSTERS + 5):
            task.cancel()
        await assert_answered([rig.infer()])
        await rig.core.drain()
        assert rig.metric("queued_requests") == 0
        assert rig.metric("requests_total", outcome="cancelled") == CLUSTERS + 5
        assert rig.metric("request_host_seconds_count", stage="compute") == CLUSTERS + 1

    asyncio.run(scenario())


def test_draining_answers_what_was_accepted_and_refuses_the_rest(lookup):
    async def scenario():
        rig = Rig(lookup)
        accepted = await rig.start(3 * CLUSTERS)
        draining = asyncio.create_task(rig.core.drain())
        await asyncio.sleep(0)
        assert not rig.core.ready
        assert not rig.core.model_ready("lookup", "")
        assert rig.metric("model_ready") == 0
        with pytest.raises(ShuttingDownError):
            await rig.infer()
        await draining
        assert all(task.done() for task in accepted)
        await assert_answered(accepted)

    asyncio.run(scenario())


def test_a_full_queue_is_a_status_that_clients_retry(lookup):
    async def scenario():
        settings = Settings(queue_limits=QueueLimits(requests=0))
        async with (
            run_daemon({"lookup": lookup}, settings, CollectorRegistry()) as endpoints,
            InferenceServerClient(str(endpoints.grpc)) as client,
        ):
            await client.infer("lookup", triton_inputs({"ids": IDS}))

    with pytest.raises(InferenceServerException, match="queue is full") as refusal:
        asyncio.run(scenario())
    assert refusal.value.status() == str(grpc.StatusCode.UNAVAILABLE)
