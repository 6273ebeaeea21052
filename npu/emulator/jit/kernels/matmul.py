"""The native GEMM, for the MME: FP32 or 8-bit rows times packed panels, with register blocking.

Each sum runs along the depth in order, whatever block it falls in. A long depth goes in slices,
so that a slice of the rows stays in the cache while the panels pass. Widening FP16 or bytes in the
innermost loop is slow, so a panel's first block leaves what it widens for the others.
A slice of an encoded panel is widened before its first block.

It can skip the words at which a block's rows are all zero. That changes no sum unless a weight is
infinite or NaN, which would show in the sums of the panel's first block: that one skips nothing.

Operands: the rows, the panels, the target, what to prefetch last, room for a widened panel; for an
indirect GEMM, the offset of each row and of each word of the depth; the lists of `nonzeros`, if it
skips zeros; the epilogue's operands.
Parameters: `Sizes`, flattened; whether to accumulate; the bytes to prefetch with each batch item;
for each of the epilogue's operands, the bytes from row to row and those of a panel; the lead.
"""

from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from npu.emulator.jit.dispatcher import DECLINED
from npu.emulator.jit.kernels.blocking import SLICE_WORDS, RowBlocks, slice_step, tallest_block
from npu.emulator.jit.kernels.dot_products import (
    SIGN_BIT,
    WORD_BYTES,
    add_products,
    flips_rows,
    in_pairs,
    widens_bytes,
)
from npu.emulator.jit.kernels.nonzeros import Lists
from npu.emulator.jit.kernels.widening import widen_word
from npu.emulator.jit.llvm.code import Code, Value, Variable
from npu.emulator.jit.llvm.conversions import cast
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import Pointer, words
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.isa.dtypes import DType
from npu.isa.encodings import Encoding
from npu.isa.instructions import BYTE_TYPES, PANEL, QUAD

EPILOGUE_OPERANDS = 2
_BLOCK_VECTORS = 2
_LINE_BYTES = 64
_WIDENED, _ROW_OFFSETS, _WORD_OFFSETS, _LISTS = range(4, 8)  # Among the operands.


class GemmForm(NamedTuple):
    """All that a GEMM is specialised on."""

    row_type: DType
    panel_type: DType
    # It saves each panel, widened, for later blocks, and declines a single block.
    keeps: bool = False
    # It finds its rows' words through offsets, which saves im2col. Its panels are dense.
    is_indirect: bool = False
    skips_zeros: bool = False  # It is indirect too, and has no batch.
    encoding: Encoding | None = None  # Of its panels, whose type is then the FP32 that they become.


class Sizes(NamedTuple):
    batch: int
    rows: int
    words: int  # The depth, in FP32 values or quads of bytes.
    columns: int  # Any others of the last panel may be computed too.
    right_strides: tuple[int, ...]  # Of the batch, the panels and the depth.
    target_strides: tuple[int, ...]  # Of the batch and the rows.
    row_bytes: int  # From one row to the next.

    @property
    def flat(self) -> tuple[int, ...]:
        return (*self[:4], *self.right_strides, *self.target_strides, self.row_bytes)


@cached_kernel
def matmul_kernel(target: Target, form: GemmForm) -> MachineCode:
    return _Gemm(target, form).compile()


class _Parameters(NamedTuple):
    """As the kernel has loaded them."""

    batch: Value
    rows: Value
    depth: Value  # In words.
    columns: Value
    batch_stride: Value
    panel_stride: Value
    depth_stride: Value
    out_batch_stride: Value
    out_row_stride: Value
    row_bytes: Value
    accumulate: Value
    last_ahead_bytes: Value


class _Block(NamedTuple):
    """Some rows by two vectors of columns, over a slice of the depth."""

    first_row: Value  # Among those of all the batch.
    start: Value
    trips: Value  # One for each word that it multiplies.
    columns: Pointer
    width: Value  # How many of its panel's columns are wanted.
    sums: Pointer
    ahead: Pointer  # Of bytes.
    ahead_stride: Value
    listed: Pointer | None = None  # The numbers of those words, unless they are all of the slice.
    kept: Pointer | None = None  # Where to save the widened columns.
    is_widened: bool = False  # Its columns are those that were saved.


