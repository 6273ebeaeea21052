"""From tasks to phases: tiles each task's kernels, pipelines the tiles and emits them."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from npu.compiler.ir.primitives import Contract, Scatter
from npu.compiler.lowering.budget import Budget, tensor_area
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.phasing.phases import PhaseBuilder
from npu.compiler.lowering.phasing.pipeline import Round, rounds_of
from npu.compiler.lowering.phasing.tasks import Task
from npu.compiler.lowering.tiling.gemm import tile_gemm
from npu.compiler.lowering.tiling.geometry import common
from npu.compiler.lowering.tiling.iterations import Iteration, TiledKernel
from npu.compiler.lowering.tiling.vector import tile_scatter, tile_vector
from npu.errors import ModelError
from npu.hardware.spec import CardSpec
from npu.isa.program import Phase
from npu.isa.tile import Space

# Over a hundred times what ResNet-50 needs for one image.
MAX_TILES = 500_000


class _TiledTask(NamedTuple):
    """None in `work` repeats the previous NPC's: its kernel is the same, as all of it is in L1."""

    staging: range | None
    npcs: int
    work: list[TiledKernel | None]


def phases_of(tasks: Sequence[Task], spec: CardSpec, host: HostCosts | None) -> tuple[Phase, ...]:
    tiled_tasks = [
        _tile_task(x, tasks[max(n - 1, 0) : n + 2], spec, host) for n, x in enumerate(tasks)
    ]
    if sum(work.iterations for tiled in tiled_tasks for work in tiled.work if work) > MAX_TILES:
        raise ModelError(f"the program would have over {MAX_TILES} tiles; use a smaller batch")
    targets = (kernel.expression.target for task in tasks for kernel in task.kernels)
    written = (tile.extent[0] for tile in targets if tile.space is Space.DDR)
    builder = PhaseBuilder(spec, min(written, default=0))
    for task, tiled in zip(tasks, tiled_tasks, strict=True):
        rounds: list[list[Round]] = []
        for work in tiled.work:
            rounds += _rounds(work, tiled.npcs) if work else rounds[-1:]
        is_shared = not task.per_npc and any(rounds[1:])
        owners = [(each, None if is_shared else npc) for npc, each in enumerate(task.kernels)]
        builder.start_task(owners, task.free_llb, tiled.staging, task.group, task.occupancy)
        for together in zip_longest(*rounds):
            builder.add_rounds([each or [] for each in together])
    return builder.phases()


def _tile_task(
    task: Task, neighbours: Sequence[Task], spec: CardSpec, host: HostCosts | None
) -> _TiledTask:
    staging = _staging(task, neighbours, spec)
    l1 = range(spec.l1_data_bytes) if task.free_l1 is None else task.free_l1
    budget = Budget.for_kernel(spec, 1 if task.per_npc else spec.npcs_per_cluster, l1, staging)
    pairs = zip(task.kernels, (None, *task.kernels), strict=False)
    work = [
        None if kernel == before else _tile_kernel(kernel, budget, l1, host)
        for kernel, before in pairs
    ]
    return _TiledTask(staging, budget.npcs, work)


def _rounds(work: TiledKernel, npcs: int) -> Iterator[list[Round]]:
    queues: list[list[Iteration]] = [[] for _ in range(npcs)]
    for npc, iterations in work.each:
        queues[npc] += iterations
    return map(rounds_of, queues)


def _staging(task: Task, neighbours: Sequence[Task], spec: CardSpec) -> range | None:
    """The LLB for staging. If the neighbours leave it free too, sysDMA can overlap with them."""
    if not any(kernel.needs_staging for kernel in task.kernels):
        return None
    shared = common(*(each.free_llb for each in neighbours))
    least_bytes = max(len(task.free_llb) // 2, spec.llb_bytes - tensor_area(spec).stop)
    return shared if len(shared) >= least_bytes else task.free_llb


def _tile_kernel(kernel: Kernel, budget: Budget, l1: range, host: HostCosts | None) -> TiledKernel:
    if isinstance(kernel.head, Contract):
        return tile_gemm(kernel, kernel.head, budget, l1, host)
    if isinstance(kernel.head, Scatter):
        return tile_scatter(kernel, kernel.head.reduction, budget, l1)
    return tile_vector(kernel, budget, l1)
