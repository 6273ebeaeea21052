"""Runs a program as native code, with no Python between its first instruction and its last."""

import threading
from array import array
from collections.abc import Callable
from ctypes import addressof
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from npu.emulator.jit import dispatcher
from npu.emulator.jit.binding import Binding
from npu.emulator.jit.llvm.target import MachineCode, Target, host_target, load
from npu.emulator.jit.table import Locate, Table, encode
from npu.isa.dtypes import Array
from npu.isa.memory import Bound, Memory, allocate
from npu.isa.program import Program
from npu.isa.status import LaunchResult, Status, StatusWord
from npu.isa.verification.verifier import verify

Work = Callable[[dispatcher.Role], None]
# Calls `work` on this thread as the leader, and on any others that can help.
Team = Callable[[Work], None]

# Waking a helper takes about as long as this much work.
_MACS_WORTH_HELP, _INSTRUCTIONS_WORTH_HELP = 5_000_000, 300


def alone(work: Work) -> None:
    work(dispatcher.LEADER)


class _Scratch(threading.local):
    """A thread's memory for temporaries, such as im2col's. It stays in that core's cache."""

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
_CLEAR_STATE = bytes(8 * dispatcher.BASES)
_FINISHED = LaunchResult()


class TableExecutor:
    """Until its first launch it is plain data, which one process can make for another.

    If its inputs and outputs are bound, it uses only the first `private_bytes` of DDR.
    """

    is_zero_copy = True

    def __init__(
        self, frame: Program, table: Table, code: MachineCode, worth_help: bool, private_bytes: int
    ) -> None:
        self._frame, self._table, self._dispatcher = frame, table, code
        self._worth_help, self._private_bytes = worth_help, private_bytes

    @cached_property
    def _loaded(self) -> tuple[Callable[..., int], Array, int]:
        """The dispatcher, given the table; the address of each kernel; and that list's own."""
        kernels = np.array([load(kernel) for kernel in self._table.kernels], np.int64)
        dispatch = dispatcher.Dispatcher(load(self._dispatcher))
        return partial(dispatch, self._table.words.ctypes.data), kernels, kernels.ctypes.data

    def run(
        self, memory: Memory, word: StatusWord, team: Team = alone, bound: Bound | None = None
    ) -> LaunchResult:
        memory.check_holds(self._frame, None if bound is None else self._private_bytes)
        table, (dispatch, _, kernels) = self._table, self._loaded
        bases = [*memory.addresses, kernels, 0, *memory.bound_addresses(self._frame, bound)]
        state = array("q", _CLEAR_STATE)
        state.extend(bases + [0] * table.item_count)

        # A helper that comes late finds nothing to take, but still reads the table and the state:
        # the closure keeps them alive.
        def work(role: dispatcher.Role) -> None:
            scratch = _scratch.address(table.scratch_bytes)
            dispatch(state.buffer_info()[0], addressof(word.cell), scratch, addressof(role))

        (team if self._worth_help else alone)(work)
        status = word.status
        if status is Status.OK:
            clipped = state[dispatcher.CLIPPED]
            return LaunchResult(clipped=clipped) if clipped else _FINISHED
        if status not in (Status.OVERFLOW, Status.BAD_INDEX):
            return LaunchResult(status)
        origin, allowed = table.labels[state[dispatcher.FAILED_LABEL]]
        index = int(state[dispatcher.FAILURE_DETAIL]) if status is Status.BAD_INDEX else 0
        return LaunchResult(status, origin, index, allowed)


class JitExecutor(TableExecutor):
    """For a scheduled program."""

    def __init__(self, program: Program, target: Target | None = None) -> None:
        verify(program)
        target, totals = target or host_target(), program.totals
        is_long = totals.macs > _MACS_WORTH_HELP or totals.instructions > _INSTRUCTIONS_WORTH_HELP
        binding = Binding(program)
        self.is_zero_copy = binding.is_possible
        table = self._encode(program, target, binding.locate)
        super().__init__(
            program.frame, table, dispatcher.dispatcher(target), is_long, program.ddr_bytes
        )

    def run(
        self, memory: Memory, word: StatusWord, team: Team = alone, bound: Bound | None = None
    ) -> LaunchResult:
        if self.is_zero_copy:
            return super().run(memory, word, team, bound)
        with memory.copying(self._frame, bound):
            return super().run(memory, word, team)

    def _encode(self, program: Program, target: Target, locate: Locate) -> Table:
        return encode(program, target, locate)


class TimedExecutor(JitExecutor):
    """Times every native kernel, for the profiler. Only one launch may be under way at a time."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.calls = tuple(self._table.entries())
        words = self._table.words
        self._table = replace(self._table, words=np.concatenate([words, np.zeros_like(words)]))
        self._dispatcher = dispatcher.dispatcher(host_target(), timed=True)
        positions = np.array([call.position for call in self.calls], np.int64)
        self._stamps = len(words) + positions + np.arange(3)[:, None]

    def stamps(self) -> Array:
        """Three rows, with a column for each call: its start and end in ns, and its thread."""
        return np.take(self._table.words, self._stamps)