class _Gemm:
    def __init__(self, target: Target, form: GemmForm) -> None:
        self._form, panel_type = form, form.panel_type
        self._word_type = DType.INT32 if panel_type in BYTE_TYPES else DType.FP32
        self._together = QUAD if panel_type in BYTE_TYPES else 1
        self._parts = 2 if widens_bytes(target, panel_type) else 1  # Of a word, once widened.
        self._code = code = Code(target, "matmul", 3)
        self._addresses, self._parameters = map(words, code.arguments[:2])
        self._left, self._right, self._out, self._last_ahead = self._addresses.first(4)
        self._given = _Parameters(*self._parameters.first(len(_Parameters._fields)))
        self._tallest = tallest_block(target, form.row_type, panel_type)
        self._blocks = RowBlocks(self._given.rows, self._tallest)

    def compile(self) -> MachineCode:
        code, given, panel_type = self._code, self._given, self._form.panel_type
        if self._form.keeps:
            with code.when(given.rows <= self._tallest):
                code.return_early(DECLINED)
        out, right = Pointer.to(self._word_type, self._out), Pointer.to(panel_type, self._right)
        step = slice_step(given.depth, SLICE_WORDS // self._parts)
        encoding, word_bytes = self._form.encoding, PANEL * self._together * panel_type.size_bytes
        if encoding:
            right = replace(right, dtype=DType.UINT8)
            word_bytes = -(-encoding.word_bytes // encoding.depth)
        elif not self._form.skips_zeros:
            # A single block reads each word once, so slices save nothing.
            step = step.where(self._blocks.count > 1, given.depth)
        with code.count(given.batch) as item, code.count(given.depth, step) as start:
            depth, lists = step.intrinsic("smin", given.depth - start), None
            if self._form.skips_zeros:
                lists = Lists(self._addresses[_LISTS], self._blocks, start, step)
            trips, is_last_slice = self._trips(depth, lists), start + step >= given.depth
            matrix = right + item * given.batch_stride
            first, second = (
                matrix + self._word_at(x) * given.depth_stride for x in (start, start + step)
            )
            last_ahead = self._last_ahead + item * given.last_ahead_bytes
            following = last_ahead.where(is_last_slice, second.address)
            last_bytes = given.last_ahead_bytes.intrinsic("smin", step * word_bytes)
            # Weights come from main memory, so each trip prefetches its share of the next panel.
            stride, last_stride = (
                ((size_bytes - 1) / trips + 1).intrinsic("smin", _LINE_BYTES)
                for size_bytes in (depth * word_bytes, last_bytes)
            )
            with code.count((given.columns + (PANEL - 1)) / PANEL) as panel:
                columns, left = first + panel * given.panel_stride, given.columns - panel * PANEL
                is_last, width = left <= PANEL, left.intrinsic("smin", PANEL)
                ahead = following.where(is_last, (columns + given.panel_stride).address)
                if encoding:
                    columns = self._widened(encoding, columns, start, depth)
                whole = _Block(
                    *(item * given.rows, start, depth, columns, width),
                    sums=out + item * given.out_batch_stride + panel * PANEL,
                    ahead=Pointer.to(DType.UINT8, ahead),
                    ahead_stride=last_stride.where(is_last & is_last_slice, stride),
                )
                self._panel(whole, panel, is_last_slice, lists)
        return code.finish(0)

    def _word_at(self, depth: Value) -> Value:
        """The number of the panel's word that has this word of the rows."""
        encoding = self._form.encoding
        return (depth + self._lead) / encoding.depth if encoding else depth

    @property
    def _lead(self) -> Value:
        return self._parameters[len(self._given) + 2 * EPILOGUE_OPERANDS]

    def _widened(self, encoding: Encoding, first: Pointer, start: Value, depth: Value) -> Pointer:
        """Widen a slice of a panel, in whole words from the `first`. Gives the slice's start."""
        room = Pointer.to(DType.FP32, self._addresses[_WIDENED])
        skipped = (start + self._lead) % encoding.depth
        with self._code.count((skipped + depth + (encoding.depth - 1)) / encoding.depth) as word:
            source = first + word * self._given.depth_stride
            widen_word(encoding, source, room + word * (encoding.depth * PANEL))
        return room + skipped * PANEL

    def _trips(self, depth: Value, lists: Lists | None) -> Value:
        """Those of the innermost loop, for all the blocks of a slice."""
        if lists is None:
            return self._blocks.count * depth
        total = self._code.variable(0)
        with self._code.count(self._blocks.count) as number:
            total.set(total.get() + lists.count(number))
        return total.get()

    def _panel(self, whole: _Block, panel: Value, is_last: Value, lists: Lists | None) -> None:
        code, blocks = self._code, self._blocks
        trips, is_finite = code.variable(0), code.variable(code.constant(0, DType.BOOL))
        with code.count(blocks.count) as number:
            row, height = blocks.first_row(number), blocks.height(number)
            with code.when(is_last):
                self._prefetch_for_epilogue(whole.first_row + row, height, panel)
            rows = whole._replace(
                first_row=whole.first_row + row,
                sums=whole.sums + row * self._given.out_row_stride,
                ahead=whole.ahead + trips.get() * whole.ahead_stride,
            )
            if lists:
                chosen = number.where(is_finite.get(), 0)
                rows = rows._replace(trips=lists.count(chosen), listed=lists.of(chosen) + 1)
            self._rows(rows, number, height)
            trips.set(trips.get() + rows.trips)
            if lists:
                with code.when(number.equals(0)):
                    is_finite.set((whole.sums.load(PANEL) * 0.0).equals(0.0).in_all_lanes())

    def _rows(self, rows: _Block, number: Value, height: Value) -> None:
        code = self._code
        step = _BLOCK_VECTORS * code.target.lanes
        # The test for finite weights reads the sums of a whole panel.
        width = PANEL if step == PANEL or self._form.skips_zeros else rows.width
        with code.count(width, step) as column:
            columns = rows.columns + column * self._together
            block = rows._replace(columns=columns, sums=rows.sums + column)
            if not self._form.keeps:
                self._of_any_height(height, block)
                return
            kept = Pointer.to(self._word_type, self._addresses[_WIDENED]) + column
            with code.when(number.equals(0)):
                self._of_any_height(height, block._replace(kept=kept), self._tallest // 2 + 1)
            with code.when(number > 0):
                later = block._replace(columns=kept, is_widened=True)
                self._of_any_height(height, later, self._tallest // 2)

    def _prefetch_for_epilogue(self, first_row: Value, height: Value, panel: Value) -> None:
        """The epilogue does too little arithmetic to hide its own cache misses."""
        code, form = self._code, self._form
        first = _ROW_OFFSETS + 2 * form.is_indirect + form.skips_zeros
        for number in range(EPILOGUE_OPERANDS):
            row_bytes, size = (self._parameters + len(self._given) + 2 * number).first(2)
            with code.when(size > 0):
                start = Pointer.to(DType.UINT8, self._addresses[first + number]) + panel * size
                with code.count(height) as row:
                    line = start + (first_row + row) * row_bytes
                    line.prefetch()
                    (line + (size >> 1)).prefetch()

    def _of_any_height(self, height: Value, block: _Block, least: int = 1) -> None:
        for each in range(self._tallest, least - 1, -1):
            with self._code.when(height.equals(each)):
                self._block(each, block)

    def _block(self, height: int, block: _Block) -> None:
        code, lanes = self._code, self._code.target.lanes
        flipped = flips_rows(code.target, self._form.row_type, self._form.panel_type)
        places = [(i, j) for i in range(height) for j in range(_BLOCK_VECTORS)]
        row_stride = self._given.out_row_stride
        targets = {(i, j): block.sums + row_stride * i + j * lanes for i, j in places}
        zero = code.constant(0, self._word_type, lanes)
        sums = {place: code.variable(zero) for place in places}
        excess = [code.variable(zero) for _ in range(_BLOCK_VECTORS)]
        with code.when((self._given.accumulate | block.start) > 0):
            for place in places:
                sums[place].set(targets[place].load(lanes))
        rows = [self._row(block.first_row + i, block.start).opaque() for i in range(height)]
        offsets = None
        if self._form.is_indirect:
            offsets = (words(self._addresses[_WORD_OFFSETS]) + block.start).opaque()
        with code.count(block.trips) as trip:
            (block.ahead + trip * block.ahead_stride).prefetch()
            k = cast(block.listed[trip], DType.INT64) if block.listed else trip
            offset = offsets[k] if offsets else k * (self._parts * WORD_BYTES)
            for part, columns in enumerate(self._columns(block, k)):
                for i in range(height):
                    factor = replace(rows[i] + offset, dtype=self._word_type)[part].splat(lanes)
                    for j, column in enumerate(columns):
                        self._add(sums[i, j], factor, column)
            if flipped:
                signs = code.constant(int.from_bytes([SIGN_BIT] * QUAD), self._word_type, lanes)
                for total, column in zip(excess, columns, strict=True):
                    self._add(total, signs, column)
        for i, j in places:
            targets[i, j].store(sums[i, j].get() - excess[j].get() if flipped else sums[i, j].get())

    def _row(self, number: Value, start: Value) -> Pointer:
        """Its bytes."""
        left = Pointer.to(DType.UINT8, self._left)
        if self._form.is_indirect:
            return left + words(self._addresses[_ROW_OFFSETS])[number]
        return left + (number * self._given.row_bytes + start * (self._parts * WORD_BYTES))

    def _columns(self, block: _Block, k: Value) -> list[list[Value]]:
        """For each part of a word, that of each of the block's columns."""
        lanes, parts = self._code.target.lanes, range(self._parts)
        vectors = range(0, _BLOCK_VECTORS * lanes, lanes)
        places = [[k * (len(parts) * PANEL) + (n * PANEL + j) for j in vectors] for n in parts]
        if block.is_widened:
            return [[(block.columns + each).load(lanes) for each in own] for own in places]
        is_dense = self._form.is_indirect or self._form.encoding
        stride = PANEL * self._together if is_dense else self._given.depth_stride
        start = block.columns + k * stride
        if self._together > 1:
            start = replace(start, dtype=self._word_type)
        columns = [[(start + j).load(lanes) for j in vectors]]
        if len(parts) > 1:
            columns = [[in_pairs(x, self._form.panel_type, n) for x in columns[0]] for n in parts]
        if block.kept:
            for place, column in zip(chain(*places), chain(*columns), strict=True):
                block.kept[place] = column
        return columns

    def _add(self, total: Variable, row: Value, columns: Value) -> None:
        total.set(add_products(total.get(), row, columns, self._form.panel_type))
