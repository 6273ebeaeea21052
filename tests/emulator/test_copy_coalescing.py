"""Copy coalescing: results that the JIT writes straight to the targets of their copies."""

from collections import Counter

import numpy as np
import pytest

from npu.emulator.jit.executor import JitExecutor
from npu.emulator.jit.rewrites.copy_propagation import without_copies
from npu.emulator.reference import ReferenceExecutor
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Matmul, Step, Vector
from npu.isa.program import Phase
from npu.isa.status import StatusWord
from npu.isa.verification.initialisation import find_uninitialised_use
from tests.emulator.rewritten import as_the_jit_runs_it
from tests.support.programs import elements, is_valid_phase, new_memory, on_npcs, program, tile

SLOTS, SLOT_BYTES = 4, 256
ALL = tile("ddr", 0, 2 * SLOTS + 1, 2, 32)
FACTORS = tile("l1", SLOTS * SLOT_BYTES, 2, 2)


def slot(space, number):
    return tile(space, number * SLOT_BYTES, 2, 32)


def half(whole, number):
    return whole.along(1, range(16 * number, 16 * number + 16))


def added(a, b, target):
    return Vector(target.shape, (a, b), (), (Step("add", DType.FP32, (0, 1)),), (), target)


def product(right, sums, accumulate=False):
    return Matmul(FACTORS, right.reshaped((1, 1, 2, 32)), sums.reshaped((1, 2, 32)), accumulate)


def moved(source, target):
    return Vector(target.shape, (source,), (), (), (), target)


def whole_program(*phases):
    """Around these, it fills LLB and the factors from DDR, and then shows all of LLB there."""
    llb, factors = (
        tile("llb", 0, SLOTS + 1, 2, 32),
        FACTORS.at(slot("llb", 0).space, FACTORS.address),
    )
    return program(
        Phase(dma_in=(Copy(ALL.along(0, range(SLOTS + 1)), llb),)),
        on_npcs(*[[Copy(factors, FACTORS)]] * 2),
        *phases,
        Phase(dma_out=(Copy(llb, ALL.along(0, range(SLOTS, 2 * SLOTS + 1))),)),
        inputs=(ALL,),
    )


def assert_executors_agree(made):
    """Small integers keep every sum exact."""
    results = []
    for executor in (JitExecutor, ReferenceExecutor):
        memory = new_memory()
        elements(memory, ALL)[:] = np.random.default_rng(0).integers(-2, 3, ALL.shape)
        executor(made).run(memory, StatusWord())
        results.append(elements(memory, ALL))
    np.testing.assert_array_equal(*results)
    assert find_uninitialised_use(as_the_jit_runs_it(made)) is None


def random_instructions(rng, source):
    """Some that read `source`, with the tile that they write."""

    def any_in(space):
        return slot(space, int(rng.integers(SLOTS)))

    ways = {"ddr": ["llb"], "llb": ["l1", "l1", "ddr"], "l1": ["llb", "l1", "im"], "im": ["l1"]}
    target, draw = any_in(rng.choice(ways[source.space])), rng.random()
    if target.space == "im":
        return [product(source, target, accumulate=draw < 0.2)], target
    if source.space == "im" or (source.space == target.space and draw < 0.5):
        return [
            moved(source, target) if draw > 0.3 else added(source, any_in("l1"), target)
        ], target
    if draw > 0.8:  # One half, or both, which leave no gap.
        sides = rng.integers(2, size=rng.integers(1, 3)).tolist()
        return [Copy(half(source, 1 - n), half(target, n)) for n in sides], target
    if draw > 0.7:
        return [Copy(source, target._replace(strides=(1, 2)))], target
    return [Copy(source, target)], target


def random_program(rng):
    """Mostly chains, in which each instruction reads what the one before it wrote."""
    phases, written = [], [(slot("llb", n), n % 2) for n in range(SLOTS)]
    lists = {}

    def phase_of(lists):
        npcs = on_npcs(lists.get(0, ()), lists.get(1, ())).npcs
        return Phase(lists.get("in", ()), lists.get("out", ()), npcs)

    def is_valid(lists):
        return is_valid_phase(phase_of(lists))

    for _ in range(30):
        source, npc = written[-rng.choice([1, 1, 1, 1, 2, 3])]
        npc = npc if source.space in ("l1", "im") or rng.random() < 0.7 else 1 - npc
        instructions, target = random_instructions(rng, source)
        owner = "in" if source.space == "ddr" else "out" if target.space == "ddr" else npc
        if not is_valid({owner: tuple(instructions)}):
            continue
        if rng.random() < 0.1 or not is_valid(
            lists | {owner: (*lists.get(owner, ()), *instructions)}
        ):
            phases.append(phase_of(lists))
            lists = {}
        lists[owner] = (*lists.get(owner, ()), *instructions)
        written.append((target, npc))
    fill = [Copy(slot("llb", n), slot("l1", n)) for n in range(SLOTS)]
    fill += [product(slot("l1", n), slot("im", n)) for n in range(SLOTS)]
    return whole_program(on_npcs(fill, fill), *phases, phase_of(lists))


@pytest.mark.parametrize("seed", range(4))
def test_coalesced_copies_cannot_be_observed(seed):
    rng, early = np.random.default_rng(seed), Counter()
    for _ in range(50):
        made = random_program(rng)
        assert_executors_agree(made)
        moves = (each for each in without_copies(made) if each.target != each.instruction.target)
        early.update(type(each.instruction) for each in moves)
    assert min(early[kind] for kind in (Copy, Matmul, Vector)) > 0


def test_a_product_goes_straight_to_ddr():
    local, sums, shared, out = slot("l1", 0), slot("im", 0), slot("llb", 5), slot("ddr", 1)
    job = [Copy(slot("llb", 0), local), product(local, sums), moved(sums, local)]
    made = whole_program(on_npcs([*job, Copy(local, shared)]), Phase(dma_out=(Copy(shared, out),)))
    left = [each for each in without_copies(made) if each.phase in (2, 3)]
    assert [(type(each.instruction), each.target.extent) for each in left] == [(Matmul, out.extent)]
    assert_executors_agree(made)


def test_a_result_is_still_stored_where_a_reader_was_sent_for_it():
    a, b, c, d = (slot("l1", n) for n in range(4))
    shared = slot("llb", 5)
    there_and_back = [Copy(slot("llb", 0), a), added(a, a, b), Copy(b, shared), Copy(shared, c)]
    # The first reads `shared` in place of `c`. The last cannot, since that has changed.
    readers = [added(c, c, d), Copy(d, slot("llb", 1)), Copy(a, shared), Copy(c, slot("llb", 2))]
    assert_executors_agree(whole_program(on_npcs(there_and_back + readers)))


@pytest.mark.parametrize(("halves", "is_loaded"), [((0, 1), False), ((0,), True), ((1, 1), True)])
def test_a_load_is_skipped_only_if_later_writes_leave_no_gap(halves, is_loaded):
    local = slot("l1", 0)
    load = Copy(slot("llb", 0), local)
    patches = [Copy(half(slot("llb", 1), n), half(local, n)) for n in halves]
    made = whole_program(on_npcs([load, *patches, Copy(local, slot("llb", 2))]))
    assert any(each.instruction is load for each in without_copies(made)) == is_loaded
    assert_executors_agree(made)
