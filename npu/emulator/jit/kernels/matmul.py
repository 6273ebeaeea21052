"""The native GEMM, for the MME: FP32 or 8-bit rows times packed panels, with register blocking.

Each sum runs along the depth in order, whatever block it falls in. Widening FP16 in the innermost
loop cost 9%, so a panel's first block leaves what it widens for the others.

Operands: the dense rows, the panels, the target, what to prefetch last, room for a widened panel.
Parameters: `Sizes`, flattened; whether to accumulate; the bytes to prefetch with each batch item.
"""

from dataclasses import replace
from typing import NamedTuple

from npu.emulator.jit.dispatcher import DECLINED
from npu.emulator.jit.kernels.dot_products import SIGN_BIT, add_products, flips_rows, has_vnni
from npu.emulator.jit.llvm.code import Code, Value, Variable
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import Pointer, words
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.isa.dtypes import DType
from npu.isa.instructions import BYTE_TYPES, PANEL, QUAD

_BLOCK_VECTORS = 2
_LINE_BYTES = 64


class Sizes(NamedTuple):
    batch: int
    rows: int
    words: int  # The depth, in FP32 values or quads of bytes.
    panels: int
    right_strides: tuple[int, ...]  # Of the batch, the panels and the depth.
    target_strides: tuple[int, ...]  # Of the batch and the rows.

    @property
    def flat(self) -> tuple[int, ...]:
        return (*self[:4], *self.right_strides, *self.target_strides)


def tallest_block(target: Target, row_type: DType, panel_type: DType) -> int:
    """Each row of a block takes two vector registers for its sums, and one for its address."""
    if target.vector_registers == 32:
        return 8
    is_plain = has_vnni(target) and not flips_rows(target, row_type, panel_type)
    return 4 if panel_type in BYTE_TYPES and not is_plain else 6


@cached_kernel
def matmul_kernel(target: Target, row_type: DType, panel_type: DType, keeps: bool) -> MachineCode:
    """With `keeps`, it saves each panel as FP32 for later blocks, and declines a single block."""
    return _Gemm(target, row_type, panel_type).compile(keeps)


class _Parameters(NamedTuple):
    """As the kernel has loaded them."""

    batch: Value
    rows: Value
    depth: Value  # In words.
    panels: Value
    batch_stride: Value
    panel_stride: Value
    depth_stride: Value
    out_batch_stride: Value
    out_row_stride: Value
    accumulate: Value
    last_ahead_bytes: Value


class _RowBlocks(NamedTuple):
    """Blocks differ in height by one at most: a short last block would idle the FMA units."""

    blocks: Value
    shortest: Value
    taller: Value  # How many are.
    ahead_stride: Value


class _Block(NamedTuple):
    """Where one block's operands start."""

    rows: Pointer
    columns: Pointer
    depth_stride: Value
    sums: Pointer
    ahead: Pointer  # Of bytes.
    ahead_stride: Value
    kept: Pointer | None


