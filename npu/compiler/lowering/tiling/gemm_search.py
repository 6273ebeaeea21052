"""Chooses a GEMM's tile sizes: by the card's cycles and, where those are close, the host's cost.

M is the batch and row axes (`outer`), N is counted in `panels`, and K is `depth`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

from npu.compiler.lowering.budget import Budget, weight_ring
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.tiling.geometry import box_count, box_of_at_most, largest_box
from npu.compiler.lowering.tiling.iterations import Cost, L1Need, box_needs, fits, loaded_elements
from npu.isa import costs
from npu.isa.dtypes import DType
from npu.isa.encodings import Encoding
from npu.isa.instructions import PANEL, Word
from npu.isa.tile import Shape, Space, Tile

# A box must leave room for this much depth, or an iteration would mostly load and store IM.
_MIN_DEPTH = 128


@dataclass(frozen=True)
class Tiling:
    outer: Shape  # Of the batch and row axes.
    panels: int
    depth: Shape
    rows_first: bool  # Whether consecutive boxes, which go to different NPCs, share their columns.


@dataclass(frozen=True)
class Gemm:
    """All that the choice depends on. Its tiles have no addresses, so layers share one choice."""

    shape: Shape
    batch_rank: int
    left: Tile
    right: Tile
    copies_right: bool
    epilogue: tuple[Tile | None, ...]
    epilogue_cycles: int
    budget: Budget
    approximate: bool
    encoding: Encoding | None = None

    @cached_property
    def outer(self) -> Shape:
        return self.shape[:-1]

    @cached_property
    def depth(self) -> Shape:
        return self.left.shape[len(self.outer) :]

    @cached_property
    def panels(self) -> int:
        return math.ceil(self.shape[-1] / PANEL)

    @cached_property
    def word(self) -> Word:
        return Word.of(self.left.dtype, self.encoding)

    @cached_property
    def has_winograd_lines(self) -> bool:
        """Whether it is approximate, over windows that are three taps wide and a pixel apart."""
        left = self.left
        if len(self.depth) != 3 or not self.outer or not self.approximate:
            return False
        return self.depth[1] == 3 and left.strides[-4] == left.strides[-2]

    def needs(self, outer: Shape, panels: int, depth: Shape) -> list[L1Need]:
        """The L1 for one iteration: the left operand, the right, then the epilogue's operands."""
        columns = math.prod(outer[: self.batch_rank]) * panels * PANEL
        slack = 2 * (self.word.depth - 1)  # An iteration may start and end inside a quad.
        left = loaded_elements(self.left, outer + depth)
        right = columns * (math.prod(depth) + slack) if self.copies_right else 0
        if self.encoding:
            count, (together, word_bytes) = math.prod(depth), self.word
            is_aligned = count == math.prod(self.depth) or (
                len(depth) == 1 and not count % together
            )
            right = panels * (math.ceil(count / together) + (not is_aligned)) * word_bytes
        rest = box_needs(self.epilogue, (*outer, panels * PANEL))
        return [L1Need.of(self.left, left), L1Need.of(self.right, right), *rest]


@lru_cache(maxsize=1024)
def choose_tiling(gemm: Gemm, host: HostCosts | None) -> tuple[Tiling, Cost]:
    found = {tiling: _card_cost(gemm, tiling) for tiling in _candidates(gemm)}
    best = min(found, key=lambda tiling: found[tiling].cycles)
    if host:
        limit = found[best].cycles * host.tiling_tolerance
        close = (tiling for tiling in found if found[tiling].cycles <= limit)
        best = min(close, key=lambda tiling: (_host_cost(gemm, tiling, host), found[tiling].cycles))
    return best, found[best]


def _candidates(gemm: Gemm) -> Iterator[Tiling]:
    """Columns cut into powers of two, and rows so that they fit and every NPC has its share."""
    npcs, rows = gemm.budget.npcs, math.prod(gemm.outer)
    powers = [2**n for n in range(gemm.panels.bit_length() + 1)]
    least_depth = box_of_at_most(gemm.depth, _MIN_DEPTH)
    for panels in sorted({math.ceil(gemm.panels / n) for n in powers}, reverse=True):
        if panels > 1 and not _fits(gemm, (1,) * len(gemm.outer), panels, least_depth):
            continue
        column_tiles = math.ceil(gemm.panels / panels)
        even = npcs // math.gcd(npcs, column_tiles)
        has_room = partial(_fits, gemm, panels=panels, depth=least_depth)
        largest = largest_box(gemm.outer, range(len(gemm.outer)), has_room)
        fewest = box_count(gemm.outer, largest)
        counts = {max(fewest, math.ceil(npcs / column_tiles)), math.ceil(fewest / even) * even}
        # A second turn lets an NPC load one box under the other's product.
        counts |= {2 * count for count in counts if count * column_tiles <= npcs}
        sizes = {min(math.ceil(rows / count), math.prod(largest)) for count in counts - {fewest}}
        outers = {box_of_at_most(gemm.outer, size) for size in sizes}
        for outer in sorted(outers | ({largest} if fewest in counts else set())):
            depth = _depth_box(gemm, outer, panels)
            yield from (Tiling(outer, panels, depth, rows_first) for rows_first in (False, True))


def _fits(gemm: Gemm, outer: Shape, panels: int, depth: Shape) -> bool:
    sums_bytes = math.prod(outer) * panels * PANEL * DType.FP32.size_bytes
    budget = gemm.budget
    return sums_bytes <= budget.sums_bytes and fits(budget, gemm.needs(outer, panels, depth))


