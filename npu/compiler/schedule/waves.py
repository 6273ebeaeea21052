"""Waves: what graph scheduling hands to the tiler."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from npu.compiler.primitives import Contract, Scatter
from npu.compiler.schedule.budget import Budget, tensor_area
from npu.compiler.schedule.kernels import Kernel
from npu.compiler.schedule.matmul_tiles import matmul_jobs
from npu.compiler.schedule.phases import PhaseBuilder
from npu.compiler.schedule.pipeline import Round, rounds_of
from npu.compiler.schedule.scatter_tiles import scatter_jobs
from npu.compiler.schedule.steps import Job, TileStep
from npu.compiler.schedule.transit import common
from npu.compiler.schedule.vector_tiles import vector_jobs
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


def phases_of(waves: Sequence[Wave], spec: CardSpec) -> tuple[Phase, ...]:
    targets = (kernel.expression.target for wave in waves for kernel in wave.kernels)
    written = (tile.extent[0] for tile in targets if tile.space is Space.DDR)
    builder = PhaseBuilder(spec, min(written, default=0))
    steps = 0
    for number, wave in enumerate(waves):
        transit = _transit(wave, waves[max(number - 1, 0) : number + 2], spec)
        l1 = range(spec.l1_data_bytes) if wave.free_l1 is None else wave.free_l1
        budget = Budget.for_kernel(spec, 1 if wave.private else spec.npcs_per_cluster, l1, transit)
        rounds: list[list[Round]] = []
        for place, kernel in enumerate(wave.kernels):
            if place and kernel == wave.kernels[place - 1]:  # All its tensors are in L1.
                rounds.append(rounds[-1])
                continue
            queues: list[list[TileStep]] = [[] for _ in range(budget.npcs)]
            for npc, job in _jobs(kernel, budget, l1):
                queues[npc] += job
                steps += len(job)
                if steps > MAX_STEPS:
                    raise ModelError(
                        f"the program would have over {MAX_STEPS} tiles; use a smaller batch"
                    )
            rounds += map(rounds_of, queues)
        is_shared = not wave.private and any(rounds[1:])
        owners = [(each, None if is_shared else npc) for npc, each in enumerate(wave.kernels)]
        builder.start_wave(owners, wave.free_llb, transit, wave.group, wave.occupancy)
        for together in zip_longest(*rounds):
            builder.add_rounds([each or [] for each in together])
    return builder.phases()


def _transit(wave: Wave, neighbours: Sequence[Wave], spec: CardSpec) -> range | None:
    """LLB that its neighbours leave free too lets sysDMA work while they run."""
    if not any(kernel.needs_transit for kernel in wave.kernels):
        return None
    shared = common(*(each.free_llb for each in neighbours))
    least_bytes = max(len(wave.free_llb) // 2, spec.llb_bytes - tensor_area(spec).stop)
    return shared if len(shared) >= least_bytes else wave.free_llb


def _jobs(kernel: Kernel, budget: Budget, l1: range) -> Iterator[Job]:
    if isinstance(kernel.head, Contract):
        return matmul_jobs(kernel, kernel.head, budget, l1)
    if isinstance(kernel.head, Scatter):
        return scatter_jobs(kernel, kernel.head.reduction, budget, l1)
    return vector_jobs(kernel, budget, l1)
