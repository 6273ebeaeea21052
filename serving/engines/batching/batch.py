"""The batcher's step: concatenates requests, runs them, and gives each request its rows."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np

from npu.cancellation import Cancellation
from npu.errors import (
    CardFaultError,
    DeviceFullError,
    Fp16OverflowError,
    NpuError,
)
from npu.hardware.access.holder import HeldCluster
from npu.memory_budget import SMALL_BYTES, MemoryBudget
from npu.runtime.load import RunnableModel
from serving.engines.batching.job import Job
from serving.engines.engine import InferResult, Step
from serving.engines.failures import ERRORS_OF_INPUTS, with_failover, without_frames
from serving.telemetry.compilations import Compilations
from serving.telemetry.statistics import RunTiming

# A retry, in FP32 or on another NPC cluster, may compile or wait, so it is never on the loop.
_RETRIED_ERRORS = (Fp16OverflowError, DeviceFullError, CardFaultError)
# The host looks strings up one by one. This many take about a millisecond.
_QUICK_STRING_BYTES = 256 * 1024


class Batch(Step):
    """If it fails on its inputs, its jobs are run alone, so that only the bad one fails.

    The same holds for an FP16 overflow: only that job is repeated in FP32.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        model: RunnableModel,
        compilations: Compilations,
        memory: MemoryBudget,
        on_finish: Callable[["Batch"], None],
        may_fail_over: bool,
    ) -> None:
        self.jobs = jobs
        self.results: list[InferResult | Exception] = []
        self._model, self._compilations, self._memory = model, compilations, memory
        self._on_finish, self._may_fail_over = on_finish, may_fail_over
        self._cancellation = Cancellation()

    def stop_if_abandoned(self) -> None:
        if all(job.future.done() for job in self.jobs):
            self._cancellation.cancel()

    def run_if_quick(self, npc_cluster: HeldCluster) -> bool:
        first, rows = self.jobs[0], sum(job.rows for job in self.jobs)
        shapes = first.shapes_at(rows) if len(self.jobs) > 1 else first.shapes
        has_many_strings = sum(job.string_bytes for job in self.jobs) > _QUICK_STRING_BYTES
        if has_many_strings or not self._model.is_quick(shapes, npc_cluster):
            return False
        self.results = self._results(self.jobs, npc_cluster, may_retry=False)
        return not any(isinstance(each, _RETRIED_ERRORS) for each in self.results)

    def run(self, npc_cluster: HeldCluster) -> None:
        with self._cancellation.scope(), self._compilations.running(len(self.jobs)):
            self.results = self._results(self.jobs, npc_cluster, may_retry=True)

    def finish(self) -> None:
        self._on_finish(self)
        for job, result in zip(self.jobs, self.results, strict=True):
            job.resolve(result)

    def _results(
        self, jobs: Sequence[Job], npc_cluster: HeldCluster, may_retry: bool
    ) -> list[InferResult | Exception]:
        try:
            return list(self._run(jobs, npc_cluster, may_retry))
        except NpuError as error:
            if len(jobs) == 1 or not isinstance(error, ERRORS_OF_INPUTS):
                return [without_frames(error)] * len(jobs)
        except Exception as error:  # Every caller must get a result, whatever went wrong.
            return [error] * len(jobs)
        return [self._results([job], npc_cluster, may_retry)[0] for job in jobs]

    def _run(
        self, jobs: Sequence[Job], npc_cluster: HeldCluster, may_retry: bool
    ) -> list[InferResult]:
        started_ns = time.monotonic_ns()
        feeds = jobs[0].inputs
        joined_bytes = sum(job.size_bytes for job in jobs) if len(jobs) > 1 else 0
        is_large = joined_bytes > SMALL_BYTES
        with self._memory.reserve(joined_bytes, "a batch") if is_large else nullcontext():
            if len(jobs) > 1:
                feeds = {name: np.concatenate([job.inputs[name] for job in jobs]) for name in feeds}
            names = list(dict.fromkeys(name for job in jobs for name in job.output_names))
            batched_ns = time.monotonic_ns()
            if may_retry:
                run = partial(self._model.run, feeds, names, retry_in_fp32=len(jobs) == 1)
                moves = self._may_fail_over
                outputs = (
                    with_failover(self._model, npc_cluster, run) if moves else run(npc_cluster)
                )
            else:
                outputs = self._model.run(feeds, names, npc_cluster, retry_in_fp32=False)
        computed_ns = time.monotonic_ns()
        parts, row = [], 0
        for job in jobs:
            own = slice(row, row + job.rows) if len(jobs) > 1 else ...
            parts.append({name: outputs[name][own] for name in job.output_names})
            row += job.rows
        unbatch_ns = time.monotonic_ns() - computed_ns
        timing = RunTiming(row, batched_ns - started_ns, computed_ns - batched_ns, unbatch_ns)
        pairs = zip(jobs, parts, strict=True)
        return [
            InferResult(part, started_ns - job.queued_ns, timing, npc_cluster)
            for job, part in pairs
        ]
