"""Runs a model with timed native kernels, and records which programs it launches."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.emulator.jit.executor import Team, TimedExecutor, alone
from npu.emulator.timing.pmu import Cycles
from npu.emulator.timing.simulation import simulate
from npu.emulator.timing.totals import busy_cycles
from npu.isa.dtypes import Array
from npu.isa.memory import Bound, Memory
from npu.isa.origins import node_of
from npu.isa.program import Program
from npu.isa.status import LaunchResult, Status, StatusWord
from npu.profiling.recording.modelled import ModelledUsage, sum_up
from npu.runtime.execution.model import LoadedModel
from npu.runtime.programs.executables import Executable, Variant, gc_paused, work_of

# A loop may launch programs without end. All count in the sums, but only the first are drawn.
MAX_SPANS = 500_000
MAX_LAUNCHES = 1000


@dataclass
class ProgramTally:
    """All the launches of one program in a run. Host time is in the order of `modelled`."""

    modelled: ModelledUsage
    spans: int
    extrapolated: bool
    int8: bool
    group_ns: Array
    node_ns: Array
    launches: int = 0


@dataclass
class RecordedRun:
    """`launches` has the first ones, with timestamps. `host_ns` excludes the profiler's work."""

    start_ns: int = field(default_factory=time.monotonic_ns)
    host_ns: int = 0
    threads: set[int] = field(default_factory=set)
    tallies: dict[Variant, ProgramTally] = field(default_factory=dict)
    launches: list[tuple["ProfilingExecutor", Array]] = field(default_factory=list)
    spans: int = 0
    overhead_ns: int = 0


class ProfilingExecutor(TimedExecutor):
    """An executor that reports each successful launch to the recorder."""

    def __init__(self, program: Program, variant: Variant, recorder: "Recorder") -> None:
        super().__init__(program)
        self.program, self.variant, self._recorder = program, variant, recorder
        self.timeline = simulate(program)
        self.modelled = sum_up(program, self.timeline)
        numbers = {name: number for number, name in enumerate(self.modelled.nodes)}
        self.call_nodes = np.array([numbers[node_of(x.origin)] for x in self.calls], np.int64)
        groups = [program.phases[call.phase].group for call in self.calls]
        self.call_groups = np.array(groups, np.int64)

    def run(
        self, memory: Memory, word: StatusWord, team: Team = alone, bound: Bound | None = None
    ) -> LaunchResult:
        outcome = super().run(memory, word, team, bound)
        if outcome.status is Status.OK:
            start_ns, run = time.monotonic_ns(), self._recorder.current
            self._note(run)
            run.overhead_ns += time.monotonic_ns() - start_ns
        return outcome

    def _note(self, run: RecordedRun) -> None:
        if self.variant not in run.tallies:
            groups, nodes = np.zeros(len(self.modelled.groups)), np.zeros(len(self.modelled.nodes))
            extrapolated = self._recorder.extrapolated[self.variant]
            facts = len(self.timeline.events), extrapolated, self.program.totals.int8_macs > 0
            run.tallies[self.variant] = ProgramTally(self.modelled, *facts, groups, nodes)
        tally, stamps = run.tallies[self.variant], self.stamps()
        starts, ends, threads = stamps
        tally.launches += 1
        tally.group_ns += np.bincount(self.call_groups, ends - starts, len(tally.group_ns))
        tally.node_ns += np.bincount(self.call_nodes, ends - starts, len(tally.node_ns))
        run.threads.update(np.unique(threads).tolist())
        if run.spans < MAX_SPANS and len(run.launches) < MAX_LAUNCHES:
            stamps[:2] -= run.start_ns + run.overhead_ns
            run.launches.append((self, stamps))
            run.spans += len(self.timeline.events)


class Recorder:
    def __init__(self, compiled: CompiledModel) -> None:
        self._compiled = compiled
        self.extrapolated: dict[Variant, bool] = {}
        self.current = RecordedRun()

    @gc_paused()
    def make(self, variant: Variant) -> Executable:
        """Stored programs are not used: a profile relies on the schedule, which is not verified."""
        start_ns, (sizes, spec, half, segment) = time.monotonic_ns(), variant
        program = self._compiled.lower(dict(sizes), spec, half, segment)
        executor = ProfilingExecutor(program, variant, self)
        cycles = Cycles(executor.timeline.cycles, busy_cycles(executor.timeline.events, spec))
        work = work_of(program.totals, cycles, self._compiled.precision == "fp32" or not half)
        self.extrapolated[variant] = work.extrapolated_cycles > 0
        self.current.overhead_ns += time.monotonic_ns() - start_ns
        return Executable(program.frame, program.totals, executor, work)

    def median_run(self, model: LoadedModel, feeds: Mapping[str, Array], runs: int) -> RecordedRun:
        """The median of `runs` runs, after a warm-up that compiles and links the programs."""
        model.run(feeds)
        timed = []
        for _ in range(runs):
            self.current = run = RecordedRun()
            model.run(feeds)
            run.host_ns = time.monotonic_ns() - run.start_ns - run.overhead_ns
            timed.append(run)
        return sorted(timed, key=lambda run: run.host_ns)[(runs - 1) // 2]
