"""Runs one program on a leased NPC cluster, and counts its work there."""

import time
import weakref
from functools import partial

from npu.hardware.access.holder import HeldCluster
from npu.hardware.state.slots import Counters
from npu.isa.memory import Bound, Memory
from npu.isa.program import Totals
from npu.isa.status import LaunchResult, Status, StatusWord
from npu.runtime.device.background import run_interruptibly
from npu.runtime.device.clock import card_clock
from npu.runtime.device.threads import run_on_threads, start_threads
from npu.runtime.device.watchdog import watchdog
from npu.runtime.programs.executables import Executable, Executor

# Each is some tens of milliseconds on a slow core, so a hand-over between threads adds little.
_LONG_MACS, _LONG_BYTES = 1_000_000_000, 200_000_000
_LONG_VME_OPERATIONS, _LONG_INSTRUCTIONS = 30_000_000, 500_000
_NO_WORK = Counters()
# A program that those would call long, but whose last launch took less than this, is not.
_QUICK_NS = 20_000_000
_were_quick: weakref.WeakSet[Executor] = weakref.WeakSet()


def prepare_threads(threads: int) -> None:
    """Start now what the first launch would: on a busy host, each thread takes milliseconds."""
    watchdog.start()
    start_threads(threads)


def execute(
    executable: Executable, memory: Memory, bound: Bound, cluster: HeldCluster, threads: int
) -> LaunchResult:
    """Run a program under the watchdog. Count its host time and, if it succeeds, its work."""
    may_be_long = _is_long(executable.totals)
    is_long = may_be_long and executable.executor not in _were_quick
    team = partial(run_on_threads, threads, is_long)

    def run(word: StatusWord) -> LaunchResult:
        if not is_long:
            return executable.executor.run(memory, word, team, bound)
        natively = partial(executable.executor.run, memory, word, team, bound)
        return run_interruptibly(natively, word.cancel)

    work = _NO_WORK
    start_ns = time.perf_counter_ns()
    try:
        outcome = watchdog.run(cluster, run)
        if outcome.status is Status.OK:
            work = executable.work
            card_clock.run_program(work.cycles, cluster)
        return outcome
    finally:
        elapsed_ns = time.perf_counter_ns() - start_ns
        cluster.record(Counters(elapsed_ns, *work[1:]))
        if may_be_long:
            is_quick = work is not _NO_WORK and elapsed_ns < _QUICK_NS
            (_were_quick.add if is_quick else _were_quick.discard)(executable.executor)


def _is_long(totals: Totals) -> bool:
    return (
        totals.macs > _LONG_MACS
        or totals.dma_bytes + totals.mte_bytes > _LONG_BYTES
        or totals.vme_operations > _LONG_VME_OPERATIONS
        or totals.instructions > _LONG_INSTRUCTIONS
    )