def _depth_box(gemm: Gemm, outer: Shape, panels: int) -> Shape:
    """As deep as fits and, if the last axis is cut, in whole blocks of the MME."""
    depth = gemm.depth
    box = largest_box(depth, range(len(depth)), lambda each: _fits(gemm, outer, panels, each))
    block = gemm.budget.spec.mme_macs_per_cycle // PANEL
    if gemm.encoding and len(depth) == 1:  # Rows are quantised a word at a time, so none is cut.
        together = gemm.word.depth
        words = (math.ceil(depth[0] / together),)

        def whole(count: Shape) -> Shape:
            return (min(count[0] * together, depth[0]),)

        if _fits(gemm, outer, panels, whole((1,))):
            return whole(largest_box(words, [0], lambda x: _fits(gemm, outer, panels, whole(x))))
    elif box and block < box[-1] < depth[-1]:
        longer = (*box[:-1], min(math.ceil(box[-1] / block) * block, depth[-1]))
        shorter = (*box[:-1], box[-1] // block * block)
        return longer if _fits(gemm, outer, panels, longer) else shorter
    return box


def _tile_counts(gemm: Gemm, tiling: Tiling) -> tuple[int, int, int]:
    """The number of tiles along M, N and K."""
    columns = math.ceil(gemm.panels / tiling.panels)
    return box_count(gemm.outer, tiling.outer), columns, box_count(gemm.depth, tiling.depth)


def _card_cost(gemm: Gemm, tiling: Tiling) -> Cost:
    """An NPC takes the cycles of its busiest engine, plus those that fill and drain them."""
    spec, npcs = gemm.budget.spec, gemm.budget.npcs
    rows, columns, iterations = _tile_counts(gemm, tiling)
    turns, share = math.ceil(rows * columns / npcs), math.prod(tiling.outer) * tiling.panels
    batch = math.prod(tiling.outer[: gemm.batch_rank])
    sizes = (batch, math.prod(tiling.outer) // batch, math.prod(tiling.depth), tiling.panels)
    types = gemm.left.dtype, gemm.right.dtype, gemm.encoding
    mme = iterations * costs.product_cycles(spec, *sizes, *types)
    vme = gemm.epilogue_cycles * share / (math.prod(gemm.outer) * gemm.panels)

    left, right, *rest = gemm.needs(tiling.outer, tiling.panels, tiling.depth)
    is_batched = math.prod(gemm.outer[: gemm.batch_rank]) > 1
    operands = (
        (gemm.left, left, rows, not tiling.rows_first),
        (gemm.right, right, rows * columns if is_batched else columns, tiling.rows_first),
    )
    inner = rows if tiling.rows_first else columns
    everyone = spec.npcs_per_cluster
    ends = sum(costs.mte_cycles(n.size_bytes, spec, everyone) for n in rest if n.size_bytes)
    mte, first = turns * ends, 0.0
    staged = (costs.dma_cycles(n.size_bytes, spec) for n in rest if n.home is Space.DDR)
    dma = {Space.WEIGHTS: 0.0, Space.DDR: rows * columns * sum(staged)}
    for tile, need, count, is_stationary in operands:
        if not need.size_bytes:
            continue
        # A stationary operand stays the same from one box to the next; the other is streamed.
        is_stationary = is_stationary and count < rows * columns
        is_common = count == 1 or (is_stationary and inner % npcs == 0)
        if npcs == 1:
            is_common = tile.space is Space.WEIGHTS
        own = min(count, turns) if is_stationary else count // math.gcd(count, npcs)
        loads = min(own, turns) if iterations * (1 if is_stationary else own) <= 2 else turns
        cycles = costs.mte_cycles(need.size_bytes, spec, 1 if is_common else everyone)
        mte, first = mte + loads * iterations * cycles, first + cycles
        if tile.space in (Space.WEIGHTS, Space.DDR):
            between_bytes = need.size_bytes * iterations * (1 if is_stationary else count)
            stays = tile.space is Space.WEIGHTS and between_bytes <= len(weight_ring(spec)) // 2
            at_once = math.ceil(npcs / inner) if is_stationary else npcs
            fetches = count if stays else max(count, loads * min(at_once, count))
            dma[tile.space] += fetches * iterations * costs.dma_cycles(need.size_bytes, spec)
    npc = max(turns * mme + vme, mme + turns * vme, mte) + first + ends
    # NPCs with a share each have the same weights, and other tensors of their own.
    return Cost(npc, dma[Space.WEIGHTS], dma[Space.DDR] * everyone / npcs)


def _host_cost(gemm: Gemm, tiling: Tiling, host: HostCosts) -> float:
    """The host does im2col on the left operand for each box, and streams the right and the sums."""
    rows, columns, iterations = _tile_counts(gemm, tiling)
    batch = math.prod(tiling.outer[: gemm.batch_rank])
    height, width, depth = math.prod(tiling.outer), tiling.panels * PANEL, math.prod(gemm.depth)
    moved = (height + batch * width) * depth + iterations * (height * width + host.iteration_cost)
    has_lines = gemm.has_winograd_lines and tiling.depth[1:] == gemm.depth[1:]
    saved = host.winograd_saving if has_lines else 0
    return rows * columns * moved - saved * math.prod(gemm.shape) * depth
