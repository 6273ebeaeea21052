"""Programs that run in the caller's own arrays."""

import numpy as np
import pytest

from npu.emulator.jit.executor import JitExecutor
from npu.errors import ProgramError
from npu.isa.instructions import Copy
from npu.isa.program import Phase
from npu.isa.status import StatusWord
from tests.programs import new_memory, program, tile

X, Y, SHARED = tile("ddr", 64, 8), tile("ddr", 128, 8), tile("llb", 0, 8)


def copying(source, target):
    phases = Phase(dma_in=(Copy(source, SHARED),)), Phase(dma_out=(Copy(SHARED, target),))
    return JitExecutor(program(*phases, inputs=(X,), outputs=(Y,)))


def test_the_bound_arrays_stand_in_for_ddr():
    memory, x, y = new_memory(), np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
    copying(X.along(0, range(7, -1, -1)), Y).run(memory, StatusWord(), bound=[x, y])
    np.testing.assert_array_equal(y, x[::-1])
    assert not memory.ddr.any()


@pytest.mark.usefixtures("preloaded")
@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (tile("ddr", 60, 8), Y, "partly in an input or output"),
        (X, tile("ddr", 132, 8), "partly in an input or output"),
        (Y, X, "writes an input"),
    ],
)
def test_a_program_that_would_misuse_the_arrays_is_refused(source, target, message):
    with pytest.raises(ProgramError, match=message):
        copying(source, target)


@pytest.mark.parametrize(
    "y", [np.zeros(7, np.float32), np.zeros(16, np.float32)[::2], np.frombuffer(bytes(32))]
)
def test_an_array_that_cannot_take_the_output_is_refused(y):
    with pytest.raises(ProgramError, match="not the program's"):
        copying(X, Y).run(new_memory(), StatusWord(), bound=[np.zeros(8, np.float32), y])
