"""Encodes a verified looped program once, as a table with blanks (relocations) for each launch."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from npu.emulator.jit.calls.call import Call
from npu.emulator.jit.dispatcher import BOUND, KERNELS, MEMORIES, SCRATCH
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.emulator.jit.looped.attention import attention_plan
from npu.emulator.jit.looped.dispatcher import HEADER_WORDS
from npu.emulator.jit.looped.expressions import indexed_plan, vector_plan
from npu.emulator.jit.looped.gemm import gemm_plan
from npu.emulator.jit.looped.grids import Grid
from npu.emulator.jit.looped.jobs import Area, JobPlan, Operand, Source, factored
from npu.emulator.jit.looped.paged_attention import paged_attention_plan
from npu.emulator.jit.sparsity import RectifiedBuffers
from npu.emulator.jit.table import Label, Table, number_in
from npu.isa.dims import Dim
from npu.isa.dtypes import DType
from npu.isa.functions import allowed_indices
from npu.isa.instructions import PANEL
from npu.isa.looped.layout import Layout
from npu.isa.looped.program import (
    Attention,
    Lookup,
    LoopedProgram,
    PagedAttention,
    Product,
    TileLoop,
    Update,
    base_and_offset,
)
from npu.isa.looped.registers import Registers, reader_of
from npu.isa.looped.tiling import counts_of
from npu.isa.memory import aligned
from npu.isa.tile import Space, Tile

# The kinds of blank. Each is a list of values at a launch.
_REGISTER, _REGION, _GRID, _AREA = range(4)
_AreaNeed = tuple[int, Dim, int]


class _Blank(NamedTuple):
    kind: int
    number: int


class _Cut:
    """A grid, with the areas of scratch that its loops need: each a number, a factor and a mask."""

    def __init__(self, grid: Grid, areas: Sequence[_AreaNeed], registers: Registers) -> None:
        self._grid, self._areas, self._formula_count = grid, areas, len(grid.formulas)
        self._read = registers.reader([*grid.formulas, *(factor for _, factor, _ in areas)])
        self._latest: tuple[Sequence[int], list[int], list[tuple[int, int]]] = ((), [], [])

    def at(self, values: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
        """Its jobs, whether they are shared, its steps and their counts; and each area's bytes."""
        # From one token to the next, most of a decoder's loops keep their lengths.
        if (latest := self._latest)[0] != (key := self._read(values)):
            self._latest = latest = key, *self._planned(key)
        return latest[1:]

    def _planned(self, key: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
        given, factors = key[: self._formula_count], key[self._formula_count :]
        rank = len(self._grid.lengths)
        if 0 in given[: rank + 1]:
            return [0] * (2 + 2 * rank), []
        steps = self._grid.steps(given)
        jobs = math.prod(counts := counts_of(given[:rank], steps))
        sizes = (*steps, -(-steps[-1] // PANEL)) if steps else ()
        area_bytes = [
            (area, factor * math.prod([size for n, size in enumerate(sizes) if mask >> n & 1]))
            for factor, (area, _, mask) in zip(factors, self._areas, strict=True)
        ]
        return [jobs, jobs > 1 and self._grid.is_shared(given), *steps, *counts], area_bytes


@lru_cache(maxsize=1024)
def _plan(form: TileLoop, cpu: Target, is_rectified: bool) -> JobPlan:
    if isinstance(form.head, Product):
        return gemm_plan(form, form.head, cpu, is_rectified)
    if isinstance(form.head, Attention):
        return attention_plan(form, form.head, cpu)
    if isinstance(form.head, PagedAttention):
        return paged_attention_plan(form, form.head, cpu)
    return indexed_plan(form, form.head, cpu) if form.head else vector_plan(form, cpu)


class LoopTable:
    """It is plain data, which one process can make for another."""

    def __init__(
        self, program: LoopedProgram, cpu: Target, registers: Registers, layout: Layout
    ) -> None:
        encoder = _Encoder(program, cpu, registers, layout)
        self.kernels, self._item_count = tuple(encoder.kernels), len(program.items)
        self._labels = tuple(encoder.labels)
        self._cuts = [_Cut(grid, list(areas), registers) for grid, areas in encoder.areas.items()]
        self._read, self._area_count = reader_of(list(encoder.used)), encoder.area_count
        counts = (len(encoder.used), layout.region_count, encoder.grid_blanks)
        firsts = list(accumulate(counts, initial=0))
        blanks = {n: x for n, x in enumerate(encoder.words) if isinstance(x, _Blank)}
        self._words = np.array([0 if type(x) is _Blank else x for x in encoder.words], np.int64)
        self._blanks = np.array(list(blanks), np.int64)
        self._sources = np.array([firsts[kind] + n for kind, n in blanks.values()], np.int64)

    def at(self, values: Sequence[int], addresses: Sequence[int]) -> tuple[Table, bool]:
        """The table of one launch, and whether threads can share any of its loops."""
        known = [*self._read(values), *addresses[:-1]]
        areas, is_shared = [0] * self._area_count, False
        for cut in self._cuts:
            blanks, area_bytes = cut.at(values)
            known += blanks
            is_shared |= bool(blanks[1])
            for area, size_bytes in area_bytes:
                areas[area] = max(areas[area], size_bytes)
        known += accumulate(map(aligned, areas), initial=0)
        words = self._words.copy()
        words[self._blanks] = np.array(known, np.int64)[self._sources]
        labels = _Labels(self._labels, values)
        return Table(words, self.kernels, labels, (), known[-1], self._item_count), is_shared


class _Labels:
    """Worked out only for a call that has failed."""

    def __init__(self, labels: Sequence[tuple[str, int, bool]], values: Sequence[int]) -> None:
        self._labels, self._values = labels, values

    def __getitem__(self, number: int) -> Label:
        origin, rows, from_end = self._labels[number]
        return Label(origin, allowed_indices(self._values[rows], from_end))


class _Encoder:
    def __init__(
        self, program: LoopedProgram, cpu: Target, registers: Registers, layout: Layout
    ) -> None:
        self._cpu, self._registers, self._layout = cpu, registers, layout
        self.kernels: dict[MachineCode, int] = {}
        self.labels: dict[tuple[str, int, bool], int] = {}
        self.areas: dict[Grid, dict[_AreaNeed, None]] = {}
        self._first_blanks: dict[Grid, int] = {}
        self.used: dict[int, int] = {}  # The registers that the table has.
        self.grid_blanks = self.area_count = 0
        self._rectified = RectifiedBuffers()
        first = BOUND + len(program.inputs) + len(program.outputs)
        items = (base_and_offset(item.address)[0] for item, _ in program.items)
        self._item_bases = {buffer: base for base, buffer in enumerate(items, first)}
        self.words: list[int | _Blank] = [0] * HEADER_WORDS
        for item, whole in program.items:
            self.words += (self._home(item)[0], self._home(whole)[0], self._word(item.size_bytes))
        starts = []
        for loop in program.loops:
            starts.append(len(self.words))
            self._add(loop)
        starts.append(len(self.words))
        passes = self._word(program.passes)
        self.words[:HEADER_WORDS] = starts[0], starts[program.repeated_from], starts[-1], passes

    def _word(self, dim: Dim) -> int | _Blank:
        if isinstance(dim, int):
            return dim
        return _Blank(_REGISTER, number_in(self.used, self._registers.number(dim)))

    def _home(self, tile: Tile) -> tuple[int, int | _Blank, Dim]:
        """Its base's number, the address there of its region, and its offset in that."""
        if tile.space is Space.WEIGHTS:
            return MEMORIES[Space.WEIGHTS], 0, tile.address
        buffer, offset = base_and_offset(tile.address)
        if buffer in self._item_bases:
            return self._item_bases[buffer], 0, offset
        region, first_bound = self._layout.region_of[buffer], self._layout.first_bound
        if region >= first_bound:
            return BOUND + region - first_bound, 0, offset
        return MEMORIES[Space.DDR], _Blank(_REGION, region), offset

    def _add(self, loop: TileLoop) -> None:
        plan = _plan(loop.form, self._cpu, self._rectified.follow(loop))
        words, start = self.words, len(self.words)
        rank, first = len(plan.grid.lengths), self._first_blank(plan)
        words += (0, _Blank(_GRID, first), _Blank(_GRID, first + 1), rank)
        for axis, length in enumerate(plan.grid.lengths, first + 2):
            words += (self._word(length), _Blank(_GRID, axis), _Blank(_GRID, axis + rank))
        label, homes = self._label(loop), list(map(self._home, loop.tiles))
        for call in plan.calls:
            self._add_call(call, label, plan.sources, homes, rank)
        words[start] = len(words)

    def _first_blank(self, plan: JobPlan) -> int:
        """Loops with one grid share its blanks."""
        if (grid := plan.grid) not in self.areas:
            self.areas[grid], self._first_blanks[grid] = {}, self.grid_blanks
            self.grid_blanks += 2 + 2 * len(grid.lengths)
        for area, size_bytes in enumerate(plan.area_bytes):
            self.areas[grid][area, *factored(size_bytes)] = None
        self.area_count = max(self.area_count, len(plan.area_bytes))
        return self._first_blanks[grid]

    def _label(self, loop: TileLoop) -> int:
        rows, from_end = 0, True
        if isinstance(loop.head, Lookup):
            rows, from_end = loop.head.table.shape[0], loop.head.from_end
        elif isinstance(loop.head, PagedAttention):
            rows, from_end = loop.head.blocks.shape[0], False
        elif isinstance(loop.head, Update):
            rows = loop.expression.target.shape[0]
        label = loop.expression.origin, self._registers.number(rows), from_end
        return number_in(self.labels, label)

    def _add_call(
        self,
        call: Call,
        label: int,
        sources: Sequence[Source],
        homes: Sequence[tuple[int, int | _Blank, Dim]],
        rank: int,
    ) -> None:
        words, work, still = self.words, call.work, (0,) * (rank + 1)
        kernel = number_in(self.kernels, work.kernel)
        words += (kernel, len(call.operands), len(work.parameters), label, *call.predicate)
        for position, skip in call.operands:
            source = sources[position]
            if isinstance(source, Operand):
                base, region, offset = homes[source.tile]
                words += (base, region, *map(self._word, (offset + skip, *source.strides)))
            elif isinstance(source, Area):
                words += (SCRATCH, _Blank(_AREA, source.number), self._word(skip), *still)
            else:
                address = number_in(self.kernels, source) * DType.INT64.size_bytes
                words += (KERNELS, 0, address, *still)
        for factor, mask in map(factored, work.parameters):
            words += (self._word(factor), mask)
