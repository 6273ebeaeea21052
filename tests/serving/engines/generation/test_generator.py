"""The generation engine, among callers who leave, other models, reloads and faults."""

import asyncio
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from npu.errors import CardFaultError, DeviceMemoryError, InputError, ModelError, RunCancelledError
from npu.hardware.faults.injection import HealthPolicy, reset_card, write_policy
from npu.hardware.spec import MIB, STCP920
from serving.api.text.choices import generate_all
from serving.engines.generation import token_stream
from serving.errors import QueueFullError, QueueTimeoutError, ShuttingDownError
from serving.models.model_control import ControlMode
from tests.support.serving import models
from tests.support.serving.generating import Caller, Steps, put_language_model, request
from tests.support.serving.rig import put_model, running_server, until
from tests.support.small_ddr import kill, reserved_bytes, rows, tower

pytestmark = pytest.mark.anyio

LONG = request(max_tokens=200)


@pytest.fixture
def steps(monkeypatch):
    yield (gate := Steps(monkeypatch))
    gate.open()


@pytest.fixture
def root(tmp_path):
    put_language_model(tmp_path, "lm")
    return tmp_path


def metric(rig, name, **labels):
    return rig.metric(f"stc_serving_{name}", "lm", **labels)


async def test_callers_together_get_what_each_gets_alone_and_nothing_compiles(root):
    random = np.random.default_rng(0)
    asked = [request(*random.integers(1, 100, 3).tolist(), seed=n) for n in range(8)]
    async with running_server(root, clusters=2) as rig:
        compiled = metric(rig, "compilations_total")
        together = await asyncio.gather(*(Caller(rig, "lm", each) for each in asked))
        assert metric(rig, "batch_rows_sum") > 2 * metric(rig, "batch_rows_count")
        assert together == [await Caller(rig, "lm", each) for each in asked]
        assert list(map(len, together)) == [each.sampling.max_tokens for each in asked]
        assert metric(rig, "compilations_total") == compiled > 0
        assert metric(rig, "generated_tokens_total") == 2 * sum(map(len, together))
        assert metric(rig, "prompt_tokens_total") == 2 * sum(len(x.prompt) for x in asked)
        assert metric(rig, "cached_prompt_tokens_total") > 0
        assert metric(rig, "finished_sequences_total", reason="length") == 16
        assert metric(rig, "sequence_queue_host_seconds_count") == 16
        assert metric(rig, "inter_token_host_seconds_count") == 2 * sum(map(len, together)) - 16
        with pytest.raises(InputError, match="is a language model"):
            await rig.infer("lm", {"tokens": np.zeros((1, 1), np.int32)})


async def test_tokens_arrive_during_the_next_step_and_a_caller_who_leaves_frees_all(root, steps):
    async with running_server(root) as rig:
        caller = Caller(rig, "lm", LONG)
        await steps.hold_after(3)
        await until(lambda: len(caller.tokens) == 3)
        assert metric(rig, "kv_cache_usage_ratio") > 0
        caller.task.cancel()
        await asyncio.wait([caller.task])
        assert metric(rig, "kv_cache_usage_ratio") == metric(rig, "running_sequences") == 0
        assert metric(rig, "finished_sequences_total", reason="abort") == 1
        steps.open()
        assert (await Caller(rig, "lm", request(max_tokens=3))) == caller.tokens
        assert len(steps.npc_clusters) == 4 + 3


async def test_a_caller_who_does_not_read_is_cut_off_and_holds_up_nobody(root, monkeypatch):
    monkeypatch.setattr(token_stream, "MAX_UNREAD_BYTES", 100_000)
    async with running_server(root) as rig:
        idle = Caller(rig, "lm", request(max_tokens=200, logprobs=20))
        idle.may_read.clear()
        whole = await Caller(rig, "lm", request(max_tokens=200, logprobs=20))
        assert metric(rig, "running_sequences") == 0
        idle.may_read.set()
        with pytest.raises(RunCancelledError, match="tokens unread"):
            await idle
        assert 1 < len(idle.tokens) < 60
        assert idle.tokens == whole[: len(idle.tokens)]


