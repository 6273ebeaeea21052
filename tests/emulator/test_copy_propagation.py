"""Copy propagation in the JIT, and the work that it shares between lists."""

import numpy as np
import pytest

import npu
from npu.emulator.jit.executor import JitExecutor
from npu.emulator.jit.rewrites.aliasing import are_disjoint
from npu.emulator.jit.rewrites.copy_propagation import without_copies
from npu.emulator.reference import ReferenceExecutor
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Matmul, Scalar, Step, Vector
from npu.isa.program import Phase
from npu.isa.status import StatusWord
from npu.isa.verification.initialisation import find_uninitialised_use
from tests.emulator.rewritten import as_the_jit_runs_it
from tests.support.onnx_models import ModelBuilder, normal
from tests.support.programs import elements, is_valid_phase, new_memory, on_npcs, program, tile

SHAPES = [(2, 4), (2, 4), (2, 4), (4, 4), (1, 5)]


def bytes_at(space, address, *shape):
    return tile(space, address, *shape, dtype=DType.UINT8)


def random_tile(rng, space, shape, places=3):
    rows, columns = shape
    strides = [(columns, 1)] * 4 + [(8, 1), (8, 1), (1, rows), (-columns, 1)]
    address = 16 + int(rng.integers(places)) * (16 if space == "l1" else 4)
    return bytes_at(space, address, *shape)._replace(strides=strides[rng.integers(len(strides))])


def mixed(a, b, target, salt):
    scalars = (Scalar(DType.UINT8, salt),)
    steps = (Step("mul", DType.UINT8, (0, 2)), Step("add", DType.UINT8, (3, 1)))
    return Vector(target.shape, (a, b), scalars, steps, (), target)


def random_job(rng):
    """Two loads, an expression and a store. They may get in one another's way."""
    shape = SHAPES[rng.integers(len(SHAPES))]
    a, b, result = (random_tile(rng, "l1", shape, places=6) for _ in range(3))
    source, other, target = (random_tile(rng, "llb", shape, places=12) for _ in range(3))
    read = a if rng.random() < 0.8 else random_tile(rng, "l1", shape, places=6)
    computed = mixed(read, b, result, int(rng.integers(128)) * 2 + 1)
    store = Copy(result if rng.random() < 0.8 else a, target if rng.random() < 0.7 else source)
    return [Copy(source, a), Copy(other, b), computed, store]


def random_program(rng):
    """Three NPCs' jobs, cut into phases anywhere. It leaves out what the verifier would refuse."""
    everything = bytes_at("llb", 0, 128)
    start = Copy(bytes_at("weights", 0, 128), everything)
    # The JIT would skip these loads, but for the bytes of theirs that are left to be read.
    fill = on_npcs(*[[Copy(everything, bytes_at("l1", 0, 128))]] * 3)
    phases, pending = [Phase(dma_in=(start,)), fill], [[], [], []]
    for _ in range(10):
        lists = [[], [], [], []]
        for owner in rng.integers(4, size=8):
            if owner == 3:
                source = random_tile(rng, ["weights", "ddr"][rng.integers(2)], (2, 4))
                instruction = Copy(source, random_tile(rng, "llb", (2, 4), places=12))
            else:
                pending[owner] = pending[owner] or random_job(rng)
                instruction = pending[owner].pop(0)
            lists[owner].append(instruction)
            if not is_valid_phase(Phase(tuple(lists[3]), (), on_npcs(*lists[:3]).npcs)):
                lists[owner].pop()
        phases.append(Phase(tuple(lists[3]), (), on_npcs(*lists[:3]).npcs))
        if rng.random() < 0.2:
            out = Copy(random_tile(rng, "llb", (2, 4), places=12), random_tile(rng, "ddr", (2, 4)))
            phases.append(Phase(dma_out=(out,)))
    result = bytes_at("ddr", 128, 128)
    phases.append(Phase(dma_out=(Copy(everything, result),)))
    return program(*phases, inputs=(bytes_at("ddr", 0, 128),), outputs=(result,))


