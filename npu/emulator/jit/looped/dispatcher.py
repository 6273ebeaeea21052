"""The native loop that runs a looped program's table. Helpers may join and leave at any time.

The table is 64-bit words:

    where the loops start, where those that repeat start, where all end; the count of passes
    for each item of the repeat: its base's number, that of its whole, its bytes
    for each loop: where it ends, its count of jobs, whether threads share them, its grid's rank;
                   for each axis, the length, a job's step and the count of steps; then its calls
    for each call: the kernel's number, the count of operands, the count of parameters, a label,
                   three masks; for each operand its base's number, two offsets and a stride for
                   each axis and one more; for each parameter, a factor and a mask of job sizes

The leading thread walks the loops, and takes each one's jobs from the front. The others take them
from the back, so that each of two threads keeps to its half of a tensor. Calls, flags and failures
are as in `jit.dispatcher`. A thread's flags are cleared when a job has other rows than its last.
"""

from npu.emulator.jit.dispatcher import BASES, HELPER, Caller, wait
from npu.emulator.jit.llvm.code import Code, Value
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import Pointer, words
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.isa.instructions import MAX_VECTOR_INPUTS, MAX_VECTOR_STEPS, PANEL
from npu.isa.verification.verifier import MAX_RANK

HEADER_WORDS, ITEM_WORDS, LOOP_WORDS, AXIS_WORDS, CALL_WORDS, OPERAND_WORDS = 4, 3, 4, 3, 7, 4
_MAX_PARAMETERS = MAX_RANK * (MAX_VECTOR_INPUTS + 3) + 3 * (MAX_VECTOR_STEPS + 1)

# Words of the launch's state. The first is the range of jobs not yet taken: end << 32 | start.
_LEFT, _LOOP, _TURN, _ENDED, _DONE = 0, 1, 2, 3, 16
_HALF_BITS = 32


@cached_kernel
def loop_dispatcher(target: Target) -> MachineCode:
    """It has the arguments of `jit.dispatcher`."""
    return _Dispatcher(target).compile()