async def test_the_queue_has_a_limit_and_a_timeout_which_spare_running_sequences(tmp_path, steps):
    put_language_model(tmp_path, "lm", kv_cache_tokens=64)
    async with running_server(tmp_path, requests=1, timeout_s=0.05) as rig:
        running = Caller(rig, "lm", request(40))
        await steps.hold_after(1)
        waiting, refused = (Caller(rig, "lm", request(40, first=n)) for n in (50, 60))
        with pytest.raises(QueueFullError):
            await refused
        with pytest.raises(QueueTimeoutError, match=r"0\.05 s"):
            await waiting
        with pytest.raises(InputError, match="maximum context length is 64"):
            await Caller(rig, "lm", request(60))
        steps.open()
        assert len(await running) == 12
        assert metric(rig, "queued_requests") == 0


async def test_a_call_is_not_refused_or_timed_out_for_waiting_on_its_own_choices(tmp_path, steps):
    put_language_model(tmp_path, "lm", kv_cache_tokens=64)
    async with running_server(tmp_path, requests=4, timeout_s=0.05) as rig:
        generator, counts = rig.registry.find("lm", "").generator, [0] * 6

        async def count(index, delta):
            counts[index] += len(delta.tokens)

        choices = [request(40, first=n) for n in range(6)]
        call = asyncio.create_task(generate_all(generator, choices, count))
        await steps.hold_after(1)
        with pytest.raises(QueueFullError):
            await generate_all(generator, choices, count)
        assert metric(rig, "finished_sequences_total", reason="abort") == 0
        await steps.hold_after(24)
        with pytest.raises(QueueTimeoutError):  # So the choices ahead of it have waited as long.
            await generate_all(generator, choices, count)
        steps.open()
        await call
        assert counts == [12] * 6


async def test_sequences_that_outgrow_the_cache_take_turns_and_lose_nothing(tmp_path):
    put_language_model(tmp_path, "lm", kv_cache_tokens=128)
    asked = [request(5, 100, first=n) for n in (10, 20, 30)]
    async with running_server(tmp_path) as rig:
        together = await asyncio.gather(*(Caller(rig, "lm", each) for each in asked))
        assert metric(rig, "preemptions_total") > 0
        assert together == [await Caller(rig, "lm", each) for each in asked]


@pytest.mark.parametrize("clusters", [1, 2])
async def test_another_model_gets_its_turn_in_the_middle_of_a_stream(root, steps, clusters):
    put_model(root, "lookup", models.lookup())
    async with running_server(root, clusters=clusters) as rig:
        caller = Caller(rig, "lm", LONG)
        await steps.hold_after(3)
        (other,) = await rig.start(rig.infer("lookup", {"ids": np.array([1])}))
        if clusters == 1:
            await steps.hold_after(2)
        await other
        assert len(caller.tokens) <= 5
        steps.open()
        assert len(await caller) == 200


async def test_streams_outlive_npc_clusters_which_are_used_again_once_reset(root, steps, use_card):
    node = use_card(STCP920)
    write_policy(node, HealthPolicy(hold_s=0))
    asked = [request(40, 30), request(5, 30, temperature=1, seed=7)]
    async with running_server(root, clusters=2) as rig:
        expected = [await Caller(rig, "lm", each) for each in asked]
        blocks = metric(rig, "kv_cache_blocks")
        callers = [Caller(rig, "lm", each) for each in asked]
        await steps.hold_after(8)
        kill(node, 0)
        await steps.hold_after(8)
        assert steps.npc_clusters[-1] == 1
        assert metric(rig, "kv_cache_blocks") == blocks / 2
        reset_card(node, 0)
        await until(lambda: metric(rig, "kv_cache_blocks") == blocks)
        kill(node, 1)
        steps.open()
        assert await asyncio.gather(*callers) == expected
        assert (steps.npc_clusters[-1], metric(rig, "failovers_total")) == (0, 4)

        last = Caller(rig, "lm", asked[0])
        await steps.hold_after(3)
        kill(node, 0)
        steps.open()
        for caller in (last, Caller(rig, "lm", asked[0])):
            with pytest.raises(CardFaultError):
                await caller
        assert last.tokens == expected[0][:3]


