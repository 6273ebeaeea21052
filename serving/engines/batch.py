"""Running several requests as one."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from npu.errors import CardFaultError, DeviceMemoryError, InputError
from npu.isa.tile import Shape
from npu.runtime.multicluster.loading import RunnableModel
from serving.core.tensors import Tensors


@dataclass(frozen=True)
class Execution:
    """One run of a model, and the host time of joining, computing and splitting."""

    rows: int
    input_ns: int
    infer_ns: int
    output_ns: int

    @property
    def total_ns(self) -> int:
        return self.input_ns + self.infer_ns + self.output_ns


@dataclass(frozen=True)
class Answer:
    outputs: Tensors
    queue_ns: int
    execution: Execution


@dataclass(eq=False)
class Job:
    """A request whose tensors have passed their checks."""

    inputs: Tensors
    output_names: Sequence[str]
    rows: int
    priority: int
    future: "asyncio.Future[Answer]"
    may_join: bool = True
    queued_ns: int = field(default_factory=time.monotonic_ns)

    def __post_init__(self) -> None:
        self.size_bytes = sum(tensor.nbytes for tensor in self.inputs.values())
        self.shapes = {name: tensor.shape for name, tensor in self.inputs.items()}
        self.row_shapes = {name: shape[1:] for name, shape in self.shapes.items()}

    def shapes_at(self, rows: int) -> dict[str, Shape]:
        return {name: (rows, *shape) for name, shape in self.row_shapes.items()}


def joined_shapes(jobs: Sequence[Job]) -> dict[str, Shape]:
    return jobs[0].shapes_at(sum(job.rows for job in jobs)) if len(jobs) > 1 else jobs[0].shapes


def run_batch(
    model: RunnableModel, jobs: Sequence[Job], may_repeat: bool = True
) -> list[Answer | Exception]:
    """A result for each job. A batch that fails is taken apart, so that only the culprit does.

    So is one that overflows FP16: only the culprit is repeated in FP32, if it `may_repeat`.
    """
    try:
        return list(_run(model, jobs, may_repeat and len(jobs) == 1))
    except (InputError, DeviceMemoryError) as error:
        if len(jobs) > 1:
            return [result for job in jobs for result in run_batch(model, [job], may_repeat)]
        return [error]
    except Exception as error:  # Whatever it is, each caller must hear of it.
        return [error] * len(jobs)


def _run(model: RunnableModel, jobs: Sequence[Job], may_repeat: bool) -> list[Answer]:
    started_ns = time.monotonic_ns()
    feeds = jobs[0].inputs
    if len(jobs) > 1:
        feeds = {name: np.concatenate([job.inputs[name] for job in jobs]) for name in feeds}
    names = list(dict.fromkeys(name for job in jobs for name in job.output_names))
    joined_ns = time.monotonic_ns()
    is_cancelled = partial(_callers_have_left, jobs)
    run = partial(model.run, feeds, names, is_cancelled=is_cancelled, may_repeat=may_repeat)
    outputs = _run_on_a_working_cluster(model, run)
    computed_ns = time.monotonic_ns()
    parts, row = [], 0
    for job in jobs:
        own = slice(row, row + job.rows) if len(jobs) > 1 else ...
        parts.append({name: outputs[name][own] for name in job.output_names})
        row += job.rows
    split_ns = time.monotonic_ns() - computed_ns
    execution = Execution(row, joined_ns - started_ns, computed_ns - joined_ns, split_ns)
    pairs = zip(jobs, parts, strict=True)
    return [Answer(part, started_ns - job.queued_ns, execution) for job, part in pairs]


def _callers_have_left(jobs: Sequence[Job]) -> bool:
    return all(job.future.done() for job in jobs)


def _run_on_a_working_cluster(model: RunnableModel, run: Callable[[], Tensors]) -> Tensors:
    for _ in range(model.cluster_count):
        try:
            return run()
        except CardFaultError:
            if not model.can_run():
                raise
    return run()
