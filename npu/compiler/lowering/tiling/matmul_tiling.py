"""Chooses how to cut a contraction: by the card's cycles and, where those are close, the host's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

from npu.compiler.lowering.budget import Budget, weight_ring
from npu.compiler.lowering.host_costs import HostCosts
from npu.compiler.lowering.tiling.boxes import box_count, largest_box
from npu.compiler.lowering.tiling.steps import Need, box_needs, fits, loaded_elements
from npu.isa import costs
from npu.isa.dtypes import DType
from npu.isa.instructions import BYTE_TYPES, PANEL, QUAD
from npu.isa.tile import Shape, Space, Tile

# A box must leave room for this much depth in a step, or it would be mostly loads and stores of IM.
_MIN_STEP_DEPTH = 128
# What the less busy of sysDMA and the NPCs still counts for: neighbouring kernels can use its time.
_SLACK_WORTH = 0.25


@dataclass(frozen=True)
class Tiling:
    outer: Shape  # Of the batch and row axes.
    panels: int
    depth: Shape
    rows_first: bool  # Whether consecutive boxes, which go to different NPCs, share their columns.


@dataclass(frozen=True)
class Product:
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
    def together(self) -> int:
        return QUAD if self.left.dtype in BYTE_TYPES else 1

    @cached_property
    def has_winograd_lines(self) -> bool:
        """Whether it is approximate, over windows that are three taps wide and a pixel apart."""
        left = self.left
        if len(self.depth) != 3 or not self.outer or not self.approximate:
            return False
        return self.depth[1] == 3 and left.strides[-4] == left.strides[-2]

    def needs(self, outer: Shape, panels: int, depth: Shape) -> list[Need]:
        """Of L1, for one step: the left operand, the right, then the epilogue's."""
        columns = math.prod(outer[: self.batch_rank]) * panels * PANEL
        slack = 2 * (self.together - 1)  # A step may start and end inside a quad.
        left = loaded_elements(self.left, outer + depth)
        right = columns * (math.prod(depth) + slack) if self.copies_right else 0
        rest = box_needs(self.epilogue, (*outer, panels * PANEL))
        return [Need.of(self.left, left), Need.of(self.right, right), *rest]


@lru_cache(maxsize=1024)
def choose_tiling(product: Product, host: HostCosts | None) -> Tiling:
    cycles = {tiling: _card_cycles(product, tiling) for tiling in _candidates(product)}
    if host is None:
        return min(cycles, key=cycles.__getitem__)
    limit = min(cycles.values()) * host.tiling_tolerance
    close = [tiling for tiling in cycles if cycles[tiling] <= limit]
    return min(close, key=lambda tiling: (_host_cost(product, tiling, host), cycles[tiling]))


def _candidates(product: Product) -> Iterator[Tiling]:
    """Columns cut into powers of two, and rows so that they fit and every NPC has its share."""
    npcs, rows = product.budget.npcs, math.prod(product.outer)
    powers = [2**n for n in range(product.panels.bit_length() + 1)]
    least_depth = _cut(product.depth, _MIN_STEP_DEPTH)
    for panels in sorted({math.ceil(product.panels / n) for n in powers}, reverse=True):
        if panels > 1 and not _fits(product, (1,) * len(product.outer), panels, least_depth):
            continue
        column_pieces = math.ceil(product.panels / panels)
        even = npcs // math.gcd(npcs, column_pieces)
        has_room = partial(_fits, product, panels=panels, depth=least_depth)
        largest = largest_box(product.outer, range(len(product.outer)), has_room)
        fewest = box_count(product.outer, largest)
        counts = {max(fewest, math.ceil(npcs / column_pieces)), math.ceil(fewest / even) * even}
        sizes = {min(math.ceil(rows / count), math.prod(largest)) for count in counts - {fewest}}
        outers = {_cut(product.outer, size) for size in sizes}
        for outer in sorted(outers | ({largest} if fewest in counts else set())):
            depth = _depth_box(product, outer, panels)
            yield from (Tiling(outer, panels, depth, rows_first) for rows_first in (False, True))


def _cut(shape: Shape, most: int) -> Shape:
    return largest_box(shape, range(len(shape)), lambda box: math.prod(box) <= most)


def _fits(product: Product, outer: Shape, panels: int, depth: Shape) -> bool:
    sums_bytes = math.prod(outer) * panels * PANEL * DType.FP32.size_bytes
    budget = product.budget
    return sums_bytes <= budget.sums_bytes and fits(budget, product.needs(outer, panels, depth))


