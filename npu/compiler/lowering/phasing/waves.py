"""Waves: what graph scheduling hands to the tiler."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from npu.compiler.ir.primitives import Contract, Scatter
from npu.compiler.lowering.budget import Budget, tensor_area
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.phasing.phases import PhaseBuilder
from npu.compiler.lowering.phasing.pipeline import Round, rounds_of
from npu.compiler.lowering.tiling.matmul_tiles import matmul_jobs
from npu.compiler.lowering.tiling.scatter_tiles import scatter_jobs
from npu.compiler.lowering.tiling.steps import Jobs, TileStep
from npu.compiler.lowering.tiling.transit import common
from npu.compiler.lowering.tiling.vector_tiles import vector_jobs
from npu.errors import ModelError
from npu.hardware.spec import CardSpec
from npu.isa.program import Phase
from npu.isa.schedule import Occupancy
from npu.isa.tile import Space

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


class _Plan(NamedTuple):
    """For one wave. A kernel with no jobs is the one before it again: all its tensors are in L1."""

    transit: range | None
    npcs: int
    jobs: list[Jobs | None]


def phases_of(waves: Sequence[Wave], spec: CardSpec, host: HostCosts | None) -> tuple[Phase, ...]:
    plans = [_plan(x, waves[max(n - 1, 0) : n + 2], spec, host) for n, x in enumerate(waves)]
    if sum(jobs.steps for plan in plans for jobs in plan.jobs if jobs) > MAX_STEPS:
        raise ModelError(f"the program would have over {MAX_STEPS} tiles; use a smaller batch")
    targets = (kernel.expression.target for wave in waves for kernel in wave.kernels)
    written = (tile.extent[0] for tile in targets if tile.space is Space.DDR)
    builder = PhaseBuilder(spec, min(written, default=0))
    for wave, plan in zip(waves, plans, strict=True):
        rounds: list[list[Round]] = []
        for jobs in plan.jobs:
            rounds += _rounds(jobs, plan.npcs) if jobs else rounds[-1:]
        is_shared = not wave.private and any(rounds[1:])
        owners = [(each, None if is_shared else npc) for npc, each in enumerate(wave.kernels)]
        builder.start_wave(owners, wave.free_llb, plan.transit, wave.group, wave.occupancy)
        for together in zip_longest(*rounds):
            builder.add_rounds([each or [] for each in together])
    return builder.phases()


def _plan(wave: Wave, neighbours: Sequence[Wave], spec: CardSpec, host: HostCosts | None) -> _Plan:
    transit = _transit(wave, neighbours, spec)
    l1 = range(spec.l1_data_bytes) if wave.free_l1 is None else wave.free_l1
    budget = Budget.for_kernel(spec, 1 if wave.private else spec.npcs_per_cluster, l1, transit)
    pairs = zip(wave.kernels, (None, *wave.kernels), strict=False)
    jobs = [
        None if kernel == before else _jobs(kernel, budget, l1, host) for kernel, before in pairs
    ]
    return _Plan(transit, budget.npcs, jobs)


def _rounds(jobs: Jobs, npcs: int) -> Iterator[list[Round]]:
    queues: list[list[TileStep]] = [[] for _ in range(npcs)]
    for npc, steps in jobs.each:
        queues[npc] += steps
    return map(rounds_of, queues)


def _transit(wave: Wave, neighbours: Sequence[Wave], spec: CardSpec) -> range | None:
    """LLB that its neighbours leave free too lets sysDMA work while they run."""
    if not any(kernel.needs_transit for kernel in wave.kernels):
        return None
    shared = common(*(each.free_llb for each in neighbours))
    least_bytes = max(len(wave.free_llb) // 2, spec.llb_bytes - tensor_area(spec).stop)
    return shared if len(shared) >= least_bytes else wave.free_llb


def _jobs(kernel: Kernel, budget: Budget, l1: range, host: HostCosts | None) -> Jobs:
    if isinstance(kernel.head, Contract):
        return matmul_jobs(kernel, kernel.head, budget, l1, host)
    if isinstance(kernel.head, Scatter):
        return scatter_jobs(kernel, kernel.head.reduction, budget, l1)
    return vector_jobs(kernel, budget, l1)
