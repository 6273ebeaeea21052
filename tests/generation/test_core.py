"""The engine's core: batching, prefill, prefix reuse, admission, preemption and failures."""

import json
import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from npu.errors import (
    CardFaultError,
    DeviceError,
    DeviceFullError,
    HostMemoryFullError,
    InputError,
    ModelError,
    PromptTooLongError,
)
from npu.generation.core import GenerationCore
from npu.generation.requests import GenerationRequest, Sampling
from npu.generation.scheduling import batch, step
from npu.hardware.access.holder import held_clusters
from npu.hardware.faults.injection import reset_card
from npu.hardware.spec import MIB, STCP920
from npu.memory_budget import MemoryBudget
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.loading.models import open_model
from npu.runtime.programs.cache import make_program
from tests.support.checkpoints import EOS, VOCABULARY, logits_of, write_checkpoint
from tests.support.generation_cores import (
    CONTEXT,
    Caller,
    drain,
    finished,
    new_core,
    one_step,
    prompt,
    request,
    tiny_model,
)
from tests.support.small_ddr import have_run, kill, reserved_bytes


@pytest.fixture
def core():
    return new_core(cache_tokens=2 * CONTEXT)


@pytest.fixture
def node(use_card):
    return use_card(STCP920)


def shapes(steps):
    return [(len(each.sequences), each.length) for each in steps]


def alone(request):
    return finished(new_core(cache_tokens=CONTEXT), request).tokens


def all_logits(core, tokens):
    return logits_of(core._model, core.decoder, list(tokens), [len(tokens)]).astype(np.float64)


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def test_greedy_tokens_are_the_likeliest_of_one_pass_over_the_whole_text(core):
    caller = finished(core, request(prompt(300), 40))
    logits = all_logits(core, [*prompt(300), *caller.tokens[:-1]])
    assert caller.tokens == logits[299:].argmax(-1).tolist()
    assert caller.text == core.tokeniser.decode(caller.tokens)
    assert caller.finish_reason == "length"


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_logprobs_are_the_models_own_and_their_rows_are_bounded(max_tokens, monkeypatch):
    monkeypatch.setattr(batch, "MAX_LOGIT_BYTES", 30 * 4 * VOCABULARY)
    core = new_core(cache_tokens=CONTEXT)
    finished(core, request(prompt(100)))  # A cached prefix has no logits to give.
    settings = {"temperature": 3, "seed": 1, "logit_bias": {7: 5}}
    caller = Caller(
        core, request(prompt(100), max_tokens, logprobs=3, prompt_logprobs=3, **settings)
    )
    assert max(x.logit_count for each in drain(core) for x in each.chunks) == 30
    tokens = [*prompt(100), *caller.tokens]
    found = [x for each in caller.deltas for x in (*each.prompt_logprobs, *each.logprobs)]
    assert [each.token for each in found] == tokens[1:]
    assert (len(caller.tokens), caller.finish_reason) == (max_tokens, "length")
    for each, expected in zip(found, log_softmax(all_logits(core, tokens[:-1])), strict=True):
        assert each.logprob == pytest.approx(expected[each.token], abs=1e-4)
        assert [token for token, _ in each.top] == np.argsort(-expected)[:3].tolist()
        assert [x for _, x in each.top] == pytest.approx(np.sort(expected)[:-4:-1], abs=1e-4)


def test_each_reason_to_finish_is_reported(core):
    ends = partial(request, prompt(5), 9, logit_bias={EOS: 100})
    at_eos = finished(core, ends(ignore_eos=False))
    assert (at_eos.tokens, at_eos.text, at_eos.finish_reason) == ([EOS], "", "stop")
    late = finished(core, ends(ignore_eos=False, min_tokens=4))
    assert (late.tokens.index(EOS), late.finish_reason) == (4, "stop")
    assert finished(core, ends()).tokens == [EOS] * 9
    (letter,) = core.tokeniser.encode("z")
    stops = partial(request, prompt(5), 9, logit_bias={letter: 100}, stop=("zzz",))
    at_stop = finished(core, stops())
    assert (len(at_stop.tokens), at_stop.text, at_stop.finish_reason) == (3, "", "stop")
    assert finished(core, stops(min_tokens=5)).text == "zzz"
    filled = finished(core, request(prompt(CONTEXT - 3), None))
    assert (len(filled.tokens), filled.finish_reason) == (3, "length")