def _depth_box(product: Product, outer: Shape, panels: int) -> Shape:
    """As deep as fits and, if the last axis is cut, in whole blocks of the MME."""
    depth = product.depth
    box = largest_box(depth, range(len(depth)), lambda each: _fits(product, outer, panels, each))
    block = product.budget.spec.mme_macs_per_cycle // PANEL
    if box and block < box[-1] < depth[-1]:
        longer = (*box[:-1], min(math.ceil(box[-1] / block) * block, depth[-1]))
        shorter = (*box[:-1], box[-1] // block * block)
        return longer if _fits(product, outer, panels, longer) else shorter
    return box


def _pieces(product: Product, tiling: Tiling) -> tuple[int, int, int]:
    """Into how many the rows, the columns and the depth are cut."""
    columns = math.ceil(product.panels / tiling.panels)
    return box_count(product.outer, tiling.outer), columns, box_count(product.depth, tiling.depth)


def _card_cycles(product: Product, tiling: Tiling) -> float:
    """The busiest engine's, and those in which the pipeline fills and drains."""
    spec, npcs = product.budget.spec, product.budget.npcs
    rows, columns, steps = _pieces(product, tiling)
    turns, share = math.ceil(rows * columns / npcs), math.prod(tiling.outer) * tiling.panels
    batch = math.prod(tiling.outer[: product.batch_rank])
    sizes = (batch, math.prod(tiling.outer) // batch, math.prod(tiling.depth), tiling.panels)
    mme = steps * costs.product_cycles(spec, *sizes, product.left.dtype, product.right.dtype)
    vme = product.epilogue_cycles * share / (math.prod(product.outer) * product.panels)

    left, right, *rest = product.needs(tiling.outer, tiling.panels, tiling.depth)
    is_batched = math.prod(product.outer[: product.batch_rank]) > 1
    operands = (
        (product.left, left, rows, not tiling.rows_first),
        (product.right, right, rows * columns if is_batched else columns, tiling.rows_first),
    )
    inner = rows if tiling.rows_first else columns
    everyone = spec.npcs_per_cluster
    ends = sum(costs.mte_cycles(n.size_bytes, spec, everyone) for n in rest if n.size_bytes)
    mte, dma, first = turns * ends, 0.0, 0.0
    for tile, need, count, is_slow in operands:
        if not need.size_bytes:
            continue
        # A slow operand stays the same from one box to the next; the other comes round again.
        is_slow = is_slow and count < rows * columns
        is_common = count == 1 or (is_slow and inner % npcs == 0)
        if npcs == 1:
            is_common = tile.space is Space.WEIGHTS
        own = min(count, turns) if is_slow else count // math.gcd(count, npcs)
        loads = min(own, turns) if steps * (1 if is_slow else own) <= 2 else turns
        cycles = costs.mte_cycles(need.size_bytes, spec, 1 if is_common else everyone)
        mte, first = mte + loads * steps * cycles, first + cycles
        if tile.space in (Space.WEIGHTS, Space.DDR):
            between_bytes = need.size_bytes * steps * (1 if is_slow else count)
            stays = tile.space is Space.WEIGHTS and between_bytes <= len(weight_ring(spec)) // 2
            at_once = math.ceil(npcs / inner) if is_slow else npcs
            fetches = count if stays else max(count, loads * min(at_once, count))
            dma += fetches * steps * costs.dma_cycles(need.size_bytes, spec)
    npc = max(turns * mme + vme, mme + turns * vme, mte) + first + ends
    return max(npc, dma) + _SLACK_WORTH * min(npc, dma)


def _host_cost(product: Product, tiling: Tiling, host: HostCosts) -> float:
    """The host unfolds the left operand for each box, and streams the right and the sums."""
    rows, columns, steps = _pieces(product, tiling)
    batch = math.prod(tiling.outer[: product.batch_rank])
    height, width, depth = math.prod(tiling.outer), tiling.panels * PANEL, math.prod(product.depth)
    moved = (height + batch * width) * depth + steps * (height * width + host.iteration_cost)
    has_lines = product.has_winograd_lines and tiling.depth[1:] == product.depth[1:]
    saved = host.winograd_saving if has_lines else 0
    return rows * columns * moved - saved * math.prod(product.shape) * depth
