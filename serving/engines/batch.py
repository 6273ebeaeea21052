"""Concatenates requests into a batch, runs it, and gives each request its rows."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from npu.errors import CardFaultError, DeviceMemoryError, InputError
from npu.isa.tile import Shape
from npu.runtime.load import RunnableModel
from serving.core.tensors import Tensors
from serving.telemetry.statistics import RunTiming


@dataclass(frozen=True)
class JobResult:
    outputs: Tensors
    queue_ns: int
    run: RunTiming


@dataclass(eq=False)
class Job:
    """A request whose tensors have passed their checks."""

    inputs: Tensors
    output_names: Sequence[str]
    rows: int
    priority: int
    future: "asyncio.Future[JobResult]"
    batchable: bool = True
    queued_ns: int = field(default_factory=time.monotonic_ns)

    def __post_init__(self) -> None:
        self.size_bytes = sum(tensor.nbytes for tensor in self.inputs.values())
        self.shapes = {name: tensor.shape for name, tensor in self.inputs.items()}
        self.row_shapes = {name: shape[1:] for name, shape in self.shapes.items()}

    def shapes_at(self, rows: int) -> dict[str, Shape]:
        return {name: (rows, *shape) for name, shape in self.row_shapes.items()}


def batch_shapes(jobs: Sequence[Job]) -> dict[str, Shape]:
    return jobs[0].shapes_at(sum(job.rows for job in jobs)) if len(jobs) > 1 else jobs[0].shapes


def run_batch(
    model: RunnableModel, jobs: Sequence[Job], retry_in_fp32: bool = True
) -> list[JobResult | Exception]:
    """A result for each job. If a batch fails, its jobs are run alone, so only the bad one fails.

    The same holds for an FP16 overflow: with `retry_in_fp32`, only that job is repeated in FP32.
    """
    try:
        return list(_run(model, jobs, retry_in_fp32 and len(jobs) == 1))
    except (InputError, DeviceMemoryError) as error:
        if len(jobs) > 1:
            return [result for job in jobs for result in run_batch(model, [job], retry_in_fp32)]
        return [error]
    except Exception as error:  # Every caller must get a result, whatever went wrong.
        return [error] * len(jobs)


def _run(model: RunnableModel, jobs: Sequence[Job], retry_in_fp32: bool) -> list[JobResult]:
    started_ns = time.monotonic_ns()
    feeds = jobs[0].inputs
    if len(jobs) > 1:
        feeds = {name: np.concatenate([job.inputs[name] for job in jobs]) for name in feeds}
    names = list(dict.fromkeys(name for job in jobs for name in job.output_names))
    batched_ns = time.monotonic_ns()
    run = partial(model.run, feeds, names, retry_in_fp32=retry_in_fp32)
    outputs = _run_with_failover(model, run)
    computed_ns = time.monotonic_ns()
    parts, row = [], 0
    for job in jobs:
        own = slice(row, row + job.rows) if len(jobs) > 1 else ...
        parts.append({name: outputs[name][own] for name in job.output_names})
        row += job.rows
    unbatch_ns = time.monotonic_ns() - computed_ns
    timing = RunTiming(row, batched_ns - started_ns, computed_ns - batched_ns, unbatch_ns)
    pairs = zip(jobs, parts, strict=True)
    return [JobResult(part, started_ns - job.queued_ns, timing) for job, part in pairs]


def _run_with_failover(model: RunnableModel, run: Callable[[], Tensors]) -> Tensors:
    for _ in range(model.cluster_count):
        try:
            return run()
        except CardFaultError:
            if not model.can_run():
                raise
    return run()