def test_the_models_generation_config_gives_the_defaults(core):
    config = {"top_k": 1, "max_new_tokens": 6, "eos_token_id": [EOS, 9]}
    files = tiny_model().files | {"generation_config.json": json.dumps(config).encode()}
    own = GenerationCore(replace(tiny_model(), files=files), core._model, held_clusters(os.environ))

    def tokens(**settings):
        return finished(own, GenerationRequest(prompt(5), Sampling(seed=0, **settings))).tokens

    assert tokens(ignore_eos=True) == alone(request(prompt(5), 6))
    assert tokens(ignore_eos=True, top_k=0) != tokens(ignore_eos=True)
    assert len(tokens(ignore_eos=True, max_tokens=12)) == 12
    assert tokens(logit_bias={9: 100}) == [9]


@pytest.mark.parametrize(
    ("refused", "message"),
    [
        (request(()), "the prompt is empty"),
        (request((5, VOCABULARY)), "token id 320, but the model's are 0 to 319"),
        (request((-1, 5)), "token id -1"),
        (request(prompt(CONTEXT), None), "has 1024 tokens and 1 more must fit"),
        (request(prompt(1000), 25), "maximum context length is 1024 tokens;"),
        (request(prompt(1000), None, min_tokens=25), "25 more must fit"),
        (request(prompt(5), top_p=2), "top_p must be a number from 0 to 1, not 2"),
    ],
)
def test_a_bad_request_is_refused_before_it_is_queued(core, refused, message):
    with pytest.raises(InputError, match=message):
        Caller(core, refused)
    assert not core.has_work


def test_callers_share_steps_on_one_npc_cluster_until_its_batch_is_full(node):
    core = new_core(max_sequences=8)
    for seed in range(8):
        Caller(core, request(prompt(20, seed), 4))
    assert shapes(drain(core)) == [(8, 20), (8, 1), (8, 1), (8, 1)]
    assert have_run(node) == [True, False, False, False]
    for seed in range(11):
        Caller(core, request(prompt(20, seed), 4))
    assert [len(core.plan(each).sequences) for each in core.due()] == [8, 3]


def test_a_long_prompt_is_prefilled_in_chunks_between_decode_steps(core):
    Caller(core, request(prompt(4, 1), 6))
    one_step(core)
    Caller(core, request(prompt(790), 1))
    steps = drain(core)
    assert [each.length for each in steps] == [1, 256, 1, 256, 1, 278, 1, 1]
    assert [x.chunks[0].logit_count for x in steps if x.length > 1] == [0, 0, 1]


def test_a_short_prompt_does_not_wait_for_all_of_a_long_one(core):
    long, short = Caller(core, request(prompt(1000), 1)), Caller(core, request(prompt(9, 1), 1))
    one_step(core), one_step(core)
    assert (long.has_ended, short.has_ended) == (False, True)


def test_a_prefix_is_reused_only_within_its_scope_and_from_its_start(core):
    def cached(tokens, scope=b"a"):
        caller = finished(core, request(tokens, scope=scope))
        assert caller.tokens == alone(caller.request)
        return caller.deltas[0].cached_tokens

    assert [cached(prompt(100)), cached(prompt(100)), cached(prompt(100), b"b")] == [0, 96, 0]
    assert cached(prompt(96)) == 64  # Its last token needs logits.
    assert cached((*prompt(70), *prompt(40, 1))) == 64
    assert cached(prompt(100)[32:]) == 0
    assert core.statistics().cached_tokens == 96 + 64 + 64


def test_a_reply_is_cached_for_the_next_turn(core):
    reply = finished(core, request(prompt(20), 50)).tokens
    assert finished(core, request((*prompt(20), *reply, 5))).deltas[0].cached_tokens == 64


def test_callers_who_arrive_together_compute_their_common_prefix_once(core):
    callers = [Caller(core, request((*prompt(256), 5, 5 + n), 3)) for n in range(4)]
    assert sum(n * length for n, length in shapes(drain(core))) == 256 + 4 * (2 + 2)
    assert [each.tokens for each in callers] == [alone(each.request) for each in callers]


