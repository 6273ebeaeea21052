"""Runs a looped program with each buffer poisoned, and between pages that may not be touched."""

import mmap
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from npu.emulator.jit import executor
from npu.emulator.jit.llvm.target import host_target
from npu.emulator.jit.looped.dispatcher import loop_dispatcher
from npu.emulator.jit.looped.table import LoopTable
from npu.isa.looped.layout import Layout
from npu.isa.looped.registers import Registers
from npu.isa.looped.verifier import verify_looped
from npu.isa.status import Status, StatusWord
from npu.runtime.device.threads import run_on_threads
from tests.support.guard_pages import guarded, pitch_of
from tests.support.poison import BYTES


class GuardedProgram:
    def __init__(self, program, weights, cpu=None):
        self._registers = registers = Registers()
        self._conditions = [registers.numbers(each) for each in verify_looped(program)]
        self._layout, self._weights, self._program = Layout(program, registers), weights, program
        self._table = LoopTable(program, cpu or host_target(), registers, self._layout)
        self._dispatcher = loop_dispatcher(cpu or host_target())

    def run(self, sizes, inputs):
        """Its outputs, or None if it does not take these sizes. They agree against both guards."""
        values = self._registers.evaluate(sizes)
        if values is None or any(values[a] < 0 and values[b] for a, b in self._conditions):
            return None
        first, second = (self._run_against(values, inputs, at_end) for at_end in (False, True))
        for one, other in zip(first, second, strict=True):
            assert one.tobytes() == other.tobytes()
        return first

    def _run_against(self, values, inputs, at_end):
        layout, poison = self._layout, BYTES[at_end]

        def buffer(data, access=mmap.PROT_READ | mmap.PROT_WRITE):
            data = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
            return guarded(data[None], pitch_of(len(data)), at_end, access)[0]

        def poisoned(size_bytes):
            return buffer(np.full(size_bytes, poison, np.uint8))

        frame = layout.frame(values, layout.addresses(values))
        regions = [buffer(data, mmap.PROT_READ) for _, data in frame.literals]
        regions += map(poisoned, layout.sizes_bytes(values)[len(regions) : layout.first_bound])
        regions += [buffer(each.tobytes(), mmap.PROT_READ) for each in inputs]
        outputs = [poisoned(tile.size_bytes) for tile in frame.outputs]
        for output, given in self._program.states.items():
            outputs[output] = regions[layout.first_bound + given] = buffer(inputs[given].tobytes())
        addresses = [each.ctypes.data for each in regions + outputs]
        table, _ = self._table.at(values, [*addresses, 0])
        weights, scratch = buffer(self._weights, mmap.PROT_READ), poisoned(table.scratch_bytes)
        memory = SimpleNamespace(
            addresses=[weights.ctypes.data, 0, 0, 0, 0],
            bound_addresses=lambda *_: addresses[layout.first_bound :],
            check_holds=lambda *_: None,
        )
        runner = executor.TableExecutor(frame, table, self._dispatcher, True, 0)
        if at_end:
            with patch.object(executor._scratch, "address", lambda _: scratch.ctypes.data):
                outcome = runner.run(memory, StatusWord())
        else:
            outcome = runner.run(memory, StatusWord(), partial(run_on_threads, 2, False))
        assert outcome.status is Status.OK
        pairs = zip(outputs, frame.outputs, strict=True)
        return [data.copy().view(tile.dtype.numpy).reshape(tile.shape) for data, tile in pairs]