class _Gemm:
    def __init__(self, target: Target, row_type: DType, panel_type: DType) -> None:
        self._row_type, self._panel_type = row_type, panel_type
        self._word_type = DType.INT32 if panel_type in BYTE_TYPES else DType.FP32
        self._together = QUAD if panel_type in BYTE_TYPES else 1
        self._code = Code(target, "matmul", 3)
        addresses = words(self._code.arguments[0]).first(5)
        self._left, self._right, self._out, self._last_ahead, self._widened = addresses
        self._given = _Parameters(*words(self._code.arguments[1]).first(len(_Parameters._fields)))
        self._tallest = tallest_block(target, row_type, panel_type)

    def compile(self, keeps: bool) -> MachineCode:
        code, given, last_bytes = self._code, self._given, self._given.last_ahead_bytes
        if keeps:
            with code.when(given.rows <= self._tallest):
                code.return_early(DECLINED)
        left, out = (Pointer.to(self._word_type, each) for each in (self._left, self._out))
        right = Pointer.to(self._panel_type, self._right)
        panel_bytes = given.depth * (PANEL * self._together * self._panel_type.size_bytes)
        # Divisions are slow beside a Fourier stage's shallow panels. For FP16 they stay in the
        # loop: taking them out cost MobileNetV2 3 to 9%.
        early = self._panel_type is DType.FP32
        cuts = [self._cut(each) for each in (last_bytes, panel_bytes) if early]
        with code.count(given.batch) as item, code.count(given.panels) as panel:
            b = right + item * given.batch_stride + panel * given.panel_stride
            is_last = (panel + 1).equals(given.panels)
            last_ahead = self._last_ahead + item * last_bytes
            ahead = last_ahead.where(is_last, (b + given.panel_stride).address)
            a = left + item * given.rows * given.depth
            c = out + item * given.out_batch_stride + panel * PANEL
            if early:
                cut = _RowBlocks(
                    *(last.where(is_last, other) for last, other in zip(*cuts, strict=True))
                )
            else:
                cut = self._cut(last_bytes.where(is_last, panel_bytes))
            self._panel(a, b, c, ahead, cut, keeps)
        return code.finish(0)

    def _cut(self, ahead_bytes: Value) -> _RowBlocks:
        """Weights come from main memory, so each block prefetches its share of the next panel."""
        rows, depth = self._given.rows, self._given.depth
        blocks = (rows + (self._tallest - 1)) / self._tallest
        shortest, taller = rows / blocks, rows % blocks
        stride = ((ahead_bytes - 1) / (blocks * depth) + 1).intrinsic("smin", _LINE_BYTES)
        return _RowBlocks(blocks, shortest, taller, stride)

    def _panel(
        self, a: Pointer, b: Pointer, c: Pointer, ahead: Value, cut: _RowBlocks, keeps: bool
    ) -> None:
        code, depth, (blocks, shortest, taller, stride) = self._code, self._given.depth, cut
        widened = Pointer.to(DType.FP32, self._widened)
        with (
            code.count(blocks) as number,
            code.count(PANEL, _BLOCK_VECTORS * code.target.lanes) as column,
        ):
            row = number * shortest + number.intrinsic("smin", taller)
            height = (shortest + 1).where(number < taller, shortest)
            block = _Block(
                rows=a + row * depth,
                columns=b + column * self._together,
                depth_stride=self._given.depth_stride,
                sums=c + row * self._given.out_row_stride + column,
                ahead=Pointer.to(DType.UINT8, ahead) + number * depth * stride,
                ahead_stride=stride,
                kept=widened + column if keeps else None,
            )
            if block.kept is None:
                self._of_any_height(height, block)
                return
            with code.when(number.equals(0)):
                self._of_any_height(height, block, least=self._tallest // 2 + 1)
            with code.when(number > 0):
                later = block._replace(columns=block.kept, depth_stride=code.word(PANEL), kept=None)
                self._of_any_height(height, later, least=self._tallest // 2)

    def _of_any_height(self, height: Value, block: _Block, least: int = 1) -> None:
        for each in range(self._tallest, least - 1, -1):
            with self._code.when(height.equals(each)):
                self._block(each, block)

    def _block(self, height: int, block: _Block) -> None:
        code, lanes = self._code, self._code.target.lanes
        flipped = flips_rows(code.target, self._row_type, self._panel_type)
        places = [(i, j) for i in range(height) for j in range(_BLOCK_VECTORS)]
        row_stride = self._given.out_row_stride
        targets = {(i, j): block.sums + row_stride * i + j * lanes for i, j in places}
        zero = code.constant(0, self._word_type, lanes)
        sums = {place: code.variable(zero) for place in places}
        excess = [code.variable(zero) for _ in range(_BLOCK_VECTORS)]
        with code.when(self._given.accumulate > 0):
            for place in places:
                sums[place].set(targets[place].load(lanes))
        rows = [block.rows + self._given.depth * i for i in range(height)]
        with code.count(self._given.depth) as k:
            (block.ahead + k * block.ahead_stride).prefetch()
            columns = self._columns(block, k)
            for i in range(height):
                factor = rows[i][k].splat(lanes)
                for j, column in enumerate(columns):
                    self._add(sums[i, j], factor, column)
            if flipped:
                signs = code.constant(int.from_bytes([SIGN_BIT] * QUAD), self._word_type, lanes)
                for total, column in zip(excess, columns, strict=True):
                    self._add(total, signs, column)
        for i, j in places:
            targets[i, j].store(sums[i, j].get() - excess[j].get() if flipped else sums[i, j].get())

    def _columns(self, block: _Block, k: Value) -> list[Value]:
        """A word of each of the block's columns."""
        lanes, start = self._code.target.lanes, block.columns + k * block.depth_stride
        if self._together > 1:
            start = replace(start, dtype=self._word_type)
        columns = [(start + j * lanes).load(lanes) for j in range(_BLOCK_VECTORS)]
        if block.kept:
            for j, column in enumerate(columns):
                block.kept[k * PANEL + j * lanes] = column
        return columns

    def _add(self, total: Variable, row: Value, columns: Value) -> None:
        total.set(add_products(total.get(), row, self._row_type, columns, self._panel_type))
