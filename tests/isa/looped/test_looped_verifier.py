"""What the verifier proves of a looped program, and what it leaves to each launch."""

from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.errors import ProgramError
from npu.hardware.spec import STCP920
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.instructions import Vector
from npu.isa.looped.program import (
    Capacity,
    Item,
    LoopedProgram,
    Repeat,
    Temporary,
    TileLoop,
    buffer_tile,
)
from npu.isa.looped.unrolling import unrolled
from npu.isa.looped.verifier import verify_looped
from npu.isa.verification.verifier import verify
from npu.runtime.programs.signature import Signature
from tests.support.free_graphs import FreeGraph

N, M = dims.symbol("n"), dims.symbol("m")
X, Y, A, B = (buffer_tile(number, DType.FP32, (N, 4)) for number in range(4))


def copy(source, target, capacity=1000):
    return TileLoop(Vector(target.shape, (source,), (), (), (), target), None, Capacity(capacity))


def program(*loops, slots=(0, 1), **others):
    temporaries = tuple(map(Temporary, (A, B), slots))
    return LoopedProgram(STCP920, loops, (X,), (Y,), temporaries=temporaries, **others)


def takes(looped, **sizes):
    conditions = verify_looped(looped)
    try:
        values = [[dims.evaluate(each, sizes) for each in pair] for pair in conditions]
    except ValueError:
        return False
    return not any(margin < 0 and extent for margin, extent in values)


def test_algebra_alone_proves_a_plain_program():
    conditions = verify_looped(program(copy(X, A), copy(A, B), copy(B, Y), slots=(0, 0)))
    assert conditions == (((N - 1), 4 * N),)  # That it has rows, unless it has no elements.


def test_a_slice_is_taken_only_while_it_ends_inside_its_tensor():
    y = buffer_tile(1, DType.FP32, (M, 4))
    looped = LoopedProgram(STCP920, (copy(X.sliced(0, 2, M), y),), (X,), (y,))
    assert [takes(looped, n=5, m=m) for m in (0, 3, 4)] == [True, True, False]
    assert takes(looped, n=0, m=0)


def test_the_parts_of_a_concatenation_initialise_it_together():
    left, right = (copy(X.sliced(1, n, 2), A.sliced(1, n, 2)) for n in (0, 2))
    assert takes(program(left, right, copy(A, Y)), n=3)
    with pytest.raises(ProgramError, match="uninitialised"):
        verify_looped(program(left, left, copy(A, Y)))


def test_an_output_whose_last_rows_are_not_written_is_taken_only_without_them():
    looped = program(copy(X.sliced(0, 0, M), Y.sliced(0, 0, M)))
    assert [takes(looped, n=5, m=m) for m in (4, 5, 6)] == [False, True, False]


@pytest.mark.parametrize(
    ("looped", "message"),
    [
        (program(copy(A, Y)), "uninitialised"),
        (program(copy(X, A)), "nothing writes all of output 0"),
        (program(copy(X, Y), copy(Y, X)), "read-only"),
        (program(copy(X, A), copy(X, B), copy(A, Y), slots=(0, 0)), "uninitialised"),
        (program(copy(X, Y), copy(Y.sliced(1, 3, 4, -1), Y)), "overlaps the operand"),
        (program(copy(X, Y, capacity=1 << 20)), "overruns L1"),
        (program(copy(X.sliced(0, 0, M), Y)), "the shapes differ"),
        (program(copy(X._replace(address=X.address + 2), Y)), "misaligned"),
        (program(copy(buffer_tile(9, DType.FP32, X.shape), Y)), "in no buffer"),
        (program(copy(X, Y), repeat=Repeat(0, M, ())), "nothing writes all of output 0"),
        (
            program(
                copy(X, Y),
                copy(X, A),
                copy(A, Y),
                copy(X, B),
                slots=(0, 0),
                repeat=Repeat(2, M, ()),
            ),
            "uninitialised",
        ),
    ],
)
def test_a_program_that_no_lengths_make_safe_is_rejected(looped, message):
    with pytest.raises(ProgramError, match=message):
        verify_looped(looped)


def test_a_target_that_overlaps_itself_is_taken_at_no_lengths():
    looped = program(copy(X, Y), copy(X, Y._replace(strides=(2, 1))))
    assert not any(takes(looped, n=n) for n in range(1, 5))


def test_a_repeat_must_have_a_pass_for_each_item():
    row, result = (buffer_tile(number, DType.FP32, (4,)) for number in (4, 5))
    looped = program(copy(row, result), repeat=Repeat(0, M, (Item(row, X), Item(result, Y))))
    assert [takes(looped, n=3, m=m) for m in (2, 3, 4)] == [False, True, False]


def spoilt(looped, rng):
    """With one tile moved, stretched or sent to another buffer, or one loop or slot changed."""
    loops, number = list(looped.loops), rng.integers(len(looped.loops))
    chosen = loops[number].tiles[rng.integers(len(loops[number].tiles))]
    strides, size = list(chosen.strides), chosen.dtype.size_bytes
    if strides:
        strides[rng.integers(len(strides))] += int(rng.choice([-1, 1, 7]))
    other = looped.buffers[rng.integers(len(looped.buffers))]
    tiles = [
        chosen._replace(address=chosen.address + int(rng.choice([-1, 1, 64])) * size),
        chosen._replace(strides=tuple(strides)),
        chosen.at(other.space, other.address),
    ]
    if (kind := rng.integers(5)) < len(tiles):
        loops[number] = loops[number].with_tiles(lambda x: tiles[kind] if x is chosen else x)
    elif kind == len(tiles):
        del loops[number]
    else:
        slots = [x._replace(slot=x.slot * (rng.random() > 0.2)) for x in looped.temporaries]
        return replace(looped, temporaries=tuple(slots))
    return replace(looped, loops=tuple(loops))


def test_whatever_it_accepts_unrolls_to_a_program_that_the_exact_verifier_accepts():
    accepted = rejected = 0
    for seed in range(25):
        graph, rng = FreeGraph(seed, layers=3), np.random.default_rng(seed)
        compiled = npu.compile(graph.model)
        honest = replace(compiled.lower_looped(None, STCP920), conditions=())
        for _ in range(20):
            looped = spoilt(honest, rng)
            sizes = dict(Signature(compiled.graph).check_tensors(graph.feeds(rng)))
            try:
                is_taken = takes(looped, **sizes)
            except ProgramError:
                is_taken = False
            if is_taken:
                verify(unrolled(looped, sizes))
            accepted, rejected = accepted + is_taken, rejected + (not is_taken)
    assert min(accepted, rejected) > 50
