"""A rough cost model for kernels that are not tiled yet: enough to compare groupings."""

import math
from dataclasses import replace

from npu.compiler.ir.primitives import Contract
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.hardware.spec import CardSpec
from npu.isa.costs import product_cycles, vector_cycles
from npu.isa.instructions import PANEL
from npu.isa.tile import Space, Tile

# How much of a transfer's time is not hidden behind the engines' work. Weights are fetched far
# ahead, while a tensor in DDR must wait for the kernel that writes it.
_EXPOSED = {Space.WEIGHTS: 0.7, Space.DDR: 1.0, Space.LLB: 0.5, Space.L1: 0.0}
# Besides the barrier, a task waits for its first loads and its last stores.
_EXPOSED_COPIES_PER_TASK = 8


def task_cycles(kernel: Kernel, spec: CardSpec, per_npc: bool) -> float:
    """The engines' time for a kernel tiled across all NPCs or, if `per_npc`, on one NPC."""
    npcs = 1 if per_npc else spec.npcs_per_cluster
    expression, busy = kernel.expression, 0.0
    if isinstance(kernel.head, Contract):
        busy = _contraction_cycles(kernel, kernel.head.batch_rank, spec, npcs)
    if kernel.head:  # Its result is the first input.
        expression = replace(expression, inputs=(expression.target, *expression.inputs))
    busy = max(busy, vector_cycles(expression, spec) / npcs)
    return busy + spec.barrier_cycles + _EXPOSED_COPIES_PER_TASK * spec.mte_setup_cycles


def traffic_cycles(size_bytes: float, home: Space, spec: CardSpec) -> float:
    """The cycles that it adds to read or write this many bytes in that memory."""
    rate = spec.llb_bytes_per_cycle if home is Space.LLB else spec.ddr_bytes_per_cycle
    return _EXPOSED[home] * size_bytes / rate


def touched_bytes(tile: Tile) -> int:
    """The distinct bytes: sliding windows and broadcasts repeat elements, which move once."""
    start, end = tile.extent
    return min(tile.size_bytes, end - start)


def weight_bytes(kernel: Kernel) -> int:
    return sum(touched_bytes(tile) for tile in kernel.reads if tile.space is Space.WEIGHTS)


def _contraction_cycles(kernel: Kernel, batch_rank: int, spec: CardSpec, npcs: int) -> float:
    """The slower of the MME and the loads, with the NPCs in the best grid of rows by columns."""
    left, right = kernel.head_operands
    *outer, columns = kernel.expression.shape
    batch, rows, panels = math.prod(outer[:batch_rank]), math.prod(outer), -(-columns // PANEL)
    depth = math.prod(left.shape[len(outer) :])
    left_bytes, right_bytes = touched_bytes(left), touched_bytes(right)

    def cycles(across: int) -> float:
        down = npcs // across
        portion = -(-rows // down), depth, -(-panels // across)
        loaded_bytes = left_bytes / down + right_bytes / across / min(batch, down)
        multiplying = product_cycles(spec, 1, *portion, left.dtype, right.dtype)
        return max(multiplying, loaded_bytes / spec.mte_bytes_per_cycle)

    return min(cycles(1 << power) for power in range(npcs.bit_length()))
