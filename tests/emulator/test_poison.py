"""The suite's own poison reaches every memory, so that a stale read cannot pass for a right one."""

import numpy as np
import pytest

import npu
from npu.emulator.jit import executor
from npu.isa.instructions import Copy, Vector
from npu.isa.program import Phase
from npu.isa.status import StatusWord
from npu.isa.verification import verifier
from npu.runtime.programs.executables import EXECUTORS
from tests.support.onnx_models import ModelBuilder, normal
from tests.support.poison import BYTES
from tests.support.programs import elements, new_memory, on_npcs, program, tile

LLB, L1, IM, DDR = (tile(space, 40_000, 8) for space in ("llb", "l1", "im", "ddr"))
READERS = {"im": [Vector((8,), (IM,), (), (), (), L1), Copy(L1, LLB)], "l1": [Copy(L1, LLB)]}


@pytest.fixture
def unverified(monkeypatch):
    monkeypatch.setattr(verifier, "find_uninitialised_use", lambda program: None)


@pytest.mark.usefixtures("unverified")
@pytest.mark.parametrize("name", EXECUTORS)
@pytest.mark.parametrize("space", ["llb", "l1", "im"])
def test_a_stale_read_on_the_chip_finds_each_poison_in_turn(name, space):
    made = program(on_npcs([], READERS.get(space, [])), Phase(dma_out=(Copy(LLB, DDR),)))
    runner, memory, found = EXECUTORS[name](made), new_memory(), set()
    for _ in BYTES:
        runner.run(memory, StatusWord())
        found.add(elements(memory, DDR).tobytes())
    assert found == {bytes([byte]) * DDR.size_bytes for byte in BYTES}


@pytest.mark.usefixtures("unverified")
def test_an_output_that_is_not_written_is_poison(monkeypatch):
    monkeypatch.setattr("npu.compiler.lowering.scheduled.phases_of", lambda *_: ())
    m = ModelBuilder()
    session = npu.InferenceSession(m.build(m.Exp(m.input("x", [3]))), "fp32")
    (y,) = session.run(None, {"x": normal(3)})
    assert y.tobytes() == bytes(BYTES[:1]) * y.nbytes


def test_the_scratch_is_poisoned_whenever_a_thread_takes_it(poison):
    executor._scratch.address(100)
    np.testing.assert_array_equal(executor._scratch._bytes[:100], poison.byte)
