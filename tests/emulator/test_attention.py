"""Fused attention in looped programs: what is fused, its results, and its counters."""

from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.emulator.timing.pmu import count_cycles
from npu.errors import ProgramError
from npu.hardware.spec import KIB, STCP920
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.looped.program import Attention, Capacity
from npu.isa.looped.unrolling import unrolled
from npu.isa.looped.verifier import verify_looped
from npu.runtime.programs.looped import LoopedExecutable
from tests.emulator.conftest import TARGETS
from tests.support.attention import SPELLINGS, attention_feeds, attention_model, sizes_of
from tests.support.guarded_launches import GuardedProgram
from tests.support.onnx_models import ModelBuilder, normal, oracle
from tests.support.programs import interpreted

SMALL_CARD = replace(STCP920, llb_bytes=1024 * KIB, im_bytes=8 * KIB)


def fused_loops(program):
    return [loop for loop in program.loops if isinstance(loop.head, Attention)]


def assert_agrees(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, 0, tolerance * max(np.abs(expected).max(), 1))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_one_loop_that_agrees_with_onnx_runtime(spelling):
    model, rng = attention_model(spelling), np.random.default_rng(0)
    compiled = npu.compile(model)
    program = compiled.lower_looped(None, STCP920)
    assert len(fused_loops(program)) == 1
    scores = [x for x, _ in program.temporaries if {"n", "m"} <= dims.symbols(x.size)]
    assert not [tile for tile in scores if tile.shape[1] != 1]  # A mask may be one.
    guarded = GuardedProgram(program, compiled.weights)
    for lengths in [(1, 1, 1), (2, 1, 70), (2, 53, 33), (1, 9, 300)]:
        feeds = attention_feeds(rng, *lengths)
        inputs, (expected,) = list(feeds.values()), oracle(model, feeds)
        assert_agrees(*guarded.run(sizes_of(feeds), inputs), expected)
        assert_agrees(
            *interpreted(unrolled(program, sizes_of(feeds)), compiled.weights, inputs), expected
        )


@pytest.mark.parametrize("seed", range(12))
def test_a_launch_is_its_unrolled_program_and_counts_as_that_does(seed):
    rng, spec = np.random.default_rng(seed), (STCP920, SMALL_CARD)[seed % 2]
    precision, tolerance = [("fp32", 1e-5), ("fp16", 5e-3)][seed % 3 == 0]
    head = dict(zip(("depth", "columns"), rng.choice([1, 8, 32, 40], 2).tolist(), strict=True))
    compiled = npu.compile(attention_model(rng.choice(["added", "selected"]), **head), precision)
    program = compiled.lower_looped(None, spec)
    assert fused_loops(program)
    feeds = attention_feeds(rng, *rng.integers(1, (3, 100, 600)).tolist(), **head)
    sizes, inputs = sizes_of(feeds), list(feeds.values())
    guarded = GuardedProgram(program, compiled.weights, rng.choice(list(TARGETS.values())))
    (expected,) = interpreted(unrolled(program, sizes), compiled.weights, inputs)
    assert_agrees(*guarded.run(sizes, inputs), expected, tolerance)

    launch, instructions = (
        LoopedExecutable(program, "jit", True).at(sizes),
        unrolled(program, sizes),
    )
    assert launch.totals == instructions.totals
    assert launch.work.cycles == pytest.approx(count_cycles(instructions).total, rel=0.2)


def test_rows_too_long_for_l1_run_in_separate_loops():
    model = attention_model("added", depth=4, columns=4)
    compiled = npu.compile(model)
    (loop,) = fused_loops(compiled.lower_looped(None, STCP920))
    session = npu.InferenceSession(compiled)
    for keys in (loop.capacity.scores, loop.capacity.scores + 1):
        feeds = attention_feeds(np.random.default_rng(0), 1, 2, keys, depth=4, columns=4)
        assert_agrees(*session.run(None, feeds), *oracle(model, feeds))


def test_weights_that_something_else_reads_are_stored():
    m = ModelBuilder()
    x = m.input("x", [2, "n", 8])
    weights = m.Softmax(m.MatMul(x, m.Transpose(x, perm=[0, 2, 1])))
    model = m.build(m.MatMul(weights, x), m.Neg(weights))
    assert not fused_loops(npu.compile(model).lower_looped(None, STCP920))
    feeds = {"x": normal(2, 5, 8)}
    for pair in zip(
        npu.InferenceSession(model).run(None, feeds), oracle(model, feeds), strict=True
    ):
        assert_agrees(*pair)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: replace(x, capacity=x.capacity._replace(scores=1 << 20)), "overruns L1"),
        (lambda x: replace(x, capacity=Capacity(128, 32, scores=1)), "overruns IM"),
        (lambda x: replace(x, head=x.head._replace(values=x.head.keys)), "the shapes differ"),
        (lambda x: replace(x, head=x.head._replace(masks=(x.head.keys,))), "the shapes differ"),
        (lambda x: replace(x, head=x.head._replace(weight_type=DType.INT8)), "a wrong type"),
        (lambda x: replace(x, head=x.head._replace(queries=x.expression.target)), "uninitialised"),
    ],
)
def test_the_verifier_rejects_malformed_attention(change, message):
    program = npu.compile(attention_model("added")).lower_looped(None, STCP920)
    loops = [change(x) if isinstance(x.head, Attention) else x for x in program.loops]
    with pytest.raises(ProgramError, match=message):
        verify_looped(replace(program, loops=tuple(loops)))