@pytest.mark.parametrize("seed", range(10))
def test_skipped_copies_cannot_be_observed(seed):
    rng, skipped, early = np.random.default_rng(seed), 0, 0
    for _ in range(15):
        made = random_program(rng)
        memories = new_memory(), new_memory()
        for executor, memory in zip((JitExecutor, ReferenceExecutor), memories, strict=True):
            memory.ddr[:128] = np.arange(128)
            executor(made).run(memory, StatusWord())
        np.testing.assert_array_equal(memories[0].ddr, memories[1].ddr)
        assert find_uninitialised_use(as_the_jit_runs_it(made)) is None
        left = without_copies(made)
        skipped += made.totals.instructions - len(left)
        early += sum(each.target != each.instruction.target for each in left)
    assert skipped > 100
    assert early > 0


def test_tiles_that_are_called_apart_share_no_byte():
    rng, interleaved = np.random.default_rng(0), 0
    for _ in range(3000):
        memory, tiles = np.zeros(2000, np.uint8), []
        for dtype in rng.choice([DType.UINT8, DType.UINT16], 2):
            shape, strides = rng.integers(1, 4, 3), rng.choice([0, 1, -1, 2, 12, -12, 24, 25], 3)
            start = tile("llb", 600 + 2 * int(rng.integers(20)), dtype=DType(dtype))
            tiles.append(start.viewed(shape.tolist(), strides.tolist()))
        tiles[0].array(memory)[...] = np.iinfo(tiles[0].dtype.numpy).max
        if are_disjoint(*tiles):
            assert not tiles[1].array(memory).any()
            (start, end), (low, high) = (each.extent for each in tiles)
            interleaved += start < high and low < end
    assert interleaved > 50


def test_a_compiled_model_copies_neither_weights_nor_most_of_its_tensors():
    m = ModelBuilder()
    x = m.input("x", [200, 320])
    for seed in range(4):
        x = m.Softmax(m.Add(m.MatMul(x, normal(320, 320, seed=seed)), normal(320)))
    (layered,) = npu.compile(m.build(x)).programs
    copies = [each for each in layered.instructions() if isinstance(each, Copy)]
    left = [each for each in without_copies(layered) if isinstance(each.instruction, Copy)]
    assert not [each for each in left if each.reads[0].space == "weights"]
    assert len(left) < len(copies) / 10


@pytest.mark.usefixtures("preloaded")
def test_lists_share_a_widened_operand_only_until_their_phase_ends(jit):
    source, left = (tile(space, 0, 4, 8, dtype=DType.FP16) for space in ("llb", "l1"))
    right, sums = tile("l1", 1024, 1, 1, 8, 32), tile("im", 0, 1, 4, 32)
    phases = []
    for turn in range(2):
        fresh = Copy(tile("ddr", 64 * turn, 4, 8, dtype=DType.FP16), source)
        job = [Copy(source, left), Matmul(left, right, sums, accumulate=turn > 0)]
        phases += [Phase(dma_in=(fresh,)), on_npcs(job, job, job)]
    memory, rows = new_memory(), normal(2, 4, 8).astype(np.float16)
    elements(memory, tile("ddr", 0, 2, 4, 8, dtype=DType.FP16))[:] = rows
    for npc in range(3):
        elements(memory, right, npc)[:] = normal(8, 32, seed=npc)
    jit(program(*phases)).run(memory, StatusWord())
    for npc in range(3):
        expected = rows.sum(0, np.float32) @ normal(8, 32, seed=npc)
        np.testing.assert_allclose(elements(memory, sums, npc)[0], expected, atol=1e-5)


@pytest.mark.parametrize("shift", [0, 8])
def test_a_result_may_land_on_its_own_operand(shift):
    source, target = bytes_at("llb", 0, 64), bytes_at("llb", shift, 64)
    local, result = bytes_at("l1", 0, 64), bytes_at("l1", 64, 64)
    made = program(
        Phase(dma_in=(Copy(bytes_at("weights", 0, 64), source),)),
        on_npcs([Copy(source, local), mixed(local, local, result, 1), Copy(result, source)]),
        on_npcs([Copy(source, local), mixed(local, local, result, 2), Copy(result, target)]),
        Phase(dma_out=(Copy(target, bytes_at("ddr", 0, 64)),)),
    )
    memory = new_memory()
    JitExecutor(made).run(memory, StatusWord())
    np.testing.assert_array_equal(memory.ddr[:64], memory.weights[:64] * 6)
