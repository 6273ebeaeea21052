import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu.emulator.jit.executor import JitExecutor
from npu.emulator.reference import ReferenceExecutor
from npu.errors import ProgramError
from npu.hardware.spec import STCP920
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Gather, Matmul, Scalar, Step, Vector
from npu.isa.program import Literal, Phase
from npu.isa.status import StatusWord
from npu.isa.verification.races import find_race
from npu.isa.verification.verifier import verify
from tests.support.programs import DDR_BYTES, WEIGHTS_BYTES, new_memory, on_npcs, program, tile

pytestmark = pytest.mark.usefixtures("preloaded")

L1, LLB = tile("l1", 0, 4, 8), tile("llb", 0, 4, 8)
OUT = tile("l1", 4096, 4, 8)
MATMUL = Matmul(L1, tile("l1", 1024, 1, 1, 8, 32), tile("im", 0, 1, 4, 32), False)
VECTOR = Vector((4, 8), (L1,), (), (Step("exp", DType.FP32, (0,)),), (), OUT)
GATHER = Gather(LLB, tile("llb", 512, 4, dtype=DType.INT64), L1)


def steps(*fields):
    return replace(VECTOR, steps=(Step(*fields),))


def test_well_formed_instructions_pass():
    verify(program(on_npcs([Copy(LLB, L1), MATMUL, VECTOR, GATHER])))


def test_an_instruction_that_passed_on_one_engine_is_checked_again_on_another():
    load = Copy(tile("ddr", 0, 4, 8), LLB)
    for later in (Phase(dma_out=(load,)), on_npcs([load])):
        with pytest.raises(ProgramError, match=r"phase 1, .* has no link from ddr to llb"):
            verify(program(Phase(dma_in=(load,)), later))


@pytest.mark.parametrize(
    ("phase", "space", "size_bytes"),
    [
        (lambda at: on_npcs([Copy(LLB, L1.at(L1.space, at))]), "l1", STCP920.l1_bytes),
        (lambda at: on_npcs([Copy(tile("llb", at, 4, 8), L1)]), "llb", STCP920.llb_bytes),
        (
            lambda at: on_npcs([replace(VECTOR, inputs=(tile("im", at, 4, 8),))]),
            "im",
            STCP920.im_bytes,
        ),
        (lambda at: Phase(dma_out=(Copy(LLB, tile("ddr", at, 4, 8)),)), "ddr", DDR_BYTES),
        (
            lambda at: Phase(dma_in=(Copy(tile("weights", at, 4, 8), LLB),)),
            "weights",
            WEIGHTS_BYTES,
        ),
    ],
)
def test_a_tile_may_reach_the_end_of_its_memory_but_not_pass_it(phase, space, size_bytes):
    verify(program(phase(size_bytes - L1.size_bytes)))
    for address in (size_bytes - L1.size_bytes + 4, -4):
        with pytest.raises(ProgramError, match=f"overrun the {size_bytes} of {space}"):
            verify(program(phase(address)))


