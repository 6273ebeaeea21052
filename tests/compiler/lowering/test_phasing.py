"""From tasks to phases: what is loaded, how often, and what overlaps."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.compiler.lowering.budget import tensor_area, weight_ring
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.phasing.prefetch import WeightRing
from npu.compiler.lowering.phasing.tasks import Task
from npu.compiler.lowering.phasing.waves import phases_of
from npu.emulator.jit.rewrites.copy_propagation import without_copies
from npu.emulator.timing.simulation import simulate
from npu.emulator.timing.totals import busy_cycles
from npu.errors import ProgramError
from npu.hardware.spec import KIB, STCP920
from npu.isa.disassembler import format_instruction
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Step, Vector
from npu.isa.program import Phase
from npu.isa.tile import Space
from npu.isa.verification.verifier import verify
from tests.support.cards import SMALL_LLB_CARD, TINY_CARD
from tests.support.onnx_models import ModelBuilder, normal, oracle
from tests.support.programs import on_npcs, program, tile

NPCS = STCP920.npcs_per_cluster
TENSORS = tensor_area(STCP920).start


def layers(rows, width, count, precision=None):
    m = ModelBuilder()
    x = m.input("x", [rows, width])
    for seed in range(count):
        x = m.Relu(m.MatMul(x, normal(width, width, seed=seed, scale=width**-0.5)))
    return npu.compile(m.build(x), precision).lower({}, STCP920)


@pytest.fixture(scope="module")
def tall():
    return layers(1024, 768, 8)


def adding(left, right, target):
    step = Step("add", DType.FP32, (0, 1))
    return Kernel(Vector(target.shape, (left, right), (), (step,), (), target))


def by_shares(kernel):
    return Task(kernel, units=4 * NPCS, free_l1=range(4096, STCP920.l1_data_bytes))


def rows_in(space, address):
    return tile(space, address, 4 * NPCS, 8)


@pytest.mark.usefixtures("preloaded")
def test_shares_work_in_place_with_one_broadcast_and_no_barrier():
    kept, weights = rows_in("l1", 0), tile("weights", 0, 1, 8)
    first = by_shares(adding(rows_in("llb", TENSORS), weights, kept))
    second = by_shares(adding(kept, kept, rows_in("llb", TENSORS)))
    fetch, work = phases_of([first, second], STCP920, None)
    verify(program(fetch, work))
    assert [each.source.space for each in fetch.dma_in] == [Space.WEIGHTS]
    for own in work.npcs:
        assert [type(each) for each in own] == [Copy, Copy, Vector, Vector, Copy]
        assert [each.broadcast for each in own[:2]] == [False, True]
        assert own[2].target == own[3].inputs[0] == tile("l1", 0, 4, 8)


def test_a_barrier_comes_before_an_npc_reads_another_s_result():
    kept = rows_in("l1", 0)
    first = by_shares(adding(kept, kept, rows_in("llb", TENSORS)))
    second = by_shares(adding(rows_in("llb", TENSORS + 32), kept, rows_in("llb", TENSORS + 4096)))
    assert len(phases_of([first, second], STCP920, None)) == 2


def test_weights_larger_than_the_ring_leave_ddr_once(tall):
    assert tall.weights_bytes > 4 * len(weight_ring(STCP920))
    fetched = Counter()
    for phase in tall.phases:
        for each in phase.dma_in:
            if each.source.space is Space.WEIGHTS:
                fetched[each.origin] += each.source.size
    # The first and last layers have a tensor in DDR, which may be dearer to fetch twice.
    assert list(fetched.values())[1:-1] == [768 * 768] * 6


def test_the_engines_overlap(tall):
    timeline = simulate(tall)
    busy = busy_cycles(timeline.events, STCP920)
    assert timeline.cycles < 0.6 * sum(busy.values())


def test_the_jit_makes_no_copy_of_weights(tall):
    assert any(isinstance(x, Copy) and x.source.space is Space.WEIGHTS for x in tall.instructions())
    copies = [each for each in without_copies(tall) if isinstance(each.instruction, Copy)]
    assert not [each for each in copies if each.reads[0].space is Space.WEIGHTS]


def test_npcs_that_divide_the_columns_load_the_left_operand_once():
    lowered = layers(16, 2048, 1, "fp16")  # An NPC's columns in FP32 would take two passes.
    heard = [
        each.target.size
        for phase in lowered.phases
        for each in phase.npcs[0]
        if isinstance(each, Copy) and each.broadcast
    ]
    assert sum(heard) == 16 * 2048


@pytest.mark.parametrize("rows", range(300, 2000, 230))
def test_the_last_of_repeated_indices_wins_however_the_npcs_share_them(rows, use_card):
    use_card(TINY_CARD)
    m = ModelBuilder()
    table, updates = m.input("table", [3, 8]), m.input("updates", [rows, 8])
    model = m.build(m.ScatterND(table, m.input("at", [rows, 1], np.int64), updates))
    at = np.arange(rows).reshape(-1, 1) % 3
    feeds = {"table": normal(3, 8), "updates": normal(rows, 8), "at": at}
    (actual,), (expected,) = npu.InferenceSession(model).run(None, feeds), oracle(model, feeds)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.usefixtures("preloaded")
def test_broadcasts_are_checked_and_shown():
    llb, l1 = tile("llb", 0, 4, 8), tile("l1", 0, 4, 8)
    load, other = (Copy(each, l1, broadcast=True) for each in (llb, tile("llb", 512, 4, 8)))
    assert format_instruction(load).endswith(" broadcast")
    verify(program(on_npcs([load], [Copy(llb, l1)], [load])))
    for second in ([other], [load, load]):
        with pytest.raises(ProgramError, match="broadcasts differ"):
            verify(program(on_npcs([load], second)))
    fetch = Copy(tile("ddr", 0, 4, 8), llb, broadcast=True)
    for phase in (on_npcs([Copy(l1, llb, broadcast=True)]), Phase(dma_in=(fetch,))):
        with pytest.raises(ProgramError, match="a broadcast goes from LLB to L1"):
            verify(program(phase))


@pytest.mark.parametrize("npcs", [1, 2, 3])
@pytest.mark.parametrize("llb_bytes", [256 * KIB, 333 * KIB])
def test_tiles_of_an_input_that_are_too_large_for_the_ring_do_not_overwrite_each_other(
    use_card, npcs, llb_bytes
):
    use_card(replace(SMALL_LLB_CARD, npcs_per_cluster=npcs, llb_bytes=llb_bytes))
    m = ModelBuilder()
    x = m.input("x", [836, 47])
    model = m.build(m.MatMul(x, normal(47, 7)), m.Add(x, normal(836, 47, seed=1)))
    feeds = {"x": normal(836, 47)}
    outputs = npu.InferenceSession(model, level=0).run(None, feeds)
    for actual, expected in zip(outputs, oracle(model, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_a_tile_that_llb_has_no_room_for_is_an_error(monkeypatch):
    monkeypatch.setattr(WeightRing, "has_room", lambda *_: False)
    with pytest.raises(npu.NpuError, match='node "matmul0" does not fit in LLB'):
        layers(4, 32, 1)
