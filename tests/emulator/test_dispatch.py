"""Whole programs: the status word, and threads."""

import threading

import numpy as np
import pytest

import npu
from npu.emulator.jit.dispatcher import HELPER, LEADER, Role
from npu.emulator.jit.executor import JitExecutor
from npu.emulator.reference import ReferenceExecutor
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Gather
from npu.isa.memory import Memory
from npu.isa.program import Phase
from npu.isa.status import LaunchResult, Status, StatusWord
from tests.support.onnx_models import ModelBuilder, normal
from tests.support.programs import elements, new_memory, program, tile

both_executors = pytest.mark.parametrize("executor", [JitExecutor, ReferenceExecutor])

TABLE, INDICES = tile("weights", 0, 5, 3, dtype=DType.INT32), tile("ddr", 0, 3, dtype=DType.INT64)
ROWS, RESULT = tile("llb", 0, 3, 3, dtype=DType.INT32), tile("ddr", 64, 3, 3, dtype=DType.INT32)
LOOKUP = program(
    Phase(dma_in=(Gather(TABLE, INDICES, ROWS, "lookup"),)),
    Phase(dma_out=(Copy(ROWS, RESULT),)),
    inputs=(INDICES,),
)


@both_executors
def test_negative_indices_count_from_the_end(executor):
    memory = new_memory()
    elements(memory, INDICES)[:] = [4, -5, -1]
    assert executor(LOOKUP).run(memory, StatusWord()) == LaunchResult()
    np.testing.assert_array_equal(elements(memory, RESULT), elements(memory, TABLE)[[4, 0, 4]])


@both_executors
@pytest.mark.parametrize("index", [5, -6, 2**62, -(2**63)])
def test_an_index_out_of_range_stops_the_program(executor, index):
    memory = new_memory()
    elements(memory, INDICES)[:] = [1, index, 2]
    outcome = executor(LOOKUP).run(memory, StatusWord())
    assert outcome == LaunchResult(Status.BAD_INDEX, "lookup", index, range(-5, 5))
    assert not elements(memory, RESULT).any()


@both_executors
@pytest.mark.parametrize("reason", [Status.CANCELLED, Status.CARD_FAULT])
def test_the_host_can_stop_a_program_through_its_status_word(executor, reason):
    memory, word = new_memory(), StatusWord()
    word.stop(reason)
    assert executor(LOOKUP).run(memory, word) == LaunchResult(reason)
    assert not elements(memory, RESULT).any()


def layers():
    m = ModelBuilder()
    x = m.input("x", [200, 300])
    for seed in range(6):
        x = m.Softmax(m.Add(m.MatMul(x, normal(300, 300, seed=seed)), normal(300)))
    return npu.compile(m.build(x))


def test_any_number_of_threads_give_the_same_bits():
    compiled = layers()
    (layered,) = compiled.programs
    results, team_sizes = set(), []
    for count in (1, 2, 5):

        def team(work, count=count):
            helpers = [
                threading.Thread(target=work, args=(Role(HELPER),)) for _ in range(count - 1)
            ]
            for helper in helpers:
                helper.start()
            work(LEADER)
            for helper in helpers:
                helper.join()
            team_sizes.append(count)

        executor = JitExecutor(layered)
        for _ in range(5):
            memory = Memory.for_cluster(layered.spec, compiled.weights, layered.ddr_bytes)
            elements(memory, layered.inputs[0])[:] = normal(200, 300)
            assert executor.run(memory, StatusWord(), team) == LaunchResult()
            results.add(elements(memory, layered.outputs[0]).tobytes())
    assert (len(results), set(team_sizes)) == (1, {1, 2, 5})
