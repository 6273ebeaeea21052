"""Programs that run in the caller's own arrays."""

import numpy as np
import pytest

from npu.emulator.jit.executor import JitExecutor
from npu.errors import ProgramError
from npu.isa.instructions import Copy
from npu.isa.program import Phase
from npu.isa.status import StatusWord
from tests.support.programs import new_memory, program, tile

X, Y, SHARED = tile("ddr", 64, 8), tile("ddr", 128, 8), tile("llb", 0, 8)


def copying(source, target):
    phases = Phase(dma_in=(Copy(source, SHARED),)), Phase(dma_out=(Copy(SHARED, target),))
    return JitExecutor(program(*phases, inputs=(X,), outputs=(Y,)))


def test_the_bound_arrays_stand_in_for_ddr():
    memory, x, y = new_memory(), np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
    copying(X.along(0, range(7, -1, -1)), Y).run(memory, StatusWord(), bound=[x, y])
    np.testing.assert_array_equal(y, x[::-1])
    assert not memory.ddr.any()


def test_a_program_that_writes_over_its_input_gets_a_copy_of_it():
    there = Phase(dma_in=(Copy(X, SHARED),)), Phase(dma_out=(Copy(SHARED, Y),))
    backwards = Phase(dma_out=(Copy(SHARED.along(0, range(7, -1, -1)), X),))
    x, y = np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
    executor = JitExecutor(program(*there, backwards, inputs=(X,), outputs=(Y,)))
    executor.run(new_memory(), StatusWord(), bound=[x, y])
    assert x.tolist() == y.tolist() == list(range(8))


def test_a_tile_that_spans_two_inputs_finds_both():
    halves = (X.along(0, range(4)), X.along(0, range(4, 8)))
    phases = Phase(dma_in=(Copy(X, SHARED),)), Phase(dma_out=(Copy(SHARED, Y),))
    bound = [np.ones(4, np.float32), np.full(4, 2, np.float32), np.zeros(8, np.float32)]
    executor = JitExecutor(program(*phases, inputs=halves, outputs=(Y,)))
    executor.run(new_memory(), StatusWord(), bound=bound)
    assert bound[-1].tolist() == [1] * 4 + [2] * 4


@pytest.mark.parametrize(
    "y", [np.zeros(7, np.float32), np.zeros(16, np.float32)[::2], np.frombuffer(bytes(32))]
)
def test_an_array_that_cannot_take_the_output_is_refused(y):
    with pytest.raises(ProgramError, match="not the program's"):
        copying(X, Y).run(new_memory(), StatusWord(), bound=[np.zeros(8, np.float32), y])
