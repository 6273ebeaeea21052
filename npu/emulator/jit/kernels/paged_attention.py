"""The native kernel for paged attention. It reads the KV cache in place, and skips masked blocks.

The softmax is online, a block at a time. Many queries lie along the lanes, so that both products
are register-blocked GEMMs that broadcast the cache's elements, and no reduction crosses lanes.
A single token's few queries would leave most lanes idle, so there a head's size lies along them.

Operands: the dense queries, which the results replace; one head's blocks; the sequence's table; the
positions; scratch. Parameters: the fields of `_Parameters`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import NamedTuple

from npu.emulator.jit.llvm import arithmetic
from npu.emulator.jit.llvm.code import Code, Value, Variable
from npu.emulator.jit.llvm.conversions import cast
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import Pointer, words
from npu.emulator.jit.llvm.target import MAX_LANES, MachineCode, Target
from npu.isa.dtypes import DType
from npu.isa.instructions import BLOCK_TOKENS
from npu.isa.looped.paged_attention import LEAST_PEAK
from npu.isa.status import Status

_VECTORS = 2  # Of queries, in a register block.
_MOST_AT_ONCE = 4
_LINE_ELEMENTS = 16


class PagedForm(NamedTuple):
    group: int
    size: int
    scale: float
    window: int | None


class _Parameters(NamedTuple):
    tokens: Value
    cache_blocks: Value
    listed: Value  # The entries of the table.
    block_stride: Value
    table_stride: Value
    position_stride: Value


class _Block(NamedTuple):
    keys: Pointer
    values: Pointer
    first: Value  # The position of its first key.
    length: Value  # Its keys, up to the last that any query sees.
    following: Pointer


def scratch_bytes(form: PagedForm) -> int:
    return (2 * form.size + BLOCK_TOKENS + 2) * _VECTORS * MAX_LANES * DType.FP32.size_bytes


@cached_kernel
def paged_attention_kernel(target: Target, form: PagedForm) -> MachineCode:
    return _Kernel(target, form).compile()


class _Kernel:
    def __init__(self, target: Target, form: PagedForm) -> None:
        self._code = code = Code(target, "paged_attention", 3)
        self._form, self._lanes = form, target.lanes
        addresses, parameters, self._detail = map(words, code.arguments)
        types = DType.FP32, DType.FP32, DType.INT32, DType.INT32, DType.FP32
        pointers = map(Pointer.to, types, addresses.first(len(types)))
        self._queries, self._cache, self._table, self._positions, self._scratch = pointers
        self._given = _Parameters(*parameters.first(len(_Parameters._fields)))

    def compile(self) -> MachineCode:
        code, form, given = self._code, self._form, self._given
        with code.count(given.listed) as number:
            index = self._entry(number)
            with code.when((index < 0) | (index >= given.cache_blocks)):
                self._detail.store(index)
                code.return_early(int(Status.BAD_INDEX))
        if form.size % self._lanes == 0 and form.group <= self._lanes:
            with code.when(given.tokens.equals(1)):
                self._one_token()
                code.return_early(0)
        rows, height = given.tokens * form.group, _VECTORS * self._lanes
        with code.count(rows, height) as first:
            self._many_queries(first, (rows - first).intrinsic("smin", height))
        return code.finish(0)

    def _entry(self, number: Value) -> Value:
        return cast(self._table[number * self._given.table_stride], DType.INT64)

    def _position(self, token: Value) -> Value:
        return self._positions[token * self._given.position_stride]

    @contextmanager
    def _blocks(self, least: Value, most: Value) -> Iterator[_Block]:
        """Those that tokens between these positions see."""
        code, given, window = self._code, self._given, self._form.window
        end = (cast(most, DType.INT64) + 1).intrinsic("smin", given.listed * BLOCK_TOKENS)
        start = code.word(0)
        if window:
            start = (cast(least, DType.INT64) - (window - 1)).intrinsic("smax", 0) & -BLOCK_TOKENS
        with code.count(end - start, BLOCK_TOKENS) as offset:
            first = start + offset
            number = first / BLOCK_TOKENS
            is_last = first + BLOCK_TOKENS >= end
            keys, following = (
                self._cache + self._entry(each) * given.block_stride
                for each in (number, (start / BLOCK_TOKENS).where(is_last, number + 1))
            )
            # The next job is likely to be for the next head.
            following += code.word(2 * BLOCK_TOKENS * self._form.size).where(is_last, 0)
            count = (end - first).intrinsic("smin", BLOCK_TOKENS)
            values = keys + BLOCK_TOKENS * self._form.size
            yield _Block(keys, values, first, count, following)

    def _masked(self, scores: Value, keys: Value, positions: Value) -> Value:
        is_seen = keys <= positions
        if window := self._form.window:
            is_seen &= positions - keys < window
        return scores.where(is_seen, -math.inf)

    def _floats(self, value: float) -> Value:
        return self._code.constant(value, DType.FP32, self._lanes)

    def _one_token(self) -> None:
        """As many queries at once as their sums fit in registers, since they share every load."""
        code, (group, size, _, _) = self._code, self._form
        most = max(code.target.vector_registers * 5 // 8 * self._lanes // size, 1)
        height = max(each for each in range(1, min(most, _MOST_AT_ONCE) + 1) if group % each == 0)
        with code.count(group, height) as first:
            self._few_queries([self._queries + (first + row) * size for row in range(height)])

    def _few_queries(self, queries: list[Pointer]) -> None:
        code, lanes, (_, size, scale, _) = self._code, self._lanes, self._form
        columns, position = range(0, size, lanes), self._position(code.word(0))
        weights = [self._scratch + row * BLOCK_TOKENS for row in range(len(queries))]
        # A query's peak is in every lane, and each lane has a part of its total.
        peaks, totals = ([code.variable(self._floats(x)) for _ in queries] for x in (LEAST_PEAK, 0))
        sums = [[code.variable(self._floats(0)) for _ in columns] for _ in queries]
        with self._blocks(position, position) as block:
            old = [each.get() for each in peaks]
            with code.count(block.length, lanes) as k:
                numbers = cast(block.first + k, DType.INT32).splat(lanes)
                numbers += code.constant(list(range(lanes)), DType.INT32, lanes)
                keys = [block.keys + (k + i) * size for i in range(lanes)]
                for row, query in enumerate(queries):
                    vectors, dots = [(query + j).load(lanes) * scale for j in columns], []
                    for i, key in enumerate(keys):
                        lines = _share(row * lanes + i, size / len(queries))
                        _prefetch(block.following + k * size, lines)
                        dots.append(_dot(vectors, key))
                    scores = self._masked(_lane_sums(dots), numbers, position.splat(lanes))
                    weights[row][k] = scores
                    peaks[row].set(_larger(scores, peaks[row].get()))
            for before, peak, total, own in zip(old, peaks, totals, sums, strict=True):
                peak.set(arithmetic.reduce_lanes("max", peak.get()))
                shrinkage = _exp(before - peak.get())
                for each in (total, *own):
                    each.set(each.get() * shrinkage)
            with code.count(block.length, lanes) as k:
                for line, peak, total in zip(weights, peaks, totals, strict=True):
                    line[k] = power = _exp((line + k).load(lanes) - peak.get())
                    total.set(total.get() + power)
            with code.count(block.length) as k:
                _prefetch(block.following + (k + BLOCK_TOKENS) * size, _share(0, size))
                for n, j in enumerate(columns):
                    value = (block.values + k * size + j).load(lanes)
                    for line, own in zip(weights, sums, strict=True):
                        own[n].set(line[k].splat(lanes).multiply_add(value, own[n].get()))
        for query, total, own in zip(queries, totals, sums, strict=True):
            whole = arithmetic.reduce_lanes("add", total.get())
            for j, each in zip(columns, own, strict=True):
                query[j] = each.get() / whole

    def _many_queries(self, first: Value, count: Value) -> None:
        """All of its scratch is transposed: a line has one number for each query."""
        code, lanes, (group, size, scale, _) = self._code, self._lanes, self._form
        height, vectors = _VECTORS * lanes, range(0, _VECTORS * lanes, lanes)
        queries, sums = self._scratch, self._scratch + size * height
        weights = sums + size * height
        listed = Pointer.to(DType.INT32, (weights + BLOCK_TOKENS * height).address)
        with code.count(height) as row:  # The last query is repeated, to fill the lanes.
            own = first + row.intrinsic("smin", count - 1)
            listed[row] = self._position(own / group)
            self._along_size(
                lambda j: (queries + j * height + row).store(self._queries[own * size + j] * scale)
            )
        with code.count(size * height, lanes) as at:
            sums[at] = self._floats(0)
        positions = [(listed + j).load(lanes) for j in vectors]
        least, most = (
            arithmetic.reduce_lanes(each, arithmetic.apply(each, DType.INT32, positions)).lane(0)
            for each in ("min", "max")
        )
        peaks, totals = ([code.variable(self._floats(x)) for _ in vectors] for x in (LEAST_PEAK, 0))
        step = 8 if code.target.vector_registers == 32 else 4
        with self._blocks(least, most) as block:
            old = [each.get() for each in peaks]
            with code.count(block.length, step) as k:
                scores = [[code.variable(self._floats(0)) for _ in vectors] for _ in range(step)]
                _multiply(scores, block.keys + k * size, size, 1, queries, code.word(size))
                for i, n in product(range(step), range(_VECTORS)):
                    number = cast(block.first + k + i, DType.INT32).splat(lanes)
                    score = self._masked(scores[i][n].get(), number, positions[n])
                    weights[(k + i) * height + n * lanes] = score
                    peaks[n].set(_larger(score, peaks[n].get()))
            shrinkages = [_exp(x - peak.get()) for x, peak in zip(old, peaks, strict=True)]
            for total, shrinkage in zip(totals, shrinkages, strict=True):
                total.set(total.get() * shrinkage)
            with code.count(block.length) as k:
                _prefetch(block.following + k * (2 * size), _share(0, 2 * size))
                for j, peak, total in zip(vectors, peaks, totals, strict=True):
                    place = weights + k * height + j
                    place.store(power := _exp(place.load(lanes) - peak.get()))
                    total.set(total.get() + power)
            weigh = partial(self._weigh, block, weights, sums, shrinkages)
            with code.count(size - size % step, step) as column:
                weigh(column, step)
            if size % step:
                weigh(code.word(size - size % step), size % step)
        with code.count(size) as column:
            for j, total in zip(vectors, totals, strict=True):
                place = sums + column * height + j
                place.store(place.load(lanes) / total.get())
        with code.count(count) as row:
            result = self._queries + (first + row) * size
            self._along_size(lambda j: (result + j).store(sums[j * height + row]))

    def _along_size(self, move: Callable[[Value], None]) -> None:
        unrolled = math.gcd(self._form.size, 8)
        with self._code.count(self._form.size, unrolled) as first:
            for offset in range(unrolled):
                move(first + offset)

    def _weigh(
        self,
        block: _Block,
        weights: Pointer,
        sums: Pointer,
        shrinkages: list[Value],
        column: Value,
        width: int,
    ) -> None:
        code, lanes = self._code, self._lanes
        places = [
            [sums + ((column + i) * _VECTORS + n) * lanes for n in range(_VECTORS)]
            for i in range(width)
        ]
        mixed = [
            [code.variable(x.load(lanes) * by) for x, by in zip(line, shrinkages, strict=True)]
            for line in places
        ]
        _multiply(mixed, block.values + column, 1, self._form.size, weights, block.length)
        for i, n in product(range(width), range(_VECTORS)):
            places[i][n].store(mixed[i][n].get())


def _multiply(
    sums: list[list[Variable]], left: Pointer, across: int, along: int, lines: Pointer, depth: Value
) -> None:
    """sums[i] += left[i * across + k * along] * lines[k], for each k of the depth."""
    code, lanes = left.code, left.code.target.lanes
    with code.count(depth) as k:
        line = [(lines + (k * _VECTORS + n) * lanes).load(lanes) for n in range(_VECTORS)]
        for i, row in enumerate(sums):
            factor = (left + k * along)[i * across].splat(lanes)
            for total, vector in zip(row, line, strict=True):
                total.set(factor.multiply_add(vector, total.get()))


def _share(number: int, elements: float) -> range:
    """The cache lines that start in this one of some equal parts."""
    first, end = (math.ceil(x * elements / _LINE_ELEMENTS) for x in (number, number + 1))
    return range(first, end)


def _prefetch(start: Pointer, lines: range) -> None:
    """Memory is fastest if these come evenly, in order, and a block before their use."""
    for line in lines:
        (start + line * _LINE_ELEMENTS).prefetch(level=1)


def _dot(query: list[Value], key: Pointer) -> Value:
    """The sum of its lanes is the dot product."""
    lanes = query[0].lanes
    total = query[0] * key.load(lanes)
    for n, each in enumerate(query[1:], 1):
        total = each.multiply_add((key + n * lanes).load(lanes), total)
    return total


def _lane_sums(vectors: list[Value]) -> Value:
    """Lane i is the sum of the lanes of vector i."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = _lane_sums(vectors[: len(vectors) // 2]), _lane_sums(vectors[len(vectors) // 2 :])
    return low.shuffled(range(0, 2 * low.lanes, 2), high) + low.shuffled(
        range(1, 2 * low.lanes, 2), high
    )


def _larger(a: Value, b: Value) -> Value:
    """It may drop a NaN, whose exponential will spoil the sums anyway."""
    return a.where(a > b, b)


def _exp(x: Value) -> Value:
    return arithmetic.apply("exp", DType.FP32, [x])
