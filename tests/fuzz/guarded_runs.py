"""What a child process runs against guard pages."""

import faulthandler
import random
from functools import partial
from unittest.mock import patch

import numpy as np

import npu
from npu.emulator.jit.llvm.target import host_target
from npu.emulator.reference import ReferenceExecutor
from npu.isa.status import Status, StatusWord
from npu.isa.tile import Space
from npu.runtime.programs.executables import EXECUTORS
from tests.fuzz.random_programs import RandomProgram
from tests.support.guard_pages import GuardedExecutor


def run_program(kind, seed, target):
    made = RandomProgram(kind, random.Random(seed))
    ours, theirs = made.memory(), made.memory()
    outcome = GuardedExecutor(made.program, target).run(ours, StatusWord())
    assert outcome == ReferenceExecutor(made.program).run(theirs, StatusWord())
    if outcome.status is Status.OK:
        result = made.program.phases[-1].dma_out[-1].target
        actual, expected = result.array(ours.ddr), result.array(theirs.ddr)
        # Only Winograd's method rounds, and a wrong term would be off by a whole number.
        np.testing.assert_allclose(actual, expected, rtol=0, atol=0.01 * (kind == "convolution"))
        actual[...] = expected
        np.testing.assert_array_equal(ours.ddr, theirs.ddr)


def run_model(model, feeds, precision, target):
    with patch.dict(EXECUTORS, jit=partial(GuardedExecutor, target=target)):
        return npu.InferenceSession(model, precision).run(None, feeds)


def overrun(before, after):
    """Run a program in a DDR that is so many bytes too short at each end."""
    made = RandomProgram("copy", random.Random(0))
    executor = GuardedExecutor(made.program, host_target())
    low, high = executor.used[Space.DDR]
    executor.used[Space.DDR] = low + before, high - after
    faulthandler.disable()
    return executor.run(made.memory(), StatusWord()).status
