"""The native loop that walks a program's table. Threads may join it, and leave it, at any time.

The table is 64-bit words:

    the number of lists
    for each list: where its calls start and end; where its phase's lists start and end
    for each call: the kernel's number, the count of operands, the count of parameters, a label,
                   three masks, (memory, offset) for each operand, the parameters

A phase's lists are taken only once all earlier ones are done, so two counters are the whole
barrier. The leading thread takes them from the front and the others from the back: of two threads,
each then keeps to the same NPCs, whose memories stay in its core's cache.

A native kernel takes the operands' addresses, its parameters and some notes, and returns a status.
The notes are the detail of a failure, a running count of the clipped elements and, in a looped
program, the sizes of the job, which a kernel may shorten for the calls after it.

Calls are predicated. A thread has a word of flags, clear at the start of a phase, that say what its
scratch holds. It makes a call if none of the first mask's flags are set and all of the second's.
The call sets the third's, or clears them if the kernel returns DECLINED.

The timed dispatcher is other code, so the usual one pays nothing for it. It needs the table to be
followed by as many words again, and there, at each call's place, it writes when the call started
and ended, and which thread made it.
"""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from npu.emulator.jit.llvm.code import Code, Value, llvm_type
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import Pointer, words
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.isa.dtypes import DType
from npu.isa.instructions import MAX_VECTOR_INPUTS
from npu.isa.tile import Space
from npu.isa.verification.verifier import MAX_RANK

# A call's operands name a memory by number: one of the card's, the list of the kernels' addresses,
# the thread's own scratch or, from BOUND on, the inputs and outputs that the host has bound.
MEMORIES = {space: number for number, space in enumerate(Space)}
KERNELS, SCRATCH, BOUND = range(len(MEMORIES), len(MEMORIES) + 3)

LIST_WORDS, CALL_WORDS = 4, 7
DECLINED = -1
NOTE_CLIPPED, NOTE_SIZES = 1, 2

# The words of one launch's state. The counters have a cache line each.
_TAKEN, _DONE, FAILED_LABEL, FAILURE_DETAIL, CLIPPED, BASES = 0, 16, 32, 33, 34, 48
# The word at _TAKEN counts all the lists taken and, in its upper half, this phase's from the back.
_HALF_BITS = 32

# A wait between phases is microseconds. A longer one means that threads outnumber cores.
_SPINS, _YIELDS, _SLEEP_US = 500, 5000, 100

# A thread's part in a launch. The leader stays until the last list is done. A helper leaves after
# its current list once another thread has set its role to DISMISSED.
Role = ctypes.c_int64
HELPER, DISMISSED = 0, -1
LEADER = Role(1)

# (table, state, status word, scratch, role)
# ctypes releases the GIL for the length of the call.
Dispatcher = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)


class Caller:
    """Generates one thread's calls of native kernels, given the first CALL_WORDS of each."""

    def __init__(self, state: Pointer, status: Pointer, scratch: Value) -> None:
        self._code, self._state, self._status, self._scratch = state.code, state, status, scratch
        self.flags = self._code.variable(0)
        self.addresses = words(self._code.local_words(MAX_VECTOR_INPUTS + 3))
        self._notes = words(self._code.local_words(NOTE_SIZES + MAX_RANK + 1))
        self.job_sizes = self._notes + NOTE_SIZES

    def base(self, number: Value) -> Value:
        return self._scratch.where(number.equals(SCRATCH), self._state[number + BASES])

    def is_due(self, call: Pointer) -> Value:
        unless, needs = (call + 4).first(2)
        return (self.flags.get() & (unless | needs)).equals(needs)

    def call(self, call: Pointer, parameters: Pointer) -> None:
        code, state, flags, sets = self._code, self._state, self.flags, call[6]
        kernel = words(state[BASES + KERNELS])[call[0]]
        arguments = (each.address for each in (self.addresses, parameters, self._notes))
        result = code.call_address(kernel, *arguments)
        flags.set((flags.get() & ~sets).where(result.equals(DECLINED), flags.get() | sets))
        with code.when(result > 0), code.when(self._status.replace_atomic(code.word(0), result)):
            state[FAILED_LABEL] = call[3]
            state[FAILURE_DETAIL] = self._notes.load()

    @contextmanager
    def counting_clipped(self) -> Iterator[None]:
        self._notes[NOTE_CLIPPED] = self._code.word(0)
        yield
        with self._code.when(self._notes[NOTE_CLIPPED] > 0):
            (self._state + CLIPPED).add_atomic(self._notes[NOTE_CLIPPED])