class _Dispatcher:
    def __init__(self, target: Target) -> None:
        self._code = code = Code(target, "loops", 5)
        self._table, self._state, self._status = map(words, code.arguments[:3])
        self._role = words(code.arguments[4])
        self._leads = self._role.load_atomic() > HELPER
        self._caller = Caller(self._state, self._status, code.arguments[3])
        self._starts, self._sizes = words(code.local_words(MAX_RANK + 1)), self._caller.job_sizes
        self._parameters = words(code.local_words(_MAX_PARAMETERS))
        self._rows, self._waits = code.variable(-1), code.variable(0)

    def compile(self) -> MachineCode:
        code, table, state = self._code, self._table, self._state
        start, repeated, end, passes = table.first(HEADER_WORDS)
        with code.when(~self._leads):
            with code.repeat() as loop:
                is_dismissed = self._role.load_atomic() < HELPER
                loop.leave_if(((state + _ENDED).load_atomic() > 0) | is_dismissed)
                self._take_job()
            code.return_early(0)
        position, passed, turn = code.variable(start), code.variable(0), code.variable(0)
        with code.repeat() as loop:
            position.set(repeated.where(position.get().equals(end), position.get()))
            with code.when(position.get().equals(repeated)):
                loop.leave_if((passed.get() >= passes) | repeated.equals(end))
                self._move_items(start, passed.get())
                passed.set(passed.get() + 1)
            loop.leave_if(self._status.load_atomic() > 0)
            turn.set(turn.get() + 1)
            self._lead(position.get(), turn.get())
            position.set(table[position.get()])
        (state + _ENDED).add_atomic(code.word(1))
        return code.finish(0)

    def _move_items(self, start: Value, number: Value) -> None:
        bases = self._state + BASES
        with self._code.count(start - HEADER_WORDS, ITEM_WORDS) as at:
            item, whole, size_bytes = (self._table + HEADER_WORDS + at).first(ITEM_WORDS)
            bases[item] = bases[whole] + number * size_bytes

    def _lead(self, position: Value, turn: Value) -> None:
        code, state = self._code, self._state
        _, jobs, is_shared = (self._table + position).first(3)
        with code.when(is_shared.equals(0)), code.count(jobs) as job:
            self._run_job(position, turn, job)
        with code.when(is_shared > 0):
            state[_LOOP], state[_TURN], state[_DONE] = position, turn, code.word(0)
            (state + _LEFT).replace_atomic((state + _LEFT).load_atomic(), jobs << _HALF_BITS)
            with code.repeat() as loop:
                loop.leave_if((state + _DONE).load_atomic() >= jobs)
                self._take_job()

    def _take_job(self) -> None:
        """The leader waits for a job that has been taken, so its loop stays the current one."""
        code, state = self._code, self._state
        left = (state + _LEFT).load_atomic()
        front, back = left & (1 << _HALF_BITS) - 1, left >> _HALF_BITS
        rest = (left + 1).where(self._leads, left - (1 << _HALF_BITS))
        with code.when(front >= back):
            wait(self._waits.get())
            self._waits.set(self._waits.get() + 1)
        with code.when(front < back), code.when((state + _LEFT).replace_atomic(left, rest)):
            self._run_job(state[_LOOP], state[_TURN], front.where(self._leads, back - 1))
            (state + _DONE).add_atomic(code.word(1))
            self._waits.set(0)

    def _run_job(self, position: Value, turn: Value, job: Value) -> None:
        code, loop, caller = self._code, self._table + position, self._caller
        end, _, _, rank = loop.first(LOOP_WORDS)
        rows = (turn << _HALF_BITS) + self._locate(loop + LOOP_WORDS, rank, job)
        caller.flags.set(caller.flags.get().where(rows.equals(self._rows.get()), 0))
        self._rows.set(rows)
        at = code.variable(position + LOOP_WORDS + rank * AXIS_WORDS)
        with caller.counting_clipped(), code.repeat() as calls:
            calls.leave_if((at.get() >= end) | (self._status.load_atomic() > 0))
            call = self._table + at.get()
            _, operand_count, parameter_count = call.first(3)
            parameters_at = operand_count * (rank + OPERAND_WORDS) + CALL_WORDS
            with code.when(caller.is_due(call)):
                self._find_operands(call + CALL_WORDS, operand_count, rank)
                self._find_parameters(call + parameters_at, parameter_count)
                caller.call(call, self._parameters)
            at.set(at.get() + parameters_at + parameter_count * 2)

    def _locate(self, axes: Pointer, rank: Value, job: Value) -> Value:
        """Set the job's start and size on each axis. Gives a number for all but the last."""
        code, starts, sizes = self._code, self._starts, self._sizes
        rest, rows = code.variable(job), code.variable(0)
        with code.count(rank) as number:
            axis = rank - 1 - number
            length, step, count = (axes + axis * AXIS_WORDS).first(AXIS_WORDS)
            index = code.variable(0)
            with code.when(count > 1):
                index.set(rest.get() % count)
                rest.set(rest.get() / count)
            starts[axis] = index.get() * step
            sizes[axis] = step.intrinsic("smin", length - starts[axis])
            with code.when(number.equals(0)):
                rows.set(rest.get())
                forward = (index.get() + 1).where(index.get() + 1 < count, 0)
                backward = index.get().where(index.get() > 0, count) - 1
                starts[rank] = forward.where(self._leads, backward) * step
                sizes[rank] = (sizes[axis] + (PANEL - 1)) / PANEL
        return rows.get()

    def _find_operands(self, operands: Pointer, count: Value, rank: Value) -> None:
        code = self._code
        with code.count(count) as number:
            operand = operands + number * (rank + OPERAND_WORDS)
            base, region, offset = operand.first(3)
            address = code.variable(self._caller.base(base) + region + offset)
            with code.count((rank + 1).where(rank > 0, 0)) as axis:
                address.set(address.get() + self._starts[axis] * operand[axis + 3])
            self._caller.addresses[number] = address.get()

    def _find_parameters(self, given: Pointer, count: Value) -> None:
        code = self._code
        with code.count(count) as number:
            value, mask = map(code.variable, (given + number * 2).first(2))
            axis = code.variable(0)
            with code.repeat() as bits:
                bits.leave_if(mask.get().equals(0))
                with code.when((mask.get() & 1) > 0):
                    value.set(value.get() * self._sizes[axis.get()])
                mask.set(mask.get() >> 1)
                axis.set(axis.get() + 1)
            self._parameters[number] = value.get()
