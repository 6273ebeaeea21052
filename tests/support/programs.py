"""Programs written by hand, and memory to run them in."""

import numpy as np

from npu.emulator.reference import ReferenceExecutor
from npu.errors import ProgramError
from npu.hardware.spec import STCP920
from npu.isa.dtypes import DType
from npu.isa.memory import Memory, allocate
from npu.isa.program import Phase, Program
from npu.isa.status import Status, StatusWord
from npu.isa.tile import Space, Tile
from npu.isa.verification.verifier import verify

DDR_BYTES = WEIGHTS_BYTES = 1 << 16


def tile(space, address, *shape, dtype=DType.FP32):
    return Tile.dense(Space(space), address, dtype, shape)


def on_npcs(*lists):
    return Phase(npcs=tuple(map(tuple, lists)))


def program(*phases, inputs=(), outputs=()):
    return Program(STCP920, phases, inputs, outputs, (), DDR_BYTES, WEIGHTS_BYTES)


def is_valid_phase(phase):
    """Whether the verifier would accept it, after phases that initialise what it reads."""
    try:
        verify(program(phase))
    except ProgramError as error:
        return "uninitialised" in str(error)  # That is checked last.
    return True


def new_memory():
    memory = Memory.for_cluster(STCP920, allocate(WEIGHTS_BYTES), DDR_BYTES)
    memory.weights[:] = np.random.default_rng(0).integers(0, 256, WEIGHTS_BYTES)
    return memory


def elements(memory, of, npc=0):
    return of.array(memory.of(of.space, npc))


def interpreted(exact, weights, inputs):
    """The outputs of a scheduled or unrolled program, from the reference interpreter."""
    memory = Memory.for_cluster(exact.spec, weights, exact.ddr_bytes)
    for address, data in exact.literals:
        memory.ddr[address : address + len(data)] = np.frombuffer(data, np.uint8)
    outputs = [np.empty(each.shape, each.dtype.numpy) for each in exact.outputs]
    result = ReferenceExecutor(exact).run(memory, StatusWord(), bound=[*inputs, *outputs])
    assert result.status is Status.OK
    return outputs