@cached_kernel
def dispatcher(target: Target, timed: bool = False) -> MachineCode:
    code = Code(target, "dispatch", 5)
    table, state, status = map(words, code.arguments[:3])
    caller, role = Caller(state, status, code.arguments[3]), words(code.arguments[4])
    list_count, flags, leads = table[0], caller.flags, role.load_atomic() > HELPER
    waits, flagged_phase = (code.variable(0) for _ in range(2))

    with code.repeat() as loop:
        claims, done = (state + _TAKEN).load_atomic(), (state + _DONE).load_atomic()
        taken, from_back = claims & (1 << _HALF_BITS) - 1, claims >> _HALF_BITS
        loop.leave_if((done.where(leads, taken) >= list_count) | (role.load_atomic() < HELPER))
        with code.when(taken < list_count):
            first, stop = (table + 3 + taken * LIST_WORDS).first(2)
            chosen = (taken - from_back).where(leads, stop - 1 - from_back)
            from_back = from_back.where(leads, from_back + 1).where(taken + 1 < stop, 0)
            claimed = (from_back << _HALF_BITS) + taken + 1
            with (
                code.when(done >= first),
                code.when((state + _TAKEN).replace_atomic(claims, claimed)),
            ):
                flags.set(flags.get().where(flagged_phase.get().equals(first), 0))
                flagged_phase.set(first)
                # They start where the last list's calls end.
                stamps = table + table[list_count * LIST_WORDS - 2] if timed else None
                _run_list(table, chosen, caller, status, stamps)
                (state + _DONE).add_atomic(code.word(1))
                waits.set(0)
        wait(waits.get())
        waits.set(waits.get() + 1)

    return code.finish(0)


def _run_list(
    table: Pointer, list_number: Value, caller: Caller, status: Pointer, stamps: Pointer | None
) -> None:
    code = table.code
    start, end = (table + 1 + list_number * LIST_WORDS).first(2)
    position = code.variable(start)
    with caller.counting_clipped(), code.repeat() as loop:
        call = position.get()
        loop.leave_if((call >= end) | (status.load_atomic() > 0))
        _, operand_count, parameter_count = (table + call).first(3)
        operands = table + call + CALL_WORDS
        if stamps:
            stamps[call] = _now_ns(code)
        with code.when(caller.is_due(table + call)):
            with code.count(operand_count) as index:
                caller.addresses[index] = caller.base(operands[index * 2]) + operands[index * 2 + 1]
            caller.call(table + call, operands + operand_count * 2)
        if stamps:
            stamps[call + 1] = _now_ns(code)
            thread = code.call("pthread_self", llvm_type(DType.INT64))
            stamps[call + 2] = Value(code, thread, DType.INT64)
        position.set(call + CALL_WORDS + operand_count * 2 + parameter_count)


def _now_ns(code: Code) -> Value:
    timespec, clock = code.local_words(2), code.constant(time.CLOCK_MONOTONIC, DType.INT32)
    code.call("clock_gettime", llvm_type(DType.INT32), clock.raw, timespec.raw)
    seconds, nanoseconds = words(timespec).first(2)
    return seconds * 1_000_000_000 + nanoseconds


def wait(waits: Value) -> None:
    code, c_int = waits.code, llvm_type(DType.INT32)
    if code.target.is_x86:
        code.call("llvm.x86.sse2.pause", ir.VoidType())
    else:  # Arm's own hint, `yield`, takes no time on most cores. This barrier takes a little.
        code.call("llvm.aarch64.isb", ir.VoidType(), code.constant(15, DType.INT32).raw)
    with code.when(waits > _SPINS):
        code.call("sched_yield", c_int)
    with code.when(waits > _SPINS + _YIELDS):
        code.call("usleep", c_int, code.constant(_SLEEP_US, DType.INT32).raw)
