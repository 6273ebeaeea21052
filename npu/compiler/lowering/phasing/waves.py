"""From tasks to phases: tiles each task's kernels, pipelines the tiles and emits them."""

from collections.abc import Sequence
from itertools import count, zip_longest
from typing import NamedTuple

from npu.compiler.ir.primitives import Contract, Scatter
from npu.compiler.lowering.budget import Budget, tensor_area
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.phasing.phases import PhaseBuilder
from npu.compiler.lowering.phasing.pipeline import Round, rounds_of
from npu.compiler.lowering.phasing.tasks import Task
from npu.compiler.lowering.tiling.attention import tile_attention
from npu.compiler.lowering.tiling.gemm import tile_gemm
from npu.compiler.lowering.tiling.geometry import common
from npu.compiler.lowering.tiling.iterations import Iteration, TiledKernel
from npu.compiler.lowering.tiling.shares import Shares
from npu.compiler.lowering.tiling.vector import tile_scatter, tile_vector
from npu.errors import ModelError
from npu.hardware.spec import CardSpec
from npu.isa.program import Phase
from npu.isa.tile import Space

# Over a hundred times what ResNet-50 needs for one image.
MAX_TILES = 500_000

_Owners = list[tuple[Kernel, int | None]]  # Kernels, each with its NPC, or None for all.


class TiledTask(NamedTuple):
    """With `shares`, the tiles are those of the first NPC's, and the others follow them."""

    tiles: TiledKernel
    staging: range | None
    shares: Shares | None


def phases_of(tasks: Sequence[Task], spec: CardSpec, host: HostCosts | None) -> tuple[Phase, ...]:
    tiled_tasks, npcs = tile_tasks(tasks, spec, host), spec.npcs_per_cluster
    if sum(x.tiles.iterations * (npcs if x.shares else 1) for x in tiled_tasks) > MAX_TILES:
        raise ModelError(f"the program would have over {MAX_TILES} tiles; use a smaller batch")
    targets = (task.kernel.expression.target for task in tasks)
    written = (tile.extent[0] for tile in targets if tile.space is Space.DDR)
    builder = PhaseBuilder(spec, min(written, default=0))
    made: dict[object, tuple[list[list[Round]], _Owners]] = {}  # Equal slices have equal tasks.
    for task, tiled in zip(tasks, tiled_tasks, strict=True):
        key = task.kernel, task.units, task.free_l1, tiled.staging
        rounds, owners = made.get(key) or made.setdefault(key, _work(task.kernel, tiled, npcs))
        builder.start_task(owners, task.free_llb, tiled.staging, task.group, task.occupancy)
        for together in zip_longest(*rounds):
            builder.add_rounds([each or [] for each in together])
    return builder.phases()


def tile_tasks(tasks: Sequence[Task], spec: CardSpec, host: HostCosts | None) -> list[TiledTask]:
    tiled = []
    for number, task in enumerate(tasks):
        staging = _staging(task, tasks[max(number - 1, 0) : number + 2], spec)
        kernel, l1, npcs = task.kernel, task.free_l1, spec.npcs_per_cluster
        shares = Shares(kernel, task.units, npcs) if task.units else None
        budget = Budget.for_kernel(spec, 1 if shares else npcs, l1, staging)
        tiles = _tile_kernel(shares.part(0) if shares else kernel, budget, l1, host)
        tiled.append(TiledTask(tiles, staging, shares))
    return tiled


def _rounds(tiles: TiledKernel, kernel: Kernel, npcs: int) -> list[list[Round]]:
    queues: list[list[Iteration]] = [[] for _ in range(npcs)]
    for npc, iterations in tiles.work(kernel):
        queues[npc] += iterations
    return [rounds_of(queue, tiles.stages) for queue in queues]


def _work(kernel: Kernel, tiled: TiledTask, npcs: int) -> tuple[list[list[Round]], _Owners]:
    """Each NPC's rounds, and who touches what."""
    tiles, _, shares = tiled
    if shares is None:
        rounds = _rounds(tiles, kernel, npcs)
        return rounds, [(kernel, None if any(rounds[1:]) else 0)]
    parts, rounds = list(map(shares.part, range(npcs))), []
    for part, before in zip(parts, (None, *parts), strict=False):
        own = rounds[-1] if part == before else _rounds(tiles, part, 1)[0]  # All of it is in L1.
        rounds.append(list(map(shares.real, own)) if shares.ragged else own)
    return rounds, [(kernel, None)] if shares.ragged else [*zip(parts, count())]


def _staging(task: Task, neighbours: Sequence[Task], spec: CardSpec) -> range | None:
    """The LLB for staging. If the neighbours leave it free too, sysDMA can overlap with them."""
    if not task.kernel.needs_staging:
        return None
    shared = common(*(each.free_llb for each in neighbours))
    least_bytes = max(len(task.free_llb) // 2, spec.llb_bytes - tensor_area(spec).stop)
    return shared if len(shared) >= least_bytes else task.free_llb


def _tile_kernel(kernel: Kernel, budget: Budget, l1: range, host: HostCosts | None) -> TiledKernel:
    if kernel.prologue:
        return tile_attention(kernel, budget, l1, host)
    if isinstance(kernel.head, Contract):
        return tile_gemm(kernel, budget, l1, host)
    if isinstance(kernel.head, Scatter):
        return tile_scatter(kernel, kernel.head.reduction, budget, l1)
    return tile_vector(kernel, budget, l1)
