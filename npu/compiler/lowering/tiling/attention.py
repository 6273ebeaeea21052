"""Tiles fused attention: an NPC takes a block of queries through all its stages, in L1.

A head's keys and values stay in L1 for consecutive blocks. If they do not fit, they come a block
at a time too, with online softmax. Keys that are masked for a whole block are skipped.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate

from npu.compiler.lowering.budget import Budget
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.fusion.softmax import Softmax
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.tiling.attention_blocks import STAGES, BlockWriter
from npu.compiler.lowering.tiling.geometry import box_count, box_of_at_most, largest_box
from npu.compiler.lowering.tiling.iterations import BoxWork, Cost, TiledKernel, ddr_cost
from npu.isa import costs
from npu.isa.instructions import PANEL, Copy, Matmul, Vector
from npu.isa.tile import Box, Shape, Space, boxes

# Smaller blocks than the largest that fits may divide more evenly among the NPCs.
_FRACTIONS = (1, 3 / 4, 1 / 2, 3 / 8, 1 / 4, 1 / 8)


@dataclass(frozen=True)
class _Blocking:
    outer: Shape  # Of the batch axes and the queries.
    keys: int
    heads_first: bool = False  # Consecutive blocks then share a mask, and not keys and values.


def tile_attention(
    kernel: Kernel, budget: Budget, l1: range, host: HostCosts | None
) -> TiledKernel:
    blocking, cost = _choose(_anonymous(kernel), budget, range(len(l1)), host)
    blocks = box_count(kernel.prologue[0].expression.shape, (*blocking.outer, blocking.keys))
    return TiledKernel(STAGES * blocks, cost, partial(_work, blocking, budget, l1), STAGES)


def _work(blocking: _Blocking, budget: Budget, l1: range, kernel: Kernel) -> Iterator[BoxWork]:
    sizes = blocking.outer, blocking.keys
    writers = [BlockWriter(kernel, *sizes, budget, l1) for _ in range(budget.npcs)]
    blocks = list(_blocks(kernel, blocking))
    work = [math.prod(map(len, box)) * _visible(kernel, box) for box in blocks]
    total = sum(work)
    for number, (box, own, done) in enumerate(zip(blocks, work, accumulate(work), strict=True)):
        # Online, NPCs go through the same keys together, so that those are fetched once.
        in_turn = writers[0].is_online or len(blocks) <= budget.npcs
        npc = number % budget.npcs if in_turn else (2 * done - own) * budget.npcs // (2 * total)
        yield npc, writers[npc].iterations(box, _visible(kernel, box))


def _blocks(kernel: Kernel, blocking: _Blocking) -> Iterator[Box]:
    whole = kernel.expression.shape[:-1]
    if not blocking.heads_first:
        return boxes(whole, blocking.outer)
    swapped = ((*x[:-2], x[-1], x[-2]) for x in (whole, blocking.outer))
    return ((*box[:-2], box[-1], box[-2]) for box in boxes(*swapped))


def _visible(kernel: Kernel, box: Box) -> int:
    queries = kernel.visible_keys[box[-1].start : box[-1].stop]
    return max(queries, default=kernel.head_operands[0].shape[-1])


def _anonymous(kernel: Kernel) -> Kernel:
    """Without addresses or names, so that layers share one choice."""
    moved = kernel.with_tiles(lambda tile: tile.at(tile.space, 0))
    expression, prologue = replace(moved.expression, origin=""), map(_anonymous, kernel.prologue)
    return replace(moved, expression=expression, head_origin="", prologue=tuple(prologue))


@lru_cache(maxsize=256)
def _choose(
    kernel: Kernel, budget: Budget, l1: range, host: HostCosts | None
) -> tuple[_Blocking, Cost]:
    found = {x: _cost(kernel, x, budget, l1) for x in _candidates(kernel, budget, l1)}
    best = min(found, key=lambda each: found[each].cycles)
    if host:
        limit = found[best].cycles * host.tiling_tolerance
        close = (each for each in found if found[each].cycles <= limit)
        best = max(close, key=lambda each: math.prod(each.outer) * each.keys)
    return best, found[best]


def _candidates(kernel: Kernel, budget: Budget, l1: range) -> list[_Blocking]:
    *_, all_keys = kernel.prologue[0].expression.shape
    whole = kernel.expression.shape[:-1]
    axes, one = range(len(whole)), (1,) * len(whole)

    def fits(outer: Shape, keys: int) -> bool:
        return BlockWriter(kernel, outer, keys, budget, l1).fits

    widths = [all_keys]
    has_tall_blocks = fits((*one[1:], min(whole[-1], PANEL)), all_keys)
    if Softmax.of(kernel.prologue[-1].expression) and not has_tall_blocks:
        widths += [PANEL << n for n in reversed(range(((all_keys - 1) // PANEL).bit_length()))]
    candidates = []
    for keys in [each for each in widths if fits(one, each)] or widths[-1:]:
        most = math.prod(largest_box(whole, axes, partial(fits, keys=keys)))
        most = min(most, math.ceil(math.prod(whole) / budget.npcs))
        for size in {math.ceil(most * fraction) for fraction in _FRACTIONS}:
            outer = box_of_at_most(whole, size)
            candidates.append(_Blocking(outer, keys))
            if keys == all_keys and outer[-1] < whole[-1] and len(whole) > 1:
                candidates.append(_Blocking(outer, keys, heads_first=True))
    return candidates


def _cost(kernel: Kernel, blocking: _Blocking, budget: Budget, l1: range) -> Cost:
    """Prices the first block of keys, for a block of queries and for the one after it."""
    spec, shape = budget.spec, kernel.prologue[0].expression.shape
    writer = BlockWriter(kernel, blocking.outer, blocking.keys, budget, l1)
    blocks = _blocks(kernel, blocking)
    first = next(blocks)
    steps = []
    for box in (first, next(blocks, first)):
        iterations = writer.iterations(box, min(2 * blocking.keys, shape[-1]))[-STAGES:]
        steps.append([each for iteration in iterations for each in iteration.instructions])
    mme = sum(costs.matmul_cycles(x, spec) for x in steps[0] if isinstance(x, Matmul))
    vme = sum(costs.vector_cycles(x, spec) for x in steps[0] if isinstance(x, Vector))
    cold, warm = ([x for x in step if isinstance(x, Copy)] for step in steps)

    counts = [math.ceil(size / step) for size, step in zip(shape, blocking.outer, strict=False)]
    turns = math.ceil(math.prod(counts) / budget.npcs) * math.ceil(shape[-1] / blocking.keys)
    # What is stationary is loaded again when the innermost axis ends.
    colds = min(turns, 1 + (turns - 1) / counts[-2 if blocking.heads_first else -1])
    warms = turns - colds
    moving = [
        sum(costs.mte_cycles(each.target.size_bytes, spec, budget.npcs) for each in copies)
        for copies in (cold, warm)
    ]
    busy = colds * max(vme, mme, moving[0]) + warms * max(vme, mme, moving[1])
    moved = [
        (tile.space, count * tile.size_bytes * budget.npcs)
        for count, copies in ((colds, cold), (warms, warm))
        for each in copies
        for tile in (each.source, each.target)
        if tile.space in (Space.DDR, Space.WEIGHTS)
    ]
    share = sum(kernel.visible_keys) / math.prod(shape[-2:]) if kernel.visible_keys else 1
    return ddr_cost(busy * share + moving[0] + mme, moved, spec)
