"""Waves: what graph scheduling hands to the tiler."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from npu.compiler.primitives import Contract, Scatter
from npu.compiler.schedule.budget import Budget
from npu.compiler.schedule.kernels import Kernel
from npu.compiler.schedule.matmul_tiles import matmul_jobs
from npu.compiler.schedule.phases import PhaseBuilder
from npu.compiler.schedule.scatter_tiles import scatter_jobs
from npu.compiler.schedule.steps import Job
from npu.compiler.schedule.vector_tiles import vector_jobs
from npu.errors import ModelError
from npu.hardware.spec import CardSpec
from npu.isa.program import Phase
from npu.isa.schedule import Occupancy

# Over a hundred times what ResNet-50 needs for one image.
MAX_STEPS = 500_000
_EMPTY = Occupancy()


@dataclass(frozen=True)
class Wave:
    """One placed kernel that all NPCs share or, if `private`, one for each of the first NPCs."""

    kernels: tuple[Kernel, ...]
    private: bool = False
    free_llb: range = range(0)  # For transit.
    free_l1: range | None = None  # Of each data buffer, for the steps. None is all of it.
    group: int = 0
    occupancy: Occupancy = _EMPTY


def phases_of(waves: Sequence[Wave], spec: CardSpec) -> tuple[Phase, ...]:
    builder = PhaseBuilder(spec)
    steps = 0
    for wave in waves:
        (kernel,) = wave.kernels
        transit = wave.free_llb if kernel.needs_transit else None
        jobs = []
        for job in _jobs(kernel, Budget.for_kernel(spec, transit)):
            jobs.append(job)
            steps += len(job)
            if steps > MAX_STEPS:
                raise ModelError(
                    f"the program would have over {MAX_STEPS} tiles; use a smaller batch"
                )
        builder.add_kernel(jobs, transit)
    return builder.phases()


def _jobs(kernel: Kernel, budget: Budget) -> Iterator[Job]:
    if isinstance(kernel.head, Contract):
        return matmul_jobs(kernel, kernel.head, budget)
    if isinstance(kernel.head, Scatter):
        return scatter_jobs(kernel, kernel.head.reduction, budget)
    return vector_jobs(kernel, budget)
