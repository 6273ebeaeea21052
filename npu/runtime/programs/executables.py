"""Executables: programs for one set of sizes, each with its executor and its counts of work."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from npu.compiler.compiled import CompiledModel
from npu.emulator.jit.executor import JitExecutor, TableExecutor
from npu.emulator.reference import ReferenceExecutor
from npu.emulator.timing.pmu import Cycles, count_cycles, is_extrapolated
from npu.errors import InputError, quoted
from npu.hardware.spec import CardSpec
from npu.hardware.state.slots import Counters
from npu.isa import dims
from npu.isa.program import Program, Totals
from npu.progress import working_on
from npu.runtime.programs.signature import Sizes

Executor = TableExecutor | ReferenceExecutor
EXECUTORS: dict[str, Callable[[Program], Executor]] = {
    "jit": JitExecutor,
    "reference": ReferenceExecutor,
}


def check_executor(name: str) -> None:
    if not isinstance(name, str) or name not in EXECUTORS:
        raise InputError(f"executor must be {' or '.join(EXECUTORS)}, not {quoted(name)}")


class Variant(NamedTuple):
    """A program's cache key: each symbol's value, the card, and whether activations are FP16.

    For a segment with symbols, empty `sizes` ask for a program that is tuned for typical ones.
    """

    sizes: Sizes
    spec: CardSpec
    half: bool
    segment: int = 0


class Executable(NamedTuple):
    frame: Program
    totals: Totals
    executor: Executor
    work: Counters  # What a launch adds to the cluster's counters, besides host time.
    states: Mapping[int, int] = {}  # As `LoopedProgram.states`.


_gc_pauses: list[None] = []


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector: scanning a large program's objects took 30% of compile time."""
    if not gc.isenabled():
        yield
        return
    _gc_pauses.append(None)
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _gc_pauses.clear()


# The thread that would resume it does not exist in a forked child.
os.register_at_fork(after_in_child=lambda: gc.enable() if _gc_pauses else None)


@gc_paused()
def make_executable(compiled: CompiledModel, executor: str, variant: Variant) -> Executable:
    """Compile the scheduled program for exactly these sizes."""
    sizes, spec, half, segment = variant
    with working_on("Compiling the program for these shapes"):
        stored = stored_program(compiled, variant)
        program = stored or compiled.lower(dict(sizes), spec, half, segment)
        runner = EXECUTORS[executor](program)  # Verifies it, which the timing model assumes.
        cycles = count_cycles(program)
    work = work_of(program.totals, cycles, compiled.precision == "fp32" or not half)
    return Executable(program.frame, program.totals, runner, work)


def work_of(totals: Totals, cycles: Cycles, in_fp32: bool) -> Counters:
    return Counters(
        instructions=totals.instructions,
        macs=totals.macs,
        ddr_bytes=totals.dma_bytes,
        mte_bytes=totals.mte_bytes,
        vme_operations=totals.vme_operations,
        cycles=round(cycles.total),
        extrapolated_cycles=round(cycles.total) if is_extrapolated(totals, in_fp32) else 0,
        **{f"{engine}_cycles": round(busy) for engine, busy in cycles.busy.items()},
    )


def stored_program(compiled: CompiledModel, variant: Variant) -> Program | None:
    """The program for this variant that was saved with the model, if there is one."""
    graph, sizes = compiled.graph, dict(variant.sizes)
    if not (compiled.programs and graph.is_straight_line and variant.half):
        return None
    inputs = [(x.dtype, tuple(dims.evaluate(n, sizes) for n in x.shape)) for x in graph.inputs]
    for program in compiled.programs:
        if program.spec == variant.spec and [(x.dtype, x.shape) for x in program.inputs] == inputs:
            return program
    return None