@pytest.mark.parametrize(
    ("instruction", "problem"),
    [
        (Copy(LLB._replace(strides=(8, -1)), L1), "overrun"),
        (Copy(LLB._replace(strides=(1 << 62, 1)), L1), "oversized stride"),
        (Copy(LLB._replace(address=2), L1), "misaligned"),
        (Copy(LLB._replace(strides=(1,)), L1), "wrong rank"),
        (Copy(tile("llb", 0, 0), tile("l1", 0, 0)), "empty"),
        (Copy(LLB, tile("l1", 0, 8, 4)), "shapes differ"),
        (Copy(LLB, L1._replace(dtype=DType.FP16)), "types differ"),
        (Copy(LLB, L1._replace(strides=(4, 1))), "overlaps itself"),
        (Copy(L1, L1._replace(address=64)), "overlaps an operand"),
        (Copy(tile("ddr", 0, 4, 8), L1), "no link from ddr to l1"),
        (Copy(L1, tile("weights", 0, 4, 8)), "no link from l1 to weights"),
        (replace(GATHER, indices=tile("llb", 512, 4)), "indices must be"),
        (replace(GATHER, indices=tile("llb", 512, 5, dtype=DType.INT32)), "shapes differ"),
        (replace(GATHER, table=LLB.viewed((1 << 60, 8), (0, 1))), "too many elements"),
        (replace(MATMUL, left=tile("l1", 0, 4, 7)), "shapes differ"),
        (replace(MATMUL, left=LLB), "MME reads L1"),
        (replace(MATMUL, left=L1._replace(dtype=DType.INT32)), "wrong type"),
        (replace(MATMUL, right=tile("l1", 1024, 1, 1, 8, 16)), "broken panel"),
        (replace(MATMUL, target=tile("l1", 8192, 1, 4, 32)), "writes FP32 to IM"),
        (replace(VECTOR, shape=(4, 9)), "shapes differ"),
        (replace(VECTOR, target=OUT._replace(dtype=DType.INT32)), "target has the wrong type"),
        (replace(VECTOR, row_axes=(2,)), "wrong row axis"),
        (replace(VECTOR, row_axes=(1,), target=tile("l1", 4096, 4, 1)), "whole row"),
        (replace(VECTOR, scalars=(Scalar(DType.BOOL, 2),)), "malformed scalar"),
        (steps("exp", DType.FP32, (1,)), "undefined value"),
        (steps("exp", DType.FP64, (0,)), "step has the wrong type"),
        (steps("bitcast", DType.INT64, (0,)), "cannot read the bits of FP32 as INT64"),
        (steps("system", DType.FP32, (0,)), "cannot apply system"),
        (steps("sub", DType.FP32, (0,), True), "not a reduction"),
    ],
)
def test_a_malformed_instruction_is_refused_with_its_place(instruction, problem):
    with pytest.raises(ProgramError, match=f"phase 1, npc2: .*{problem}"):
        verify(program(Phase(), on_npcs([], [], [instruction])))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"phases": (Phase(dma_in=(VECTOR,)),)}, "sysDMA cannot compute"),
        ({"phases": (Phase(dma_in=(Copy(LLB, tile("ddr", 0, 4, 8)),)),)}, "no link"),
        ({"phases": (on_npcs(*[[]] * 9),)}, "more lists than NPCs"),
        ({"outputs": (tile("ddr", DDR_BYTES, 1),)}, "inside DDR"),
        ({"literals": (Literal(DDR_BYTES - 1, b"ab"),)}, "literal overruns"),
        ({"ddr_bytes": STCP920.ddr_bytes}, "more DDR"),
        ({"spec": replace(STCP920, llb_bytes=1 << 70)}, "oversized memory"),
    ],
)
def test_a_malformed_program_is_refused(changes, problem):
    with pytest.raises(ProgramError, match=problem):
        verify(replace(program(), **changes))


@pytest.mark.parametrize("executor", [JitExecutor, ReferenceExecutor])
def test_neither_executor_takes_an_unverified_program(executor):
    with pytest.raises(ProgramError, match="overrun"):
        executor(program(on_npcs([Copy(LLB, tile("l1", STCP920.l1_bytes, 4, 8))])))


def test_native_code_never_runs_in_less_memory_than_was_verified():
    executor = JitExecutor(replace(program(), ddr_bytes=DDR_BYTES + 1))
    with pytest.raises(ProgramError, match="other memories"):
        executor.run(new_memory(), StatusWord())


def test_two_lists_may_not_write_one_byte():
    with pytest.raises(ProgramError, match=r"a race: npc. writes .* which npc. writes"):
        verify(program(on_npcs([Copy(L1, LLB)], [Copy(L1, LLB._replace(address=124))])))


def test_a_list_may_read_another_s_write_only_after_a_barrier():
    load = Phase(dma_in=(Copy(tile("ddr", 0, 4, 8), LLB),))
    use = on_npcs([Copy(LLB, L1)], [Copy(LLB, L1)])
    verify(program(load, use))
    with pytest.raises(ProgramError, match=r"a race: npc0 reads .* which dma.in writes"):
        verify(program(replace(use, dma_in=load.dma_in)))


def test_interleaved_columns_do_not_race():
    matrix = tile("llb", 0, 4, 64)
    lists = [[Copy(L1, matrix.along(1, range(npc, 64, 8)))] for npc in range(8)]
    verify(program(on_npcs(*lists)))


@st.composite
def accesses(draw):
    dtype = draw(st.sampled_from([DType.INT8, DType.FP16, DType.FP32]))
    shape = draw(st.tuples(st.integers(1, 3), st.integers(1, 3)))
    strides = draw(st.tuples(st.integers(-12, 12), st.integers(-3, 3)))
    address = 128 + dtype.size_bytes * draw(st.integers(0, 20))
    shared = tile("llb", address, *shape, dtype=dtype)._replace(strides=strides)
    return shared, draw(st.booleans())


def bytes_of(shared):
    size = shared.dtype.size_bytes
    starts = (shared.address + size * np.dot(i, shared.strides) for i in np.ndindex(shared.shape))
    return {start + offset for start in starts for offset in range(size)}


@settings(max_examples=400)
@given(st.lists(accesses(), min_size=2, max_size=3))
def test_races_are_found_exactly(case):
    lists = [[Copy(L1, shared) if writes else Copy(shared, L1)] for shared, writes in case]
    races = any(
        (a_writes or b_writes) and bytes_of(a) & bytes_of(b)
        for (a, a_writes), (b, b_writes) in itertools.combinations(case, 2)
    )
    assert (find_race(on_npcs(*lists)) is not None) == races
