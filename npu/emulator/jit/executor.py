"""Runs a program as native code, with no Python between its first instruction and its last."""

import threading
from collections.abc import Callable

import numpy as np

from npu.emulator.jit import dispatcher
from npu.emulator.jit.table import encode
from npu.emulator.jit.target import Target, host_target
from npu.isa.instructions import Gather
from npu.isa.memory import Memory, allocate
from npu.isa.program import Program
from npu.isa.status import Outcome, Status, StatusWord
from npu.isa.verifier import verify

# Calls `work(True)` on this thread, and `work(False)` on any others that can help.
Team = Callable[[Callable[[bool], None]], None]

# Waking a helper takes about as long as this much work.
_MACS_WORTH_HELP, _INSTRUCTIONS_WORTH_HELP = 5_000_000, 300


def alone(work: Callable[[bool], None]) -> None:
    work(True)


class _Scratch(threading.local):
    """Where a thread widens the MME's left operand. One per thread stays in that core's cache."""

    def __init__(self) -> None:
        self._grow(0)

    def _grow(self, size_bytes: int) -> None:
        self._bytes = allocate(size_bytes)
        self._address: int = self._bytes.ctypes.data

    def address(self, size_bytes: int) -> int:
        if len(self._bytes) < size_bytes:
            self._grow(size_bytes)
        return self._address


_scratch = _Scratch()


class JitExecutor:
    def __init__(self, program: Program, team: Team = alone, target: Target | None = None) -> None:
        verify(program)
        target = target or host_target()
        self._program = program
        self._table = encode(program, target)
        self._dispatch = dispatcher.dispatcher(target)
        totals = program.totals
        large = totals.macs > _MACS_WORTH_HELP or totals.instructions > _INSTRUCTIONS_WORTH_HELP
        self._team = team if large else alone

    def run(self, memory: Memory, word: StatusWord) -> Outcome:
        memory.check_holds(self._program)
        table = self._table
        state = np.zeros(dispatcher.STATE_WORDS, np.int64)
        state[dispatcher.BASES :] = [getattr(memory, s).ctypes.data for s in dispatcher.MEMORIES]

        # A helper that comes late finds no list to take, but still reads these arrays: the
        # closure keeps them alive.
        def work(leads: bool) -> None:
            scratch = _scratch.address(table.scratch_bytes)
            words, status = table.words.ctypes.data, word.cell.ctypes.data
            self._dispatch(words, state.ctypes.data, status, scratch, leads)

        self._team(work)
        status = word.status
        if status not in (Status.OVERFLOW, Status.BAD_INDEX):
            return Outcome(status)
        failed = table.instructions[state[dispatcher.FAILED_CALL]]
        if isinstance(failed, Gather):
            index = int(state[dispatcher.FAILURE_DETAIL])
            return Outcome(status, failed.origin, index, failed.table.shape[0])
        return Outcome(status, failed.origin)
