"""Paged attention, on the JIT and the interpreter, against attention over each whole sequence."""

from dataclasses import replace

import numpy as np
import pytest

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Input, PagedAttention
from npu.emulator.timing.pmu import count_cycles
from npu.errors import InputError, ProgramError
from npu.hardware.spec import STCP920
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.instructions import BLOCK_TOKENS
from npu.isa.looped.program import Capacity
from npu.isa.looped.unrolling import unrolled
from npu.isa.looped.verifier import verify_looped
from npu.isa.memory import allocate
from npu.runtime.load import load_model
from npu.runtime.programs.looped import LoopedExecutable
from tests.emulator.conftest import TARGETS
from tests.emulator.test_attention import SMALL_CARD
from tests.support.guarded_launches import GuardedProgram
from tests.support.programs import interpreted

HEADS, SCALE = 2, 0.3
# The queries that share a head, its size, and the window.
FORMS = [(3, 32, None), (1, 16, 40), (2, 5, None), (17, 48, 3)]


def model(group, size, window):
    b, s, n, m = map(dims.symbol, "bsnm")
    inputs = tuple(
        Node.make(Input(*each))
        for each in (
            ("queries", DType.FP32, (b, s, HEADS, group, size)),
            ("blocks", DType.FP32, (n, HEADS, 2, BLOCK_TOKENS, size)),
            ("table", DType.INT32, (b, m)),
            ("positions", DType.INT32, (b, s)),
        )
    )
    result = Node.make(PagedAttention(SCALE, window), inputs, "attention")
    return CompiledModel(Graph(inputs, {"result": result}), allocate(0), "fp32")


def case(rng, tokens, starts, group, size, window):
    """Its sizes, inputs and result. Whatever no sequence has written is NaN."""
    counts = [-(-(start + tokens) // BLOCK_TOKENS) for start in starts]
    order = rng.permutation(sum(counts) + 1)
    blocks = np.full((len(order), HEADS, 2, BLOCK_TOKENS, size), np.nan, np.float32)
    table = np.full((len(starts), max(counts)), order[-1], np.int32)
    queries = rng.standard_normal((len(starts), tokens, HEADS, group, size), np.float32)
    positions = np.add.outer(starts, np.arange(tokens)).astype(np.int32)
    expected = np.empty_like(queries)
    for row, own in enumerate(np.split(order[:-1], np.cumsum(counts)[:-1])):
        table[row, : len(own)], at = own, np.arange(starts[row] + tokens)
        stored = rng.standard_normal((len(at), HEADS, 2, size), np.float32)
        blocks[own[at // BLOCK_TOKENS], :, :, at % BLOCK_TOKENS] = stored
        scores = np.einsum("thgd,khd->hgtk", queries[row], stored[:, :, 0], dtype=float) * SCALE
        back = positions[row, :, None] - at
        weights = np.exp(scores) * ((back >= 0) & (back < (window or np.inf)))
        weights /= weights.sum(-1, keepdims=True)
        expected[row] = np.einsum("hgtk,khd->thgd", weights, stored[:, :, 1])
    sizes = {"b": len(starts), "s": tokens, "n": len(blocks), "m": max(counts)}
    return sizes, [queries, blocks, table, positions], expected


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("cpu", TARGETS)
def test_the_jit_attends_only_to_what_each_token_sees(cpu, form):
    rng, compiled = np.random.default_rng(0), model(*form)
    guarded = GuardedProgram(compiled.lower_looped(None, STCP920), compiled.weights, TARGETS[cpu])
    for tokens, starts in [(1, [0, 31, 32, 200]), (2, [63]), (33, [0, 7]), (70, [90])]:
        sizes, inputs, expected = case(rng, tokens, starts, *form)
        np.testing.assert_allclose(*guarded.run(sizes, inputs), expected, 0, 1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_a_launch_counts_as_its_unrolled_program_which_gives_the_same(seed):
    rng, form = np.random.default_rng(seed), FORMS[seed // 2]
    compiled = model(*form)
    program = compiled.lower_looped(None, (STCP920, SMALL_CARD)[seed % 2])
    starts = rng.integers(0, 600, rng.integers(1, 4)).tolist()
    sizes, inputs, expected = case(rng, int(rng.choice([1, 5, 41])), starts, *form)
    (actual,) = interpreted(unrolled(program, sizes), compiled.weights, inputs)
    np.testing.assert_allclose(actual, expected, 0, 1e-5)
    launch, exact = LoopedExecutable(program, "jit", True).at(sizes), unrolled(program, sizes)
    assert launch.totals == exact.totals
    assert launch.work.cycles == pytest.approx(count_cycles(exact).total, rel=0.2)


def test_one_program_takes_more_keys_than_l1_has_room_for_scores():
    compiled = model(*FORMS[1][:2], None)
    guarded = GuardedProgram(compiled.lower_looped(None, STCP920), compiled.weights)
    sizes, inputs, expected = case(np.random.default_rng(0), 1, [140_000], *FORMS[1][:2], None)
    np.testing.assert_allclose(*guarded.run(sizes, inputs), expected, 0, 1e-5)


@pytest.mark.parametrize("tokens", [1, 3])
def test_positions_outside_the_table_read_nothing_outside_it(tokens):
    compiled = model(*FORMS[1])
    program = compiled.lower_looped(None, STCP920)
    sizes, inputs, _ = case(np.random.default_rng(0), tokens, [32 - tokens] * 4, *FORMS[1])
    inputs[-1][...] = [[-(2**31)], [-1], [50], [2**31 - 1]]
    (actual,) = GuardedProgram(program, compiled.weights).run(sizes, inputs)
    assert np.isfinite(actual).all((1, 2, 3, 4)).tolist() == [False, False, True, False]
    np.testing.assert_allclose(
        actual, *interpreted(unrolled(program, sizes), compiled.weights, inputs), 0, 1e-5
    )


@pytest.mark.parametrize("executor", ["jit", "reference"])
@pytest.mark.parametrize("block", [-1, 3])
def test_a_block_outside_the_cache_is_an_error(executor, block):
    loaded = load_model(model(*FORMS[1]), executor=executor)
    _, inputs, _ = case(np.random.default_rng(0), 1, [40], *FORMS[1])
    inputs[2][0, 1] = block
    with pytest.raises(InputError, match=f"index {block} "):
        loaded.run({info.name: x for info, x in zip(loaded.inputs, inputs, strict=True)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: replace(x, capacity=Capacity(1, 64)), "overruns L1"),
        (lambda x: replace(x, capacity=Capacity(4096, 1)), "overruns IM"),
        (lambda x: replace(x, head=x.head._replace(positions=x.head.table)), "the shapes differ"),
        (lambda x: replace(x, head=x.head._replace(blocks=x.head.queries)), "the shapes differ"),
        (lambda x: replace(x, head=x.head._replace(window=0)), "a wrong window"),
        (
            lambda x: replace(x, head=x.head._replace(blocks=x.head.blocks.sliced(-1, 0, 32, 0))),
            "a block has gaps",
        ),
    ],
)
def test_the_verifier_rejects_malformed_paged_attention(change, message):
    program = model(*FORMS[0]).lower_looped(None, STCP920)
    with pytest.raises(ProgramError, match=message):
        verify_looped(replace(program, loops=tuple(map(change, program.loops))))
