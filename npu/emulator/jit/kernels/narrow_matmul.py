"""The native GEMM that multiplies the codes of encoded panels as it reads them from memory.

It is for rows that are few, or quantised. The sums of one word are made of bare codes, in
registers, and are scaled as they are added to the target. Codes narrower than a byte are not even
centred: sum(x * (code - zero)) = sum(x * code) - zero * sum(x)

Operands: the records of `narrow_rows`, the panels, the target. Parameters: the counts of rows,
words and columns; the strides of the panels, the words and the target's rows; whether it adds.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from npu.emulator.jit.kernels.blocking import RowBlocks
from npu.emulator.jit.kernels.dot_products import ByteProducts, SmallProducts
from npu.emulator.jit.kernels.narrow_rows import place_value, record_bytes, values_bytes
from npu.emulator.jit.kernels.widening import Columns, level
from npu.emulator.jit.llvm.code import Code, Value, Variable
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import Pointer, words
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.isa.dtypes import DType
from npu.isa.encodings import Encoding
from npu.isa.instructions import PANEL, QUAD

# So many independent sums keep two FMA units busy.
_SUMS = 8
# The depths of a trip. Quantised ones may be no more, since they can be summed in 16 bits.
_FLOAT_DEPTHS, _QUANTISED_DEPTHS = 8, 32
_LINE_BYTES, _AHEAD_BYTES = 64, 4096

_Place = tuple[int, int]  # A row, and a vector of columns.


@cached_kernel
def narrow_matmul_kernel(target: Target, encoding: Encoding) -> MachineCode:
    code = Code(target, "narrow_matmul", 3)
    addresses, parameters = map(words, code.arguments[:2])
    records, right, out = (Pointer.to(DType.UINT8, each) for each in addresses.first(3))
    rows, count, columns, panel_stride, word_stride, pitch, accumulate = parameters.first(7)
    tallest = target.vector_registers // 4
    blocks, row_bytes = RowBlocks(rows, tallest), count * record_bytes(encoding)
    with code.count((columns + (PANEL - 1)) / PANEL) as panel, code.count(blocks.count) as number:
        row, height = blocks.first_row(number), blocks.height(number)
        sums = replace(out, dtype=DType.FP32) + row * pitch + panel * PANEL
        with code.when(accumulate.equals(0)), code.count(height) as i:
            sums[i * pitch] = code.constant(0, DType.FP32, PANEL)
        for each in range(1, tallest + 1):
            with code.when(height.equals(each)):
                starts = [(records + (row + i) * row_bytes).opaque() for i in range(each)]
                targets = [(sums + pitch * i).opaque() for i in range(each)]
                with code.count(count) as word:
                    own = [start + word * record_bytes(encoding) for start in starts]
                    codes = right + panel * panel_stride + word * word_stride
                    _add_word(encoding, own, codes, targets)
    return code.finish(0)


def _add_word(
    encoding: Encoding, records: list[Pointer], word: Pointer, targets: list[Pointer]
) -> None:
    code, lanes = word.code, word.code.target.lanes
    count = min(4 if len(records) == 1 else 2, PANEL // lanes)
    with code.count(PANEL, count * lanes) as first:
        vectors = [Columns(encoding, word, first + j * lanes) for j in range(count)]
        block = _Block(encoding, records, vectors)
        sums = block.quantised_sums() if encoding.quantises_rows else block.float_sums()
        scales = [each.scale() for each in vectors]
        for (i, j), value in sums:
            target, scale = targets[i] + vectors[j].first, scales[j]
            if encoding.quantises_rows:
                scale = block.row_step(i) * scale if scale else block.row_step(i)
            total = target.load(lanes)
            target.store(value.multiply_add(scale, total) if scale else value + total)


class _Block:
    """Some rows by some vectors of columns, over one word. Its sums are not yet scaled."""

    def __init__(self, encoding: Encoding, records: list[Pointer], vectors: list[Columns]) -> None:
        self._encoding, self._records, self._vectors = encoding, records, vectors
        self._code, self._lanes = records[0].code, records[0].code.target.lanes
        self._places = list(product(range(len(records)), range(len(vectors))))

    def float_sums(self) -> Iterator[tuple[_Place, Value]]:
        code, encoding, kind = self._code, self._encoding, self._encoding.codes
        chains = [self._zeros(DType.FP32) for _ in range(max(_SUMS // len(self._places), 1))]
        zeros = [None if kind.is_small_integer else each.zero() for each in self._vectors]
        if kind.is_small_integer:
            for place in self._places:
                chains[0][place].set(self._correction(place))
        depths = max(len(self._encoding.shifts), _FLOAT_DEPTHS)
        with code.count(encoding.depth, depths) as start:
            self._prefetch(start, depths)
            for k in range(depths):
                number, position = divmod(k, len(self._encoding.shifts))
                if position == 0:
                    lines = self._lines(start, number)
                weights = [self._weights(*each, k) for each in zip(lines, zeros, strict=True)]
                for i, record in enumerate(self._records):
                    factor = (replace(record, dtype=DType.FP32) + start)[k].splat(self._lanes)
                    for j, each in enumerate(weights):
                        total = chains[k % len(chains)][i, j]
                        total.set(factor.multiply_add(each, total.get()))
        for place in self._places:
            first, *others = (chain[place].get() for chain in chains)
            yield place, sum(others, first)

    def _weights(self, line: Value, zero: Value | None, k: int) -> Value:
        kind = self._encoding.codes
        if shift := place_value(self._encoding, k):
            return (line & ((1 << kind.bits) - 1 << shift)).converted("sitofp", DType.FP32)
        weights = level(kind, line, self._encoding.shifts[k % len(self._encoding.shifts)])
        return weights - zero if zero else weights

    def quantised_sums(self) -> Iterator[tuple[_Place, Value]]:
        code, encoding, kind = self._code, self._encoding, self._encoding.codes
        sums, depths = self._zeros(DType.INT32), min(encoding.depth, _QUANTISED_DEPTHS)
        mask = int.from_bytes([(1 << kind.bits) - 1] * QUAD)
        adder = SmallProducts if kind.is_small_integer else ByteProducts
        with code.count(encoding.depth, depths) as start:
            self._prefetch(start, depths)
            products = {place: adder(sums[place].get()) for place in self._places}
            for k in range(0, depths, QUAD):
                number, position = divmod(k, len(self._encoding.shifts))
                if position == 0:
                    lines = self._lines(start, number)
                quads = [(line >> self._encoding.shifts[position]) & mask for line in lines]
                for i, record in enumerate(self._records):
                    row = replace(record + start + k, dtype=DType.INT32).load().splat(self._lanes)
                    for j, each in enumerate(quads):
                        products[i, j].add(row, each)
            for place in self._places:
                sums[place].set(products[place].total())
        for place in self._places:
            exact = sums[place].get().converted("sitofp", DType.FP32)
            yield place, exact + self._correction(place)

    def row_step(self, row: int) -> Value:
        return self._number(row, 0)

    def _lines(self, start: Value, number: int) -> list[Value]:
        first = start >> len(self._encoding.shifts).bit_length() - 1
        return [each.line(first + number) for each in self._vectors]

    def _zeros(self, dtype: DType) -> dict[_Place, Variable]:
        zero = self._code.constant(0, dtype, self._lanes)
        return {place: self._code.variable(zero) for place in self._places}

    def _number(self, row: int, position: int) -> Value:
        numbers = self._records[row] + values_bytes(self._encoding)
        return replace(numbers, dtype=DType.FP32)[position].splat(self._lanes)

    def _correction(self, place: _Place) -> Value:
        """What the zero point adds to a sum of bare codes."""
        zero = self._vectors[place[1]].zero() if self._encoding.zeros else None
        total = self._number(place[0], 1)
        return total * zero if zero else total

    def _prefetch(self, start: Value, depths: int) -> None:
        """A trip's share of the word's bytes, some way ahead: words and panels follow in memory."""
        depth_bytes = -(-self._encoding.word_bytes // self._encoding.depth)
        ahead = self._vectors[0].word + start * depth_bytes + _AHEAD_BYTES
        share = len(self._vectors) * self._lanes * depths * depth_bytes // PANEL
        ahead += self._vectors[0].first * -(-depths * depth_bytes // PANEL)
        for offset in range(0, share, _LINE_BYTES):
            (ahead + offset).prefetch(level=1)
