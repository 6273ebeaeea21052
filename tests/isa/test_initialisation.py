"""The verifier's proof that a run reads only what it wrote, and writes all of its outputs."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.compiler.lowering.grouping import slices
from npu.emulator.jit.executor import JitExecutor
from npu.emulator.reference import ReferenceExecutor
from npu.errors import ProgramError
from npu.hardware.spec import GIB, STCP920
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Gather, Matmul, Scatter, Vector
from npu.isa.program import Literal, Phase
from npu.isa.status import LaunchResult, StatusWord
from npu.isa.verification import byte_sets
from npu.isa.verification.byte_sets import ByteSet
from npu.isa.verification.verifier import verify
from tests.isa.test_verifier import bytes_of
from tests.support.onnx_models import ModelBuilder, normal
from tests.support.programs import elements, new_memory, on_npcs, program, tile

X, Y = tile("ddr", 0, 4, 8), tile("ddr", 1024, 4, 8)
LLB, L1 = tile("llb", 0, 4, 8), tile("l1", 0, 4, 8)
FETCH, LOAD = Phase(dma_in=(Copy(X, LLB),)), Copy(LLB, L1)


def columns(whole, *bounds):
    return whole.along(-1, range(*bounds))


def moved(source, target):
    return Vector(target.shape, (source,), (), (), (), target)


def storing(*targets):
    return Phase(dma_out=tuple(Copy(columns(LLB, x.shape[1]), x) for x in targets))


def test_an_output_may_be_written_in_interleaved_parts():
    stores = storing(columns(Y, 0, 8, 2), columns(Y, 7, 0, -2))
    verify(program(FETCH, stores, inputs=(X,), outputs=(Y, X, tile("ddr", 2048, 0))))


@pytest.mark.parametrize(
    ("written", "element"),
    [((), 0), ((columns(Y, 7),), 7), ((columns(Y, 0, 8, 2), columns(Y, 1, 6, 2)), 7)],
)
def test_an_output_with_a_gap_is_named(written, element):
    with pytest.raises(ProgramError, match=f"nothing writes element {element} of output 1, ddr@"):
        verify(program(FETCH, storing(*written), inputs=(X,), outputs=(X, Y)))


def test_ddr_starts_with_only_the_inputs_and_the_literals():
    half = program(FETCH, inputs=(tile("ddr", 0, 16),))
    verify(replace(half, literals=(Literal(64, bytes(64)),)))
    with pytest.raises(ProgramError, match=r"phase 0, dma.in: it reads ddr@0x0 .* uninitialised"):
        verify(replace(half, literals=(Literal(64, bytes(63)),)))


@pytest.mark.parametrize(
    ("lists", "place"),
    [
        ([[Copy(LLB._replace(address=4), L1)]], "npc0: it reads llb@0x4"),
        ([[LOAD], [Copy(L1, tile("llb", 512, 4, 8))]], "npc1: it reads l1@0x0"),
        ([[moved(L1, tile("l1", 512, 4, 8)), LOAD]], "npc0: it reads l1@0x0"),
        ([[LOAD, moved(tile("im", 0, 4, 8), tile("l1", 512, 4, 8))]], "npc0: it reads im@0x0"),
    ],
)
def test_a_read_of_uninitialised_bytes_is_rejected_with_its_instruction(lists, place):
    with pytest.raises(ProgramError, match=f"phase 1, {place} .* uninitialised: (copy|vector) "):
        verify(program(FETCH, on_npcs(*lists), inputs=(X,)))


INDICES = tile("ddr", 512, 4, dtype=DType.INT32)
STAGED_INDICES = INDICES.at(LLB.space, 512)


@pytest.mark.parametrize(
    "phases",
    [
        [Phase(dma_in=(Gather(Y, INDICES, LLB),))],
        *(
            [
                Phase(dma_in=(Copy(tile("weights", 0, 4, 8), LLB), Copy(INDICES, STAGED_INDICES))),
                Phase(dma_out=(Scatter(LLB, STAGED_INDICES, Y, reduction),)),
            ]
            for reduction in (None, "add")
        ),
    ],
)
def test_the_indices_and_every_row_of_a_table_must_be_initialised(phases):
    verify(program(*phases, inputs=(Y, INDICES)))
    for inputs in ((Y.along(0, range(3)), INDICES), (Y, columns(INDICES, 3))):
        with pytest.raises(ProgramError, match="uninitialised"):
            verify(program(*phases, inputs=inputs))


def product(dtype, depth, lead=0, accumulate=False, address=4096):
    together = 4 // dtype.size_bytes
    left = tile("l1", 0, 1, 2, depth, dtype=dtype)
    right = tile("l1", address, 1, 1, -(-(lead + depth) // together), 32 * together, dtype=dtype)
    sums = tile("im", 0, 1, 2, 32, dtype=DType.INT32 if together > 1 else DType.FP32)
    return Matmul(left, right, sums, accumulate, "", lead)


def multiplying(loaded, matmuls, used_columns):
    """Loads these parts of L1 from the weights, multiplies, and returns some columns of sums."""
    sums = columns(matmuls[0].target, used_columns)
    near, staged, far = (tile(x, 8192, *sums.shape, dtype=sums.dtype) for x in ("l1", "llb", "ddr"))
    loads = [Copy(x.at(LLB.space, x.address), x) for x in (matmuls[0].left, *loaded)]
    return program(
        Phase(dma_in=(Copy(tile("weights", 0, 2048), tile("llb", 0, 2048)),)),
        on_npcs([*loads, *matmuls, moved(sums, near), Copy(near, staged)]),
        Phase(dma_out=(Copy(staged, far),)),
        outputs=(far,),
    )


FIRST, SECOND = product(DType.FP32, 3), product(DType.FP32, 3, accumulate=True, address=6144)


@pytest.mark.parametrize(
    ("loaded", "matmuls"),
    [
        ([columns(FIRST.right, 5)], [FIRST]),
        ([columns(FIRST.right, 5), SECOND.right], [FIRST, SECOND]),
        ([FIRST.right, columns(SECOND.right, 5)], [FIRST, SECOND]),
        ([FIRST.right, columns(SECOND.right, 5)], [FIRST, replace(SECOND, accumulate=False)]),
        ([columns(FIRST.right, 5), FIRST.right.along(2, range(2))], [FIRST]),
    ],
)
def test_padding_columns_may_be_multiplied_but_their_sums_may_not_be_used(loaded, matmuls):
    verify(multiplying(loaded, matmuls, 5))
    with pytest.raises(ProgramError, match=r"it reads im@0x0 FP32 \[1,2,6\]"):
        verify(multiplying(loaded, matmuls, 6))


@pytest.mark.parametrize(
    ("loaded", "matmul", "operand"),
    [
        ([SECOND.right], SECOND, "im@0x0"),
        ([], FIRST, "l1@0x1000"),
        ([FIRST.right], replace(FIRST, left=FIRST.left._replace(strides=(0, 3, 2))), "l1@0x0"),
    ],
)
def test_a_product_of_uninitialised_operands_is_rejected(loaded, matmul, operand):
    made = multiplying(loaded, [FIRST], 1)
    (own,) = made.phases[1].npcs
    work = on_npcs([matmul if each is FIRST else each for each in own])
    with pytest.raises(ProgramError, match=f"it reads {operand} .* uninitialised: matmul"):
        verify(replace(made, phases=(made.phases[0], work)))


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8])
def test_only_the_places_of_a_quad_that_are_within_the_depth_count(dtype):
    matmul = product(dtype, depth=2, lead=1)
    places = [columns(matmul.right, place, 20, 4) for place in range(4)]
    for loaded in (places[:2], places[2:]):
        with pytest.raises(ProgramError, match="uninitialised: matmul"):
            verify(multiplying(loaded, [matmul], 5))
    made, results = multiplying(places[1:3], [matmul], 5), set()
    for executor in (JitExecutor, JitExecutor, ReferenceExecutor):  # With either poison.
        memory = new_memory()
        assert executor(made).run(memory, StatusWord()) == LaunchResult()
        results.add(elements(memory, made.outputs[0]).tobytes())
    assert len(results) == 1


def random_tile(rng, one_to_one):
    while True:
        dtype = DType(rng.choice([DType.INT8, DType.FP16, DType.FP32, DType.INT64]))
        shape = rng.integers(1, 5, rng.integers(4)).tolist()
        strides = rng.choice([0, 1, 1, 1, -1, 2, 3, 4, -4, 6], len(shape)).tolist()
        address = dtype.size_bytes * int(rng.integers(96 // dtype.size_bytes))
        made = tile("llb", address, dtype=dtype).viewed(shape, strides)
        fits = made.extent[0] >= 0 and made.extent[1] <= 128
        if fits and (not one_to_one or len(bytes_of(made)) == made.size_bytes):
            return made


def test_a_byte_set_agrees_with_a_set_of_addresses():
    rng, answers = np.random.default_rng(0), []
    for _ in range(100):
        ours, addresses = ByteSet(128), set()
        for _ in range(15):
            written, read = random_tile(rng, True), random_tile(rng, False)
            if written.shape and rng.random() < 0.2:
                present = rng.random(written.shape) < 0.7
                ours.assign(written, present)
                for index in np.ndindex(written.shape):
                    own = bytes_of(written.part([range(n, n + 1) for n in index]))
                    addresses = addresses | own if present[index] else addresses - own
            else:
                ours.add(written)
                addresses |= bytes_of(written)
            answers.append(bytes_of(read) <= addresses)
            assert ours.covers(read) == answers[-1]
            start, end = random_tile(rng, False).extent
            assert ours.first_missing(start, end) == min(
                {*range(start, end)} - addresses, default=end
            )
    assert 0.2 < np.mean(answers) < 0.8


def test_dense_tiles_take_no_memory_in_proportion_to_their_size(monkeypatch):
    monkeypatch.delattr(byte_sets, "allocate")
    source, rows = tile("ddr", 0, GIB // 4), 1 << 20
    target, staged = source._replace(address=GIB), tile("llb", 0, rows)
    phases = []
    for part in (range(start, start + rows) for start in range(0, source.size, rows)):
        phases.append(Phase(dma_in=(Copy(source.along(0, part), staged),)))
        phases.append(Phase(dma_out=(Copy(staged, target.along(0, part)),)))
    made = replace(program(*phases, inputs=(source,), outputs=(target,)), ddr_bytes=2 * GIB)
    tracemalloc.start()
    try:
        verify(made)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1 << 20


def scalar_beside_sliced_layers():
    m = ModelBuilder()
    hidden = m.Relu(m.MatMul(m.input("x", [2000, 64]), normal(64, 2048, scale=0.1)))
    return m.build(m.Exp(m.input("s", [])), m.MatMul(hidden, normal(2048, 64, scale=0.02)))


def test_a_scalar_output_of_a_sliced_group_is_computed():
    compiled = npu.compile(scalar_beside_sliced_layers(), "fp32")
    (group,) = (x for x in compiled.programs[0].groups if any("exp" in t.origin for t in x.tensors))
    assert group.split_factor > 1
    feeds = {"x": normal(2000, 64), "s": np.array(1, np.float32)}
    scalar, _ = npu.InferenceSession(compiled).run(None, feeds)
    assert scalar == pytest.approx(np.e)


def test_a_scheduler_that_drops_a_scalar_output_is_caught(monkeypatch):
    box_of = slices._box_of
    monkeypatch.setattr(slices, "_box_of", lambda *arguments: box_of(*arguments) or None)
    with pytest.raises(ProgramError, match=r"nothing writes element 0 of output 0, .* FP32 \[\]"):
        npu.compile(scalar_beside_sliced_layers(), "fp32")


def test_a_stored_program_that_leaves_an_output_unwritten_never_runs(tmp_path):
    m = ModelBuilder()
    compiled = npu.compile(m.build(m.Exp(m.input("x", [3]))))
    (honest,) = compiled.programs
    assert honest.spec == STCP920
    forged = replace(honest, phases=honest.phases[:-1])
    replace(compiled, programs=(forged,)).save(tmp_path / "forged.stcm")
    with pytest.raises(ProgramError, match="nothing writes element 0 of output 0"):
        npu.InferenceSession(tmp_path / "forged.stcm").run(None, {"x": normal(3)})
