"""Fills the card's memories with harmful bytes before every run in the tests' own process.

Fresh memory is zero, and used memory often holds the right answer from the run before. Both would
hide a read of bytes that this run has not written.
"""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np

from npu.emulator.jit import executor
from npu.emulator.reference import ReferenceExecutor
from npu.isa.memory import Memory
from npu.isa.tile import Space
from npu.runtime.device.arenas import ModelMemory
from npu.runtime.execution import host_memory, model

# The first is NaN in every float type. The second is NaN in FP16, an FP32 value that overflows
# FP16, and an index that is out of range.
BYTES = (0xFF, 0x7F)
ON_CHIP = (Space.LLB, Space.L1, Space.IM)
_BLOCK_BYTES = 1 << 14


class Poison:
    """Runs take the two bytes in turn, so two runs that depend on them disagree."""

    def __init__(self):
        self.reset()

    def reset(self):
        self._runs, self.spares_on_chip = 0, False

    @property
    def byte(self):
        return BYTES[self._runs % len(BYTES)]

    def before_run(self, memory, footprint):
        self._runs += 1
        if not self.spares_on_chip:
            for space in ON_CHIP:
                for part in footprint[space] if footprint else [slice(None)]:
                    getattr(memory, space)[..., part] = self.byte


def footprint_of(program):
    """The parts of each memory that it names. Filling all 20 MiB would take most runs' time."""
    blocks = defaultdict(set)
    for tile in {x for each in program.instructions() for x in (each.target, *each.reads)}:
        start, end = tile.extent
        if tile.space in ON_CHIP:
            blocks[tile.space].update(range(start // _BLOCK_BYTES, -(-end // _BLOCK_BYTES)))
    return {space: _slices(sorted(blocks[space])) for space in ON_CHIP}


def _slices(blocks):
    runs = np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1) if blocks else []
    return [slice(run[0] * _BLOCK_BYTES, (run[-1] + 1) * _BLOCK_BYTES) for run in runs]


@contextmanager
def poisoned_runs():
    """Gives the `Poison`. DDR is filled before the runtime puts the literals there."""
    poison = Poison()

    def with_footprint(real, self, program, *arguments, **options):
        real(self, program, *arguments, **options)
        self.footprint = footprint_of(program)

    def run(real, self, memory, *arguments, **options):
        if isinstance(memory, Memory):
            # One from another process has no footprint, and a looped one leaves the chip alone.
            is_looped = type(self) is executor.TableExecutor
            unknown = dict.fromkeys(ON_CHIP, ()) if is_looped else None
            poison.before_run(memory, getattr(self, "footprint", unknown))
        return real(self, memory, *arguments, **options)

    def ddr(real, self, ddr_bytes, host_bytes):
        memory = real(self, ddr_bytes, host_bytes)
        memory.ddr[:ddr_bytes] = poison.byte
        return memory

    def output(real, dtype, shape):
        array = real(dtype, shape)
        array.reshape(-1).view(np.uint8)[:] = poison.byte
        return array

    def scratch(real, self, size_bytes):
        address = real(self, size_bytes)
        self._bytes[:size_bytes] = poison.byte
        return address

    with ExitStack() as patches:
        for cls in (executor.JitExecutor, ReferenceExecutor):
            patches.enter_context(_around(cls, "__init__", with_footprint))
        for cls in (executor.TableExecutor, ReferenceExecutor):
            patches.enter_context(_around(cls, "run", run))
        for module in (model, host_memory):
            patches.enter_context(_around(module, "empty", output))
        patches.enter_context(_around(ModelMemory, "memory", ddr))
        patches.enter_context(_around(executor._Scratch, "address", scratch))
        yield poison


def _around(cls, name, wrapper):
    real = getattr(cls, name)
    return patch.object(cls, name, lambda *given, **named: wrapper(real, *given, **named))
