"""Whatever the arrivals, cancellations, faults and cache, each sequence is as it is alone."""

import random
from dataclasses import replace

import pytest

from npu.compiler.decoding import chunks
from npu.generation.scheduling import batch
from npu.hardware.faults.injection import reset_card
from npu.hardware.spec import STCP920
from npu.memory_budget import MemoryBudget
from tests.support.checkpoints import VOCABULARY
from tests.support.generation_cores import Caller, finished, new_core, prompt, request
from tests.support.small_ddr import kill

REQUESTS = 24


def random_request(draw, context):
    length = draw.choice([1, 2, 31, 32, 33, 64, 65, 70, draw.randrange(1, context)])
    common = draw.choice([length, length, draw.randint(0, length)])
    tokens = (*prompt(common, draw.randrange(2)), *prompt(length - common, draw.randrange(99)))
    return request(
        tokens,
        min(draw.choice([0, 1, 5, 40, 70]), context - length),
        draw.choice([b"", b"", b"other"]),
        temperature=draw.choice([0, 1]),
        seed=draw.randrange(99),
        top_p=draw.choice([1, 0.9]),
        repetition_penalty=draw.choice([1, 1.3]),
        frequency_penalty=draw.choice([0, 0.5]),
        stop=draw.choice([(), (), ("he", "the u")]),
        ignore_eos=draw.random() < 0.7,
        prompt_logprobs=draw.choice([None, None, None, 0]),
    )


def check_blocks(core):
    """Each touched block is in one state, and only full ones have several holders."""
    for each in core._batches.values():
        pool, held = each.cache.pool, [block for x in each.sequences for block in x.blocks]
        assert pool._holders == {block: held.count(block) for block in held}
        assert sorted([*pool._holders, *pool._free, *pool._evictable]) == [*range(pool.touched)]
        unfilled = [block for x in each.sequences for block in x.blocks[x.computed // 32 :]]
        assert all(held.count(block) == 1 and block not in pool._keys for block in unfilled)


def play(core, draw, node, npc_clusters):
    """Steps on different NPC clusters overlap, and anything may happen between their phases."""
    callers, cancelled, planned, ran, dead = [], set(), [], [], set()
    while len(callers) < REQUESTS or core.has_work or planned or ran:
        event = draw.random()
        if event < 0.15 and len(callers) < REQUESTS:
            callers.append(Caller(core, random_request(draw, core.context_length)))
        elif event > 0.99 and callers:
            cancelled.add(leaving := draw.choice(callers))
            core.cancel(leaving.sequence)
        elif 0.987 < event <= 0.99:
            if len(dead) == npc_clusters - 1:
                reset_card(node, 0)
                dead.clear()
            dead.add(index := draw.randrange(npc_clusters))
            kill(node, index)
        elif event < 0.5:
            due = core.due()
            assert due or planned or ran or not core.has_work
            planned += [core.plan(each) for each in due if draw.random() < 0.8]
        elif event < 0.75 and planned:
            ran.append(planned.pop(draw.randrange(len(planned))))
            ran[-1].run()
        elif ran:
            core.commit(ran.pop(draw.randrange(len(ran))))
        check_blocks(core)
    return callers, cancelled


@pytest.mark.parametrize("seed", range(6))
def test_every_sequence_is_as_it_is_alone_and_all_blocks_return(seed, use_card, monkeypatch):
    draw = random.Random(seed)
    node, blocks = use_card(STCP920), draw.randint(4, 8)
    npc_clusters = draw.choice([2, 2, 4])
    with monkeypatch.context() as patch:
        patch.setenv("STC_SET_DEVICES", ",".join(map(str, range(npc_clusters))))
        patch.setattr(chunks, "PREFILL_TOKENS", draw.choice([8, 32, 256]))
        patch.setattr(batch, "MAX_LOGIT_BYTES", draw.choice([5, 50]) * 4 * VOCABULARY)
        budget = MemoryBudget(draw.choice([1.5, 3, 100]) * blocks * 16384)
        core = new_core(budget, cache_tokens=32 * blocks, max_sequences=draw.choice([2, 32, 32]))
        callers, cancelled = play(core, draw, node, npc_clusters)
    assert core.statistics()[:3] == (0, 0, 0)
    core.close()
    assert budget.used_bytes == 0
    reset_card(node, 0)
    reference = new_core(cache_tokens=32 * blocks)
    for number, caller in enumerate(callers):
        expected = finished(reference, replace(caller.request, cache_scope=bytes([number])))
        assert caller.error is None
        assert caller.has_ended or caller in cancelled
        for got, wanted in zip(caller.deltas, expected.deltas, strict=caller.has_ended):
            bare = {"cached_tokens": 0, "prompt_logprobs": ()}
            assert replace(got, **bare) == replace(wanted, **bare)
            values = [[x.logprob for x in each.prompt_logprobs] for each in (got, wanted)]
            assert values[0] == pytest.approx(values[1], abs=1e-4)
