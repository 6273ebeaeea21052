"""What the card's PMU would count in one launch of a looped program, in closed form.

The work is that of the unrolled program. The cycles take every trip of a loop to be the average
one, so they are an estimate of what `simulation` would find, at a cost that does not grow with it.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from npu.emulator.timing.pmu import Cycles
from npu.hardware.spec import CardSpec
from npu.isa import costs
from npu.isa.costs import Engine
from npu.isa.dtypes import DType
from npu.isa.instructions import PANEL
from npu.isa.looped.program import Lookup, LoopedProgram, Product, TileLoop, Update
from npu.isa.looped.registers import Registers
from npu.isa.looped.tiling import counts_of, product_cut, vector_box
from npu.isa.program import Totals
from npu.isa.tile import Space, Tile


@dataclass(slots=True)
class _Sums:
    trips: int = 0
    instructions: int = 0
    macs: int = 0
    fp16_macs: int = 0
    int8_macs: int = 0
    dma_bytes: int = 0
    mte_bytes: int = 0
    vme_operations: int = 0
    quantised: int = 0
    cycles: float = 0
    mme: float = 0
    vme: float = 0
    mte: float = 0
    dma_in: float = 0
    dma_out: float = 0


class LoopTimer:
    """Loops that differ only in their addresses and strides are worked out once."""

    def __init__(self, program: LoopedProgram, registers: Registers) -> None:
        self._spec = program.spec
        self._passes = registers.number(program.passes)
        once, again = (
            Counter(map(_without_strides, program.loops[some]))
            for some in (slice(program.repeated_from), slice(program.repeated_from, None))
        )
        self._loops = [(_Loop(x, self._spec, registers), once[x], again[x]) for x in once | again]

    def count(self, values: Sequence[int]) -> tuple[Totals, Cycles, int]:
        """The last is the most trips that any pass makes."""
        x, passes = _Sums(), values[self._passes]
        for loop, once, again in self._loops:
            x.trips += (once + again) * loop.add_to(x, values, once + again * passes)
        work = x.macs, x.fp16_macs, x.int8_macs, x.dma_bytes, x.mte_bytes, x.vme_operations
        npcs = self._spec.npcs_per_cluster
        busy = (x.mme / npcs, x.vme / npcs, x.mte / npcs, x.dma_in, x.dma_out)
        cycles = Cycles(x.cycles, dict(zip(Engine, busy, strict=True)))
        return Totals(x.instructions, *work, x.quantised), cycles, x.trips


def _without_strides(loop: TileLoop) -> TileLoop:
    return loop.form.with_tiles(lambda tile: Tile(Space.L1, 0, tile.dtype, tile.shape, ()))


class _Loop:
    def __init__(self, loop: TileLoop, spec: CardSpec, registers: Registers) -> None:
        expression, head = loop.expression, loop.head
        shape, rank = expression.shape, len(expression.shape)
        self._loop, self._spec, self._shape = loop, spec, registers.numbers(shape)
        self._rates = costs.vector_rates(expression, spec, _first_input(loop))
        depth = head.left.shape[rank - 1 :] if isinstance(head, Product) else ()
        self._depth = registers.numbers(depth)

        def moved(size_bytes: int, lengths: Sequence[int]) -> tuple[int, tuple[int, ...]]:
            """The bytes of an element, and the axes on which every box takes it again."""
            return size_bytes, tuple(n for n in range(rank) if lengths[n] != shape[n])

        self._loads = [moved(x.dtype.size_bytes, x.shape) for x in expression.inputs]
        size_bytes = expression.target.dtype.size_bytes
        self._stores = [moved(size_bytes, expression.target.shape)]
        if isinstance(head, Lookup):
            self._loads.append(moved(head.table.dtype.size_bytes, shape))
        elif isinstance(head, Update):
            indices = moved(head.indices.dtype.size_bytes, (shape[0], *[1] * (rank - 1)))
            self._loads.append(indices)
            self._stores = [moved(size_bytes, shape), indices]

    def add_to(self, sums: _Sums, values: Sequence[int], times: int) -> int:
        """Gives its count of trips."""
        loop, spec, npcs = self._loop, self._spec, self._spec.npcs_per_cluster
        expression, head = loop.expression, loop.head
        shape = tuple([values[each] for each in self._shape])
        if 0 in shape:
            return 0
        if isinstance(head, Product):
            counts, steps, rounds, mme, fetches, fetched, loaded = self._multiply(
                sums, head, shape, tuple([values[each] for each in self._depth]), times
            )
            boxes = math.prod(counts)
            trips, loads = boxes * steps, 2 * boxes * steps
        else:
            counts = counts_of(shape, vector_box(shape, expression.row_axes, loop.capacity, npcs))
            trips = boxes = math.prod(counts)
            rounds, mme, fetches, fetched, loads, loaded = -(-trips // npcs), 0.0, 0, 0, 0, 0
        elements = math.prod(shape)
        read, written = (_bytes(x, shape, counts, elements) for x in (self._loads, self._stores))
        fetches, fetched = fetches + boxes * len(self._loads), fetched + read
        moves, moved = (
            loads + boxes * (len(self._loads) + len(self._stores)),
            loaded + read + written,
        )
        looked_up = boxes * shape[0] // counts[0] if isinstance(head, Lookup | Update) else 0
        sent = written - (_bytes(self._stores[1:], shape, counts, elements) if looked_up else 0)
        rows = elements // math.prod([shape[axis] for axis in expression.row_axes])

        setup, per_element, per_row = self._rates
        vme = boxes * setup + elements * per_element + rows * per_row
        sharers = -(-trips // rounds)
        mte = moves * costs.mte_cycles(moved / moves, spec, sharers)
        dma_in = fetches * costs.dma_cycles(fetched / fetches, spec) if fetches else 0.0
        dma_out = boxes * costs.dma_cycles(sent / boxes, spec)
        dma_in, dma_out = (
            (dma_in + looked_up, dma_out)
            if isinstance(head, Lookup)
            else (dma_in, dma_out + looked_up)
        )
        npc, dma = (mme + vme + mte) * rounds / trips, dma_in + dma_out
        overlapped = max(npc, dma) + min(npc, dma) / rounds

        sums.instructions += times * (fetches + moves + 2 * boxes)
        sums.dma_bytes += times * (fetched + sent)
        sums.mte_bytes += times * moved
        sums.vme_operations += times * elements * max(len(expression.steps), 1)
        if expression.counts_clipping:
            sums.quantised += times * (elements if not self._stores[0][1] else rows)
        sums.cycles += times * (overlapped + (rounds + 2) * spec.barrier_cycles)
        sums.vme += times * vme
        sums.mte += times * mte
        sums.dma_in += times * dma_in
        sums.dma_out += times * dma_out
        return trips

    def _multiply(
        self, sums: _Sums, head: Product, shape: Sequence[int], depths: tuple[int, ...], times: int
    ) -> tuple[list[int], int, int, float, int, int, int]:
        """The boxes along each axis, the steps of each, and the rounds; the MME's cycles; and for
        its operands, sysDMA's transfers and bytes, and the MTE's bytes.
        """
        outer, columns, rank = tuple(shape[:-1]), shape[-1], head.batch_rank
        panels, depth, spec = -(-columns // PANEL), math.prod(depths), self._spec
        cut = product_cut(outer, rank, panels, depths, self._loop.capacity, spec.npcs_per_cluster)
        counts = counts_of((*outer, panels), (*cut.outer, cut.panels))
        down, across, steps = (
            math.prod(counts[:-1]),
            counts[-1],
            math.prod(counts_of(depths, cut.depth)),
        )
        rounds_down, rounds_across = -(-down // cut.down), -(-across // cut.across)
        batch, rows = math.prod(outer[:rank]), math.prod(outer[rank:])
        left_bytes = batch * rows * depth * head.left.dtype.size_bytes
        width = panels * PANEL if head.packed else columns
        right_bytes = batch * depth * width * head.right.dtype.size_bytes
        rights = math.prod(counts[rank:-1])  # How many boxes need each element of it.
        fetches = down * rounds_across + (down if rank else rounds_down) * across
        fetched = left_bytes * rounds_across + right_bytes * (rights if rank else rounds_down)

        trips, macs = down * across * steps, batch * rows * depth * panels * PANEL
        items, height = math.prod(cut.outer[:rank]), math.prod(cut.outer[rank:])
        sizes = items, height, math.prod(cut.depth), cut.panels
        full = costs.product_cycles(spec, *sizes, head.left.dtype, head.right.dtype)
        share = macs / (math.prod(sizes) * PANEL)
        mme = trips * spec.mme_setup_cycles + (full - spec.mme_setup_cycles) * share
        sums.instructions += times * trips
        sums.macs += times * macs
        sums.fp16_macs += times * macs * (head.left.dtype is head.right.dtype is DType.FP16)
        sums.int8_macs += times * macs * (head.sum_type is DType.INT32)
        sums.mme += times * mme
        loaded = left_bytes * across + right_bytes * rights
        return (
            counts,
            steps,
            rounds_down * rounds_across * steps,
            mme,
            fetches * steps,
            fetched,
            loaded,
        )


def _first_input(loop: TileLoop) -> tuple[Tile, ...]:
    """The result of its head, as the VME finds it."""
    head, shape = loop.head, loop.expression.shape
    if isinstance(head, Product):
        return (Tile(Space.IM, 0, head.sum_type, shape, ()),)
    return (Tile(Space.L1, 0, head.table.dtype, shape, ()),) if isinstance(head, Lookup) else ()


def _bytes(
    tiles: Sequence[tuple[int, tuple[int, ...]]],
    shape: Sequence[int],
    counts: Sequence[int],
    elements: int,
) -> int:
    total = 0
    for size_bytes, repeated in tiles:
        own = elements
        for axis in repeated:
            own = own // shape[axis] * counts[axis]
        total += size_bytes * own
    return total
