"""What the card's PMU would count in one launch of a looped program, in closed form.

The work is that of the unrolled program. The cycles take every trip of a loop to be the average
one, so they are an estimate of what `simulation` would find, at a cost that does not grow with it.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import repeat
from operator import mul
from typing import NamedTuple

from npu.emulator.timing.paged_attention import TripForm, paged_work
from npu.emulator.timing.pmu import Cycles
from npu.hardware.spec import CardSpec
from npu.isa import costs
from npu.isa.costs import Engine
from npu.isa.dims import Dim
from npu.isa.dtypes import DType
from npu.isa.instructions import PANEL
from npu.isa.looped.program import (
    Attention,
    Lookup,
    LoopedProgram,
    PagedAttention,
    Product,
    TileLoop,
    Update,
)
from npu.isa.looped.registers import Registers
from npu.isa.looped.tiling import attention_box, counts_of, paged_box, product_cut, vector_box
from npu.isa.program import Totals
from npu.isa.tile import Shape, Space, Tile

_TOTALS = len(Totals.__annotations__)
# The trips of one pass, the fields of `Totals`, all the cycles, and each engine's.
_Row = tuple[float, ...]
_NOTHING: _Row = (0,) * (2 + _TOTALS + len(Engine))
# The bytes of a tile's element, and the axes along which every box takes that tile again.
_Moved = tuple[int, tuple[int, ...]]


class _Trips(NamedTuple):
    """How a loop is cut and, for a product, the work of the MME and of bringing its operands."""

    counts: Sequence[int]  # Of the boxes along each axis.
    steps: int  # The trips of a box.
    rounds: int
    macs: int = 0
    mme_cycles: float = 0
    fetches: int = 0
    fetched_bytes: int = 0
    loaded_bytes: int = 0
    loads: int = 0
    fp16_macs: int = 0
    # Attention's work on the VME, between its products.
    vectors: int = 0
    vme_cycles: float = 0
    vme_operations: int = 0


class LoopTimer:
    """Loops that differ only in their addresses and strides are worked out once."""

    def __init__(self, program: LoopedProgram, registers: Registers) -> None:
        once, again = (
            Counter(map(_without_strides, program.loops[some]))
            for some in (slice(program.repeated_from), slice(program.repeated_from, None))
        )
        self._loops = [
            _Loop(loop, copies, once[loop] + again[loop] * program.passes, program.spec, registers)
            for loop, copies in (once + again).items()
        ]

    def count(self, values: Sequence[int]) -> tuple[Totals, Cycles, int]:
        """The last is the count of trips, with those that repeat taken once."""
        rows = [loop.row(values) for loop in self._loops]
        trips, *sums = map(sum, zip(_NOTHING, *rows, strict=True))
        busy: dict[Engine, float] = dict(zip(Engine, sums[_TOTALS + 1 :], strict=True))
        return Totals(*map(int, sums[:_TOTALS])), Cycles(sums[_TOTALS], busy), int(trips)


def _without_strides(loop: TileLoop) -> TileLoop:
    return loop.form.with_tiles(lambda tile: Tile(Space.L1, 0, tile.dtype, tile.shape, ()))


class _Loop:
    """The program has `copies` of this loop. With its repeat, they execute `times` times in all."""

    def __init__(
        self, loop: TileLoop, copies: int, times: Dim, spec: CardSpec, registers: Registers
    ) -> None:
        expression, head = loop.expression, loop.head
        shape, rank = expression.shape, len(expression.shape)
        self._loop, self._copies, self._spec = loop, copies, spec
        self._rates = costs.vector_rates(expression, spec, _first_input(loop))
        depth = head.left.shape[rank - 1 :] if isinstance(head, Product) else ()
        if isinstance(head, Attention):
            depth, softmax = head.keys.shape[-1:], head.softmax
            scores = Tile(Space.L1, 0, head.score_type, softmax.shape, ())
            self._softmax_rates = costs.vector_rates(softmax, spec, (scores,))
            self._masks = [_moved(x.dtype, x.shape, softmax.shape) for x in head.masks]
        elif isinstance(head, PagedAttention):
            depth = head.table.shape[-1:]
        self._read = registers.reader((*shape, *depth, times))
        self._latest: tuple[Shape, _Row] = ((), _NOTHING)

        moved = partial(_moved, shape=shape)
        target = expression.target
        self._loads = [moved(tile.dtype, tile.shape) for tile in expression.inputs]
        self._store = moved(target.dtype, shape if isinstance(head, Update) else target.shape)
        self._indices: list[_Moved] = []  # A scatter's, which go through L1 with their rows.
        if isinstance(head, Lookup):
            self._loads.append(moved(head.table.dtype, shape))
        elif isinstance(head, Update):
            self._indices.append(moved(head.indices.dtype, (shape[0], *[1] * (rank - 1))))

    def row(self, values: Sequence[int]) -> _Row:
        """From one token to the next, most of a decoder's loops keep their lengths."""
        if (latest := self._latest)[0] != (key := self._read(values)):
            row = _NOTHING if 0 in key else self._one_pass(key[:-1])
            row = (row[0] * self._copies, *map(mul, row[1:], repeat(key[-1])))
            self._latest = latest = key, row
        return latest[1]

    def _one_pass(self, lengths: Shape) -> _Row:
        expression, head, spec = self._loop.expression, self._loop.head, self._spec
        shape, npcs = lengths[: len(expression.shape)], spec.npcs_per_cluster
        if isinstance(head, Product):
            cut = self._product(head, shape, lengths[len(shape) :])
        elif isinstance(head, Attention):
            cut = self._attention(head, shape, lengths[-1])
        elif isinstance(head, PagedAttention):
            cut = self._paged_attention(head, shape, lengths[-1])
        else:
            box = vector_box(shape, expression.row_axes, self._loop.capacity, npcs)
            cut = _Trips(counts := counts_of(shape, box), 1, -(-math.prod(counts) // npcs))
        elements, boxes, rounds = math.prod(shape), math.prod(cut.counts), cut.rounds
        rows = elements // math.prod([shape[axis] for axis in expression.row_axes])
        trips, products = boxes * cut.steps, boxes * cut.steps if cut.macs else 0

        read = _bytes(self._loads, shape, cut.counts, elements)
        written = _bytes([self._store], shape, cut.counts, elements)
        listed = _bytes(self._indices, shape, cut.counts, elements)
        loads = boxes * (len(self._loads) + len(self._indices))
        fetches, fetched = cut.fetches + loads, cut.fetched_bytes + read + listed
        moves = cut.loads + loads + boxes * (1 + len(self._indices))
        moved = cut.loaded_bytes + read + written + 2 * listed
        lookups = boxes * shape[0] // cut.counts[0] if isinstance(head, Lookup | Update) else 0

        setup, per_element, per_row = self._rates
        vme = cut.vme_cycles + boxes * setup + elements * per_element + rows * per_row
        mte = moves * costs.mte_cycles(moved / moves, spec, -(-trips // rounds))
        dma_in = fetches * costs.dma_cycles(fetched / fetches, spec) if fetches else 0.0
        dma_in += lookups * isinstance(head, Lookup)
        dma_out = boxes * costs.dma_cycles(written / boxes, spec) + lookups * bool(self._indices)
        # The two sysDMAs share DDR, but each sets up a transfer while the other moves bytes.
        dma = max(dma_in, dma_out, (fetched + written) / spec.ddr_bytes_per_cycle)
        npc = (cut.mme_cycles + vme + mte) * rounds / trips
        overlapped = (dma_in + npc + dma_out + (rounds - 1) * max(npc, dma)) / rounds

        is_bytes = isinstance(head, Product) and head.precision is DType.INT8
        stored = rows if self._store[1] else elements
        return (
            trips,
            fetches + moves + products + cut.vectors + 2 * boxes,
            *(cut.macs, cut.fp16_macs, cut.macs * is_bytes),
            *(fetched + written, moved),
            cut.vme_operations + elements * max(len(expression.steps), 1),
            stored * expression.counts_clipping,
            overlapped + (rounds + 2) * spec.barrier_cycles,
            *(cut.mme_cycles / npcs, vme / npcs, mte / npcs, dma_in, dma_out),
        )

    def _product(self, head: Product, shape: Shape, depths: Shape) -> _Trips:
        outer, columns, rank, spec = shape[:-1], shape[-1], head.batch_rank, self._spec
        panels, depth = -(-columns // PANEL), math.prod(depths)
        cut = product_cut(head, outer, panels, depths, self._loop.capacity, spec.npcs_per_cluster)
        counts = counts_of((*outer, panels), (*cut.outer, cut.panels))
        down, across = math.prod(counts[:-1]), counts[-1]
        steps = math.prod(counts_of(depths, cut.depth))
        rounds_down, rounds_across = -(-down // cut.down), -(-across // cut.across)

        batch, rows = math.prod(outer[:rank]), math.prod(outer[rank:])
        left_bytes = batch * rows * depth * head.left.dtype.size_bytes
        right_bytes = batch * depth * columns * head.right.dtype.size_bytes
        if head.packed:
            right_bytes = batch * panels * costs.panel_bytes(depth, head.right.dtype, head.encoding)
        readers = math.prod(counts[rank:-1])  # The boxes that need each element of the right.

        macs = batch * rows * depth * panels * PANEL
        items, height = math.prod(cut.outer[:rank]), math.prod(cut.outer[rank:])
        sizes = items, height, math.prod(cut.depth), cut.panels
        full = costs.product_cycles(spec, *sizes, head.left.dtype, head.right.dtype, head.encoding)
        busy = (full - spec.mme_setup_cycles) * macs / (math.prod(sizes) * PANEL)
        return _Trips(
            counts,
            steps,
            rounds=rounds_down * rounds_across * steps,
            macs=macs,
            mme_cycles=down * across * steps * spec.mme_setup_cycles + busy,
            fetches=steps * (down * rounds_across + (down if rank else rounds_down) * across),
            fetched_bytes=left_bytes * rounds_across
            + right_bytes * (readers if rank else rounds_down),
            loaded_bytes=left_bytes * across + right_bytes * readers,
            loads=2 * down * across * steps,
            fp16_macs=macs * _is_fp16(head),
        )

    def _attention(self, head: Attention, shape: Shape, keys: int) -> _Trips:
        (*outer, columns), depth = shape, head.queries.shape[-1]
        spec, capacity = self._spec, self._loop.capacity
        box = attention_box(tuple(outer), head.batch_rank, keys, capacity, spec.npcs_per_cluster)
        counts = [*counts_of(outer, box), 1]
        boxes, rows, blocks = (
            math.prod(counts),
            math.prod(outer),
            -(-keys // (capacity.panels * PANEL)),
        )
        scores, panels, width = rows * keys, -(-keys // PANEL), -(-columns // PANEL)
        macs = rows * depth * panels * PANEL, scores * width * PANEL
        fp16_macs = macs[0] * _is_fp16(head.first) + macs[1] * _is_fp16(head.second)
        mme_cycles = 2 * (blocks - 1) * spec.mme_setup_cycles
        for product, sizes in ((head.first, (depth, panels)), (head.second, (keys, width))):
            types = product.left.dtype, product.right.dtype
            mme_cycles += costs.product_cycles(spec, 1, -(-rows // boxes), *sizes, *types)

        moves = boxes * (1 + len(head.masks) + 2 * blocks)
        key_bytes = depth * head.keys.dtype.size_bytes + columns * head.values.dtype.size_bytes
        moved = rows * depth * head.queries.dtype.size_bytes + boxes * keys * key_bytes
        moved += _bytes(self._masks, (*outer, keys), counts, scores)
        setup, per_score, per_row = self._softmax_rates
        setup += blocks * spec.vme_setup_cycles
        per_score += head.score_type.size_bytes / DType.FP16.size_bytes / spec.vme_lanes
        return _Trips(
            counts,
            steps=2 * blocks,
            rounds=-(-boxes // spec.npcs_per_cluster) * 2 * blocks,
            macs=sum(macs),
            mme_cycles=boxes * mme_cycles,
            fetches=moves,
            fetched_bytes=moved,
            loaded_bytes=moved,
            loads=moves,
            fp16_macs=fp16_macs,
            vectors=boxes * (blocks + 1),
            vme_cycles=boxes * setup + scores * per_score + rows * per_row,
            vme_operations=scores * (1 + max(len(head.steps), 1)),
        )

    def _paged_attention(self, head: PagedAttention, shape: Shape, blocks: int) -> _Trips:
        capacity, spec = self._loop.capacity, self._spec
        counts = counts_of(shape, box := paged_box(shape, capacity))
        sequences, tokens, heads, group, size = shape
        form = TripForm(head.queries.dtype, group, size, head.window, capacity.panels, spec)
        total = paged_work(form, tokens, box[1], blocks, sequences * heads)
        steps = 2 * -(-blocks // capacity.panels)
        rounds = -(-math.prod(counts) // spec.npcs_per_cluster) * steps
        return _Trips(counts, steps, rounds, **total._asdict())


def _is_fp16(product: Product) -> bool:
    return product.precision is DType.FP16


def _moved(dtype: DType, lengths: Sequence[int], shape: Shape) -> _Moved:
    return dtype.size_bytes, tuple(n for n, size in enumerate(shape) if lengths[n] != size)


def _first_input(loop: TileLoop) -> tuple[Tile, ...]:
    """The result of its head, as the VME finds it."""
    head, shape = loop.head, loop.expression.shape
    head = head.second if isinstance(head, Attention) else head
    if isinstance(head, Product):
        return (Tile(Space.IM, 0, head.sum_type, shape, ()),)
    if isinstance(head, PagedAttention):
        return (Tile(Space.L1, 0, DType.FP32, shape, ()),)
    return (Tile(Space.L1, 0, head.table.dtype, shape, ()),) if isinstance(head, Lookup) else ()


def _bytes(tiles: Sequence[_Moved], shape: Shape, counts: Sequence[int], elements: int) -> int:
    total = 0
    for size_bytes, repeated in tiles:
        own = elements
        for axis in repeated:
            own = own // shape[axis] * counts[axis]
        total += size_bytes * own
    return total
