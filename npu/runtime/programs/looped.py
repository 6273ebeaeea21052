"""A looped program, which can be launched at any sizes that meet the verifier's conditions."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import compress

from npu.compiler.lowering.phasing.waves import MAX_TILES
from npu.compiler.lowering.scheduled import check_fits
from npu.emulator.jit.executor import JitExecutor, TableExecutor
from npu.emulator.jit.llvm.target import host_target, load
from npu.emulator.jit.looped.dispatcher import loop_dispatcher
from npu.emulator.jit.looped.table import LoopTable
from npu.emulator.timing.loops import LoopTimer
from npu.errors import DeviceMemoryError, ModelError
from npu.isa.looped.layout import Footprint, Layout
from npu.isa.looped.program import LoopedProgram
from npu.isa.looped.registers import Registers
from npu.isa.looped.unrolling import unrolled
from npu.isa.looped.verifier import verify_looped
from npu.runtime.programs.executables import EXECUTORS, Executable, Executor, work_of

# Minutes of work. With broadcasting, a small model can ask for far more.
MAX_TRIPS = 5_000_000


class LoopedExecutable:
    """For the JIT it can be pickled, so that one process can compile it for another."""

    def __init__(self, program: LoopedProgram, executor: str, in_fp32: bool) -> None:
        self._registers = registers = Registers()
        conditions = verify_looped(program)
        self._margins = registers.reader(each.margin for each in conditions)
        self._extents = registers.reader(each.extent for each in conditions)
        self._layout, self._timer = Layout(program, registers), LoopTimer(program, registers)
        self._spec, self._in_fp32, self._executor = program.spec, in_fp32, executor
        self._held_bytes = program.weights_bytes - program.foreign_bytes
        self._states = program.states
        self._form: LoopedProgram | LoopTable = program
        if EXECUTORS[executor] is JitExecutor:
            self._form = LoopTable(program, host_target(), registers, self._layout)
            self._dispatcher = loop_dispatcher(host_target())

    def load(self) -> None:
        """Link its machine code into this process now, and not at the first launch."""
        if isinstance(self._form, LoopTable):
            for kernel in (self._dispatcher, *self._form.kernels):
                load(kernel)

    def footprint(self, sizes: Mapping[str, int]) -> Footprint | None:
        """The memory that it needs at these sizes, or None if it does not support them."""
        if (values := self._values(sizes)) is None:
            return None
        return self._layout.footprint(self._layout.addresses(values))

    def takes(self, sizes: Mapping[str, int]) -> bool:
        """Whether `at` will give an executable, or say why the card is too small for one."""
        try:
            return self.at(sizes) is not None
        except (DeviceMemoryError, ModelError):
            return True

    def at(self, sizes: Mapping[str, int]) -> Executable | None:
        """Bind these sizes. None if it does not support them; NpuError if the card is too small."""
        if (values := self._values(sizes)) is None:
            return None
        addresses = self._layout.addresses(values)
        check_fits(self._spec, self._held_bytes, addresses[-1])
        totals, cycles, trips = self._timer.count(values)
        if trips > (most := MAX_TRIPS if isinstance(self._form, LoopTable) else MAX_TILES):
            raise ModelError(f"the program would have over {most} tiles; use a smaller batch")
        with suppress(OverflowError):  # An empty tensor's other lengths can be anything.
            frame = self._layout.frame(values, addresses)
            runner: Executor
            if isinstance(self._form, LoopTable):
                table, is_shared = self._form.at(values, addresses)
                private_bytes = self._layout.footprint(addresses).private_bytes
                runner = TableExecutor(frame, table, self._dispatcher, is_shared, private_bytes)
            else:
                runner = EXECUTORS[self._executor](unrolled(self._form, sizes))
            work = work_of(totals, cycles, self._in_fp32)
            return Executable(frame, totals, runner, work, self._states)
        return None

    def _values(self, sizes: Mapping[str, int]) -> list[int] | None:
        values = self._registers.evaluate(sizes)
        if values is None:
            return None
        margins = compress(self._margins(values), self._extents(values))
        return values if min(margins, default=0) >= 0 else None