async def test_amid_random_departures_and_faults_every_stream_is_right(tmp_path, steps, use_card):
    write_policy(node := use_card(STCP920), HealthPolicy(hold_s=0, quarantine_failures=1000))
    put_language_model(tmp_path, "lm", kv_cache_tokens=192)
    random = Random(0)
    asked = [request(n, 60, temperature=1, seed=n) for n in (1, 31, 33, 70, 100)]
    async with running_server(tmp_path, clusters=3) as rig:
        expected, callers = [await Caller(rig, "lm", each) for each in asked], []
        for _ in range(60):
            number = random.randrange(len(asked))
            callers.append((Caller(rig, "lm", asked[number]), expected[number]))
            await steps.hold_after(random.randint(1, 8))
            if random.random() < 0.5:
                random.choice(callers)[0].task.cancel()
            if random.random() < 0.2:
                reset_card(node, 0)
                kill(node, random.randrange(3))
        steps.open()
        await asyncio.wait([caller.task for caller, _ in callers])
        for caller, tokens in callers:
            is_whole = not caller.task.cancelled() and await caller
            assert caller.tokens == (tokens if is_whole else tokens[: len(caller.tokens)])
        assert metric(rig, "failovers_total") > 0 < metric(rig, "preemptions_total")
        assert metric(rig, "kv_cache_usage_ratio") == metric(rig, "waiting_sequences") == 0


async def test_a_reload_and_an_unload_let_streams_finish_and_free_all(root, steps, use_card):
    node = use_card(STCP920)
    async with running_server(root, ControlMode.EXPLICIT) as rig:
        await rig.control.load("lm")
        expected = await Caller(rig, "lm", request())
        old = Caller(rig, "lm", request())
        await steps.hold_after(3)
        put_language_model(root, "lm", seed=1)
        served = rig.registry.find("lm", "")
        reload = asyncio.create_task(rig.control.load("lm"))
        await until(lambda: rig.registry.find("lm", "") is not served)
        new = Caller(rig, "lm", request())
        await until(lambda: metric(rig, "running_sequences") == 2)
        unload = asyncio.create_task(rig.control.unload("lm"))
        steps.open()
        assert await old == expected != await new
        assert len(new.tokens) == 12
        await asyncio.gather(reload, unload)
        await until(lambda: not any(reserved_bytes(node)))
        assert metric(rig, "running_sequences") is None


async def test_a_drain_waits_for_a_stream_until_its_deadline(root, steps):
    async with running_server(root) as rig:
        caller = Caller(rig, "lm", LONG)
        await steps.hold_after(3)
        drained = asyncio.create_task(rig.registry.drain())
        await steps.hold_after(3)
        assert not drained.done()
        rig.local.turn_unready(time_left_s=0)
        await rig.local.drain()
        with pytest.raises(ShuttingDownError):
            await caller
        assert len(caller.tokens) == 6
        steps.open()


async def test_a_model_is_evicted_for_a_cache_and_for_a_step(tmp_path, use_card):
    node = use_card(replace(STCP920, ddr_bytes=2 * MIB))
    put_language_model(tmp_path, "lm", kv_cache_tokens=2048)  # 1 MiB.
    put_language_model(tmp_path, "vast", kv_cache_tokens=2**30)
    put_model(tmp_path, "two", tower(2))
    put_model(tmp_path, "one", tower(1))
    async with running_server(tmp_path, ControlMode.ON_DEMAND) as rig:
        await rig.infer("two", rows(1))
        with pytest.raises(DeviceMemoryError, match="512 GiB needed for a KV cache"):
            await Caller(rig, "vast", request())
        assert "two" in rig.registry
        await Caller(rig, "lm", request())
        assert "two" not in rig.registry
        await rig.infer("one", rows(1))
        assert "lm" in rig.registry
        assert reserved_bytes(node)[0] > 1.5 * MIB
        assert len(await Caller(rig, "lm", request(240))) == 12
        assert "one" not in rig.registry


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("max_batch_size: 4", "a maximum batch size does not apply"),
        ("dynamic_batching { max_queue_delay_microseconds: 5 }", "delay does not apply"),
        ('parameters { key: "clusters" value { string_value: "2" } }', "split across NPC"),
        ('output { name: "logits" data_type: TYPE_FP32 dims: -1 }', 'no output "logits"'),
    ],
)
async def test_a_setting_for_other_models_is_refused(tmp_path, config, complaint):
    put_language_model(tmp_path, "lm", config=config)
    with pytest.raises(ModelError, match=complaint):
        async with running_server(tmp_path, clusters=2):
            pass


@pytest.mark.parametrize(
    "config",
    ['backend: "vllm"', 'parameters { key: "kv_cache_tokens" value { string_value: "9" } }'],
)
async def test_a_setting_for_language_models_is_refused_for_others(tmp_path, config):
    put_model(tmp_path, "lookup", models.lookup(), config=config)
    with pytest.raises(ModelError, match="only to a language model"):
        async with running_server(tmp_path):
            pass