def test_the_least_recently_used_prefix_is_evicted():
    core = new_core(cache_tokens=5 * 32)

    def cached(seed):
        return finished(core, request(prompt(65, seed), 1)).deltas[0].cached_tokens

    assert [cached(seed) for seed in (0, 1, 0, 2, 0, 1)] == [0, 0, 64, 0, 64, 0]


@pytest.fixture
def one_cluster(monkeypatch):
    monkeypatch.setenv("STC_SET_DEVICES", "0")


def test_admission_is_in_order_of_arrival(one_cluster):
    core = new_core(cache_tokens=4 * 32)
    callers = [Caller(core, request(prompt(n, n), 3)) for n in (40, 100, 2)]
    one_step(core)
    assert core.statistics()[:3] == (2, 1, 2)  # The last would fit, but would starve the second.
    drain(core)
    times = [each.sequence.admitted_ns for each in callers]
    assert times == sorted(times)


def test_requests_without_a_limit_run_together_and_are_preempted_when_blocks_run_out(one_cluster):
    core = new_core(cache_tokens=6 * 32)
    callers = [Caller(core, request(prompt(9, n), None, temperature=1, seed=n)) for n in range(3)]
    assert shapes(drain(core))[0] == (3, 9)
    assert core.statistics().preemptions >= 2
    for n, each in enumerate(callers):
        assert each.tokens == alone(request(prompt(9, n), 6 * 32 - 9, temperature=1, seed=n))


def test_cancelling_frees_blocks_at_once_and_stops_a_step_that_nobody_needs(core):
    first, second = (Caller(core, request(prompt(40, n), 9)) for n in range(2))
    planned = core.plan(*core.due())
    core.cancel(first.sequence)
    assert (core.statistics().used_blocks, planned.cancellation.is_cancelled) == (2, False)
    core.cancel(second.sequence)
    assert (core.statistics().used_blocks, planned.cancellation.is_cancelled) == (0, True)
    later = Caller(core, request(prompt(40, 0)))
    planned.run()
    core.commit(planned)
    drain(core)
    assert (first.deltas, first.error, later.tokens) == ([], None, alone(later.request))


@pytest.mark.parametrize("is_planned", [False, True])
def test_a_dead_npc_clusters_sequences_go_on_elsewhere(node, is_planned):
    core = new_core(cache_tokens=CONTEXT)
    requests = [request(prompt(70, n), 12, temperature=1, seed=n) for n in range(3)]
    expected = list(map(alone, requests))
    callers = [Caller(core, each) for each in requests]
    for _ in range(5):
        one_step(core)
    planned = core.plan(*core.due()) if is_planned else None
    kill(node, 0)
    if planned:
        planned.run()
        core.commit(planned)
    assert {int(each.npc_cluster.id) for each in drain(core)} == {1}
    assert ([each.tokens for each in callers], core.statistics().moved) == (expected, 3)
    reset_card(node, 0)
    kill(node, 1)
    assert finished(core, requests[0]).deltas[0].cached_tokens == 0


def test_with_no_healthy_npc_cluster_sequences_fail_and_requests_are_refused(node):
    core = new_core(cache_tokens=64, max_sequences=1)
    callers = [Caller(core, request(prompt(9, n))) for n in range(6)]
    one_step(core)
    for index in range(4):
        kill(node, index)
    drain(core)
    assert {type(each.error) for each in callers} == {CardFaultError}
    with pytest.raises(CardFaultError, match="is dead"):
        Caller(core, request(prompt(9)))
    reset_card(node, 0)
    assert len(finished(core, request(prompt(9))).tokens) == 8


def test_a_fault_that_health_never_shows_is_not_retried_for_ever(core, monkeypatch):
    def fails(*_):
        raise CardFaultError("it had a fault during the run")

    monkeypatch.setattr(step, "run_step", fails)
    caller = Caller(core, request(prompt(9)))
    assert len(drain(core)) == 9
    assert isinstance(caller.error, CardFaultError)


