"""The instructions of paged attention.

Some tokens of one sequence stay on an NPC, with their queries for one head of keys. Two rounds for
each part of the sequence's blocks gather its keys, and then its values. The softmax is online: the
sums so far are scaled down whenever a part raises the largest score.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from npu.hardware.spec import CardSpec
from npu.isa import functions
from npu.isa.dtypes import DType
from npu.isa.instructions import (
    BLOCK_TOKENS,
    PANEL,
    Copy,
    Gather,
    Matmul,
    Scalar,
    Step,
    Vector,
    padded_columns,
)
from npu.isa.looped.program import PagedAttention, TileLoop
from npu.isa.looped.rounds import Round, batched
from npu.isa.looped.tiling import paged_box
from npu.isa.tile import Box, Shape, Space, Tile, boxes

# Finite, so that a part whose keys are all masked adds zeros and not NaNs.
LEAST_PEAK = float(np.finfo(np.float32).min)

_KEYS, _VALUES = range(2)
# A tile, an INT32 or FP32 number, or a function's name and operands. "row add" is a reduction.
_Term: TypeAlias = "Tile | float | tuple[_Term | str, ...]"


def paged_rounds(loop: TileLoop, head: PagedAttention, spec: CardSpec) -> Iterator[Round]:
    expression, most, numbers = loop.expression, loop.capacity.panels, itertools.count()
    parts = [each for (each,) in boxes(head.table.shape[1:], (most,))]
    every = list(boxes(expression.shape, paged_box(expression.shape, loop.capacity)))
    for some in batched(every, spec.npcs_per_cluster):
        for part, operand in itertools.product(parts, (_KEYS, _VALUES)):
            now = Round(spec, next(numbers))
            for box in some:
                trip = Trip(now, head, box, most, expression.origin)
                if operand == _KEYS and part is parts[0]:
                    trip.begin()
                (trip.score if operand == _KEYS else trip.weigh)(part)
                if operand == _VALUES and part is parts[-1]:
                    now.finish(expression, box, trip.end(part))
            yield now


class _Softmax(NamedTuple):
    """For each query, over the keys so far. The sums are of exponentials less the `peak`."""

    peak: Tile
    total: Tile
    weighted: Tile


class Trip:
    """Its tiles in L1 are (tokens, group, ...), and have the same addresses in every round."""

    def __init__(self, now: Round, head: PagedAttention, box: Box, most: int, origin: str) -> None:
        now.start_trip()
        self._now, self._head, self._box, self._most, self._origin = now, head, box, most, origin
        _, tokens, _, group, self._size = map(len, box)
        self._rows, keys = (tokens, group), most * BLOCK_TOKENS
        self._queries = now.in_l1(head.queries.dtype, (*self._rows, self._size))
        self._positions = now.in_l1(DType.INT32, (tokens, 1, 1))
        self._last = now.in_l1(DType.INT32, (1, 1, 1))
        self._offsets = now.in_l1(DType.INT32, (1, 1, keys))
        self._weights = self._floats(keys)
        # An instruction may not overwrite its operand, so parts alternate between two.
        self._softmaxes = [_Softmax(*map(self._floats, (1, 1, self._size))) for _ in range(2)]

    def begin(self) -> None:
        now, head, origin, offsets = self._now, self._head, self._origin, self._offsets
        sources = head.queries.part(self._box), head.positions.part(self._box[:2])
        for source, target in zip(sources, (self._queries, self._positions), strict=True):
            staged = now.stage(source, origin)
            now.issue(Copy(staged, target.reshaped(staged.shape) or target, origin))
        self._compute(self._last, ("row max", self._positions), self._positions.shape, 0)
        self._compute(offsets.sliced(-1, 0, 1), 0)
        for done in (1 << n for n in range((offsets.size - 1).bit_length())):
            count = min(done, offsets.size - done)
            self._compute(
                offsets.sliced(-1, done, count), ("add", offsets.sliced(-1, 0, count), done)
            )
        for tile, value in zip(self._softmaxes[0], (LEAST_PEAK, 0.0, 0.0), strict=True):
            self._compute(tile, value)

    def score(self, part: range) -> None:
        now, head, keys = self._now, self._head, len(part) * BLOCK_TOKENS
        panels = now.in_l1(DType.FP32, (1, len(part), self._size, PANEL))
        in_panels = panels.viewed(panels.shape[1:], panels.strides[1:]).transposed((0, 2, 1))
        now.issue(Copy(self._gathered(part, _KEYS), in_panels, self._origin))
        products = ("mul", self._product(self._queries, panels, keys), float(head.scale))
        position = ("add", self._offsets.sliced(-1, 0, keys), part.start * BLOCK_TOKENS)
        is_seen: _Term = ("le", position, self._positions)
        if head.window:
            is_seen = ("and", is_seen, ("lt", ("sub", self._positions, position), head.window))
        scores, weights = self._floats(keys), self._weights.sliced(-1, 0, keys)
        old, new = self._before_and_after(part)
        self._compute(scores, ("select", is_seen, products, -math.inf))
        self._compute(new.peak, ("max", old.peak, ("row max", scores)), scores.shape)
        self._compute(weights, ("exp", ("sub", scores, new.peak)))
        total = ("add", ("mul", old.total, _shrinkage(old, new)), ("row add", weights))
        self._compute(new.total, total, weights.shape)

    def weigh(self, part: range) -> None:
        now, keys, pitch = self._now, len(part) * BLOCK_TOKENS, padded_columns(self._size)
        values = now.load(self._gathered(part, _VALUES), self._origin)
        own = now.in_l1(DType.FP32, (len(part), BLOCK_TOKENS, pitch))
        # The rest of a block may hold anything that another sequence has left, such as NaN.
        offsets = self._offsets.viewed((len(part), BLOCK_TOKENS, 1), (BLOCK_TOKENS, 1, 1))
        is_own = ("le", ("add", offsets, part.start * BLOCK_TOKENS), self._last)
        self._compute(own.sliced(-1, 0, self._size), ("select", is_own, values, 0.0))
        panels = own.viewed((1, pitch // PANEL, keys, PANEL), (0, PANEL, pitch, 1))
        sums = self._product(self._weights.sliced(-1, 0, keys), panels, self._size)
        old, new = self._before_and_after(part)
        self._compute(new.weighted, ("add", ("mul", old.weighted, _shrinkage(old, new)), sums))

    def end(self, last_part: range) -> Tile:
        """Gives the result, in the shape of the box."""
        _, softmax = self._before_and_after(last_part)
        result = self._floats(self._size)
        self._compute(result, ("div", softmax.weighted, softmax.total))
        return Tile.dense(Space.L1, result.address, DType.FP32, tuple(map(len, self._box)))

    def _floats(self, columns: int) -> Tile:
        return self._now.in_l1(DType.FP32, (*self._rows, columns))

    def _before_and_after(self, part: range) -> tuple[_Softmax, _Softmax]:
        parity = part.start // self._most % 2
        return self._softmaxes[parity], self._softmaxes[1 - parity]

    def _gathered(self, part: range, operand: int) -> Tile:
        """(blocks, tokens, size) in LLB."""
        blocks, table, (sequence, _, head, *_) = self._head.blocks, self._head.table, self._box
        skip = head.start * blocks.strides[1] + operand * blocks.strides[2]
        shape, strides = (x[:1] + x[3:] for x in (blocks.shape, blocks.strides))
        listed = table.part((sequence, part))
        operands = (
            blocks.viewed(shape, strides, skip),
            listed.viewed((len(part),), listed.strides[1:]),
        )
        rows = self._now.incoming(DType.FP32, (len(part), *shape[1:]))
        self._now.dma_in.append(Gather(*operands, rows, self._origin, from_end=False))
        return rows

    def _product(self, left: Tile, panels: Tile, columns: int) -> Tile:
        padded = panels.shape[1] * PANEL
        sums = Tile.dense(Space.IM, 0, DType.FP32, (1, math.prod(self._rows), padded))
        self._now.issue(Matmul(left, panels, sums, False, self._origin))
        return Tile.dense(Space.IM, 0, DType.FP32, (*self._rows, padded)).sliced(-1, 0, columns)

    def _compute(self, target: Tile, term: _Term, shape: Shape = (), axis: int = 2) -> None:
        """With a `shape`, the term has reductions along that axis of it."""
        leaves = list(dict.fromkeys(_leaves(term)))
        inputs = tuple(x for x in leaves if isinstance(x, Tile))
        scalars = tuple(x for x in leaves if isinstance(x, Scalar))
        values: list[Tile | Scalar | Step] = [*inputs, *scalars]

        def number(term: _Term) -> int:
            if isinstance(term, Tile) or not isinstance(term, tuple):
                return values.index(next(_leaves(term)))
            numbers = tuple(number(x) for x in term if not isinstance(x, str))
            types = [values[x].dtype.in_registers for x in numbers]
            row, _, function = str(term[0]).rpartition(" ")
            dtype = types[0] if row else functions.result_type(function, types)
            values.append(Step(function, dtype, numbers, bool(row)))
            return len(values) - 1

        number(term)
        steps, rows = tuple(x for x in values if isinstance(x, Step)), (axis,) * bool(shape)
        self._now.issue(
            Vector(shape or target.shape, inputs, scalars, steps, rows, target, self._origin)
        )


def _shrinkage(old: _Softmax, new: _Softmax) -> _Term:
    return ("exp", ("sub", old.peak, new.peak))


def _leaves(term: "_Term | str") -> Iterator[Tile | Scalar]:
    if isinstance(term, Tile):
        yield term
    elif isinstance(term, tuple):
        for each in term:
            yield from _leaves(each)
    elif not isinstance(term, str):
        yield Scalar.of(np.array(term, np.int32 if isinstance(term, int) else np.float32))
