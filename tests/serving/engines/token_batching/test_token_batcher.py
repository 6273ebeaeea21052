"""The engine that batches by tokens, on a real scheduler and card."""

import asyncio
import os
import threading
from contextlib import asynccontextmanager

import numpy as np
import pytest

from npu.cancellation import current_cancellation
from npu.errors import InputError
from npu.hardware.access.holder import held_clusters
from npu.hardware.spec import STCP920
from npu.tasks.text.head import EncoderSettings
from npu.tasks.text.packing import GROUPS
from serving.engines.queue import QueueLimits
from serving.engines.scheduler import Scheduler
from serving.engines.token_batching.token_batcher import (
    STEP_TOKENS,
    TokenBatcher,
    TokenBatcherHooks,
)
from serving.errors import QueueFullError, QueueTimeoutError, ShuttingDownError
from tests.support.encoders import VOCABULARY, random_texts, text_encoder, tiny_encoder
from tests.support.serving.rig import until
from tests.support.small_ddr import have_run, kill

pytestmark = pytest.mark.anyio

MEAN = EncoderSettings("states", ("mean",))


@pytest.fixture(scope="module")
def encoder():
    return text_encoder(tiny_encoder(), MEAN)


class Rig:
    """`steps` has the lengths of each run's texts. A run waits while `open` is clear."""

    def __init__(self, encoder, scheduler, limits, monkeypatch):
        self.steps, self.runs, self.tokens, self.cancellations = [], [], [], []
        self.open, self.before_run, self._encode = threading.Event(), lambda: None, encoder.encode
        self.open.set()
        monkeypatch.setattr(encoder, "encode", self._observed)
        hooks = TokenBatcherHooks(
            scheduler.wake, None, self.runs.append, lambda *_: None, self.tokens.append
        )
        self.engine = TokenBatcher(encoder, limits, hooks)

    def _observed(self, texts, *arguments):
        self.cancellations.append(current_cancellation())
        self.steps.append([len(text.ids) for text in texts])
        self.open.wait()
        self.before_run()
        return self._encode(texts, *arguments)

    def ask(self, texts):
        ids, type_ids = [x.ids for x in texts], [x.type_ids for x in texts]
        return asyncio.create_task(self.engine.encode(ids, type_ids))

    async def occupy(self, texts):
        self.open.clear()
        task = self.ask(texts)
        await until(lambda: self.steps)
        return task

    def check(self, rows, texts):
        np.testing.assert_allclose(rows, [self._encode([x])[0] for x in texts], atol=1e-5)


@pytest.fixture
def running(monkeypatch):
    @asynccontextmanager
    async def run(encoder, **limits):
        scheduler = Scheduler(held_clusters(os.environ)[:1])
        rig = Rig(encoder, scheduler, QueueLimits(**limits), monkeypatch)
        scheduler.add(rig.engine)
        try:
            yield rig
        finally:
            rig.open.set()
            await scheduler.remove(rig.engine)
            scheduler.close()

    return run


async def test_callers_share_steps_within_the_budget_and_get_their_own_rows(encoder, running):
    rng = np.random.default_rng(0)
    requests = [random_texts(rng.integers(1, 120, rng.integers(1, 9)), n) for n in range(12)]
    requests.append(random_texts([STEP_TOKENS + 50]))
    async with running(encoder) as rig:
        answers = await asyncio.gather(*map(rig.ask, requests))
    for rows, texts in zip(answers, requests, strict=True):
        rig.check(rows, texts)
    assert all(sum(x) <= STEP_TOKENS or len(x) == 1 for x in rig.steps)
    assert all(len(set(x)) <= GROUPS for x in rig.steps)
    assert rig.steps[0][:3] == [max(len(x.ids) for x in texts) for texts in requests[:3]]
    assert [run.rows for run in rig.runs] == list(map(len, rig.steps))
    assert sum(rig.tokens) == sum(len(x.ids) for texts in requests for x in texts)


async def test_a_single_text_is_in_the_step_after_it_arrives(encoder, running):
    many = random_texts([32] * 2048)
    async with running(encoder) as rig:
        large, small = await rig.occupy(many), rig.ask(random_texts([5]))
        await until(lambda: rig.engine.queued == 2)
        rig.open.set()
        await asyncio.gather(large, small)
    assert rig.steps[0] == [32] * (STEP_TOKENS // 32)
    assert 5 in rig.steps[1]


async def test_a_bad_text_fails_only_its_own_request(encoder, running):
    good, (bad,) = random_texts([4, 9]), random_texts([4])
    async with running(encoder) as rig:
        tasks = rig.ask(good), rig.ask([bad._replace(ids=[1, 2, 3, VOCABULARY])])
        rows, error = await asyncio.gather(*tasks, return_exceptions=True)
    assert sorted(rig.steps[0]) == [4, 4, 9]
    assert isinstance(error, InputError)
    rig.check(rows, good)


async def test_cancelling_stops_a_step_only_when_nobody_waits_for_it(encoder, running):
    async with running(encoder) as rig:
        other = rig.ask(random_texts([3]))
        large = await rig.occupy(random_texts([100] * 50))
        for task, is_last in (large, False), (other, True):
            task.cancel()
            await asyncio.wait([task])
            assert rig.cancellations[0].is_cancelled == is_last
        assert not rig.engine.queued
    assert len(rig.steps) == 1
    assert not rig.runs


async def test_the_queue_is_bounded_and_only_an_unstarted_request_times_out(encoder, running):
    texts = random_texts([400] * 3)
    async with running(encoder, requests=2, timeout_s=0.05) as rig:
        started, late, refused = await rig.occupy(texts), rig.ask(texts), rig.ask(texts)
        with pytest.raises(QueueFullError):
            await refused
        with pytest.raises(QueueTimeoutError):
            await late
        rig.open.set()
        rig.check(await started, texts)


async def test_the_answers_count_against_the_queue_s_bytes(encoder, running):
    texts = random_texts([1] * 1000)
    async with running(encoder, input_bytes=2 * len(texts) * encoder.width * 4) as rig:
        first, second = await asyncio.gather(rig.ask(texts), rig.ask(texts), return_exceptions=True)
    assert len(first) == len(texts)
    assert isinstance(second, QueueFullError)


async def test_abort_fails_running_and_waiting_requests(encoder, running):
    async with running(encoder) as rig:
        tasks = await rig.occupy(random_texts([3])), rig.ask(random_texts([4]))
        await until(lambda: rig.engine.queued)
        rig.engine.abort(error := ShuttingDownError("stopping"))
        assert await asyncio.gather(*tasks, return_exceptions=True) == [error, error]


async def test_a_step_whose_npc_cluster_dies_runs_on_another(use_card, running):
    node, texts = use_card(STCP920), random_texts([3, 8, 20])
    async with running(text_encoder(tiny_encoder(), MEAN)) as rig:
        rig.before_run = lambda: kill(node, 0)
        rows = await rig.ask(texts)
    assert have_run(node) == [False, True, False, False]
    rig.check(rows, texts)