def test_a_batch_that_cannot_run_is_split_and_only_the_culprit_fails(core, monkeypatch):
    def run_step(model, cache, chunks, real=step.run_step):
        if any(each.tokens[0] == 0 for each in chunks):
            raise DeviceFullError("out of DDR")
        return real(model, cache, chunks)

    monkeypatch.setattr(step, "run_step", run_step)
    bad, *good = (Caller(core, request((n, 5, 6), 1)) for n in range(5))
    drain(core)
    assert isinstance(bad.error, DeviceFullError)
    assert [each.tokens for each in good] == [alone(each.request) for each in good]


def core_of(folder, made):
    compiled, held = open_model(folder), held_clusters(os.environ)

    def make(variant):
        made.append(variant)
        return make_program(compiled, "jit", variant)

    model = LoadTarget(held, threads=1).load(compiled, make, looped=True)
    core = GenerationCore(compiled, model, held, cache_tokens=4096)
    core.warm()
    return core


def test_nan_logits_harm_no_batch_mate_and_no_later_holder_of_the_blocks(tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][1] = np.nan
        return tensors

    core = core_of(write_checkpoint(tmp_path, edit=spoil), [])
    bad, good = Caller(core, request((1,) * 30)), Caller(core, request(prompt(30)))
    assert shapes(drain(core))[0] == (2, 30)
    assert isinstance(bad.error, ModelError)
    later = [Caller(core, request(prompt(2, n))) for n in range(4)]
    drain(core)
    assert all(each.tokens == alone(each.request) for each in (good, *later))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_nothing_compiles_once_it_is_warm(tmp_path, architecture):
    length = {"llama": "max_position_embeddings", "gpt2": "n_positions"}[architecture]
    core = core_of(write_checkpoint(tmp_path, architecture, **{length: CONTEXT}), made := [])
    assert made
    made.clear()
    lengths = [1, 1, 2, 2, 2, 31, 32, 33, 288, 1000, *range(3, 25)]
    callers = [Caller(core, request(prompt(x, n), n % 7 + 1)) for n, x in enumerate(lengths)]
    callers.append(Caller(core, request(prompt(300), prompt_logprobs=1)))
    drain(core)
    assert ({each.finish_reason for each in callers}, made) == ({"length"}, [])


BLOCK_BYTES = 2 * 2 * 2 * 16 * 32 * 4


def test_the_default_cache_leaves_most_ddr_free_and_is_released(use_card):
    node = use_card(replace(STCP920, ddr_bytes=16 * MIB))
    core = new_core()
    assert core.decoder.block_bytes == BLOCK_BYTES
    assert (core.context_length, round(core.cache_blocks * BLOCK_BYTES / MIB)) == (CONTEXT, 4)
    before, caller = reserved_bytes(node), Caller(core, request(prompt(9)))
    core.close()
    freed = np.subtract(before, reserved_bytes(node)).tolist()
    assert freed == [core.cache_blocks * BLOCK_BYTES] * 4
    assert isinstance(caller.error, DeviceError)


def test_a_small_cache_shortens_the_context_and_errors_say_so():
    core = new_core(MemoryBudget(22 * BLOCK_BYTES))
    assert core.context_length == 10 * 32
    with pytest.raises(PromptTooLongError, match=r"320 tokens \(the KV cache .* model's is 1024"):
        Caller(core, request(prompt(320)))
    assert len(finished(core, request(prompt(300), None)).tokens) == 20


def test_host_memory_is_charged_as_blocks_are_touched_and_touched_ones_are_reused():
    budget = MemoryBudget(1024 * MIB)
    core = new_core(budget)
    assert budget.used_bytes == 0
    for seed in range(5):
        finished(core, request(prompt(9, seed)))
    assert budget.used_bytes == BLOCK_BYTES
    core.close()
    assert budget.used_bytes == 0


def test_when_host_memory_is_short_prefixes_make_way_and_then_requests_fail():
    budget = MemoryBudget(200 * BLOCK_BYTES)
    core = new_core(budget, max_sequences=1)
    other_model = budget.reserve(176 * BLOCK_BYTES, "weights", lasting=True)
    for seed in range(4):
        Caller(core, request(prompt(65, seed), 1))
    drain(core)
    assert len(finished(core, request(prompt(400, 9))).tokens) == 8
    starved = Caller(core, request(prompt(900)))
    drain(core)
    assert isinstance(starved.error, HostMemoryFullError)
    other_model.release()
    assert len(finished(core, starved.request).tokens) == 8
