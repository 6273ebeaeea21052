"""Keeps an embedding table narrow: its rows are gathered as codes, and widened on the VME."""

import math
from functools import cache

import numpy as np

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.constants import lazy_ops
from npu.compiler.ir.constants.lazy import Box, Lazy, Tensor
from npu.compiler.ir.constants.narrow import Coded, Narrow, narrowest
from npu.compiler.ir.folding import literal
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Constant, Gather
from npu.isa.dtypes import Array, DType
from npu.isa.encodings import CodeType, levels_of


def gather_codes(graph: Graph) -> Graph:
    """gather(table: narrow, ids)
    ->  mul(sub(level(gather(codes, ids)), gather(zeros, ids)), gather(scales, ids))
    """
    if not any(isinstance(node.value, Narrow) for node in graph.nodes):
        return graph
    table_of = cache(_Table)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        value = inputs[0].value if isinstance(node.op, Gather) else None
        if not isinstance(node.op, Gather) or not isinstance(value, Narrow) or len(value.shape) < 2:
            return node.with_inputs(inputs)
        return table_of(value, inputs[0].origin).rows(Builder(node.origin), node.op, inputs[1])

    return graph.rewrite(rule)


class _Table:
    """The constants that all the gathers from one table share."""

    def __init__(self, value: Narrow, origin: str) -> None:
        self._coded = x = value.coded
        self._codes = literal(_packed_rows(x), x.kind.carrier, origin)
        self._zero = _parameter(x.zero, origin, DType.INT8, DType.FP16)
        self._scale = _parameter(x.scale, origin, DType.FP16)

    def rows(self, b: Builder, gather: Gather, indices: Node) -> Node:
        x, count = self._coded, indices.shape[0]
        (rows, *shape), (block, *blocks), (_, *grid) = x.codes.shape, x.blocks, x.grid
        codes = b.emit(gather, self._codes, indices)
        if x.kind.bits < 8:
            shifts = b.constant(np.arange(0, 8, x.kind.bits)[:, None], DType.UINT8)
            parts = b.apply("shr", b.reshape(codes, (count, 1, codes.shape[1])), shifts)
            codes = b.apply("and", parts, (1 << x.kind.bits) - 1)
        values = levels(b, x.kind, codes)
        values = b.reshape(values, (count, math.prod(values.shape[1:])))
        values = b.reshape(b.slice(values, 1, 0, math.prod(shape)), (count, *shape))

        # Each axis becomes two: the blocks, and the elements of each.
        blocks = list(map(min, blocks, shape))
        for axis, (size, number, each) in enumerate(zip(shape, grid, blocks, strict=True), 1):
            values = b.pad_axis(values, axis, 0, number * each - size, b.constant(0, DType.FP32))
        padded = values.shape
        split = [(n, each) for n, each in zip(grid, blocks, strict=True)]
        values = b.reshape(values, (count, *(n for pair in split for n in pair)))
        if 1 < block < rows:
            numbers = b.constant(np.arange(rows) // block, DType.INT32)
            indices = b.emit(gather, numbers, indices)
        for function, given, neutral in (("sub", self._zero, 0), ("mul", self._scale, 1)):
            if isinstance(given, Node):
                own = b.cast(given if block >= rows else b.emit(gather, given, indices), DType.FP32)
                own = b.reshape(own, (own.shape[0], *(n for each in grid for n in (each, 1))))
                values = b.apply(function, values, own)
            elif given != neutral:
                values = b.apply(function, values, given)
        values = b.reshape(values, padded)
        for axis, size in enumerate(shape, 1):
            values = b.slice(values, axis, 0, size)
        return values


def _parameter(given: Tensor | float, origin: str, *types: DType) -> Node | float:
    if isinstance(given, int | float):
        return given
    stored = narrowest(given, *types)
    value = lazy_ops.converted(given, stored.numpy)
    return Node.make(Constant(value, stored.in_registers), (), origin)


def _packed_rows(x: Coded) -> Tensor:
    """Flat rows. A byte's codes are from distant parts of its row, so that they unpack in runs."""
    count, length = x.codes.shape[0], math.prod(x.codes.shape[1:])
    rows = lazy_ops.reshaped(x.codes, (count, length))
    if x.kind.bits >= 8:
        return rows
    width = -(-length * x.kind.bits // 8)

    def compute(box: Box) -> Array:
        some, places = box
        packed = np.zeros((some.stop - some.start, places.stop - places.start), np.uint8)
        for number, start in enumerate(range(places.start, length, width)):
            part = rows[some, slice(start, min(start + packed.shape[1], length))]
            packed[:, : part.shape[1]] |= part << number * x.kind.bits
        return packed

    return Lazy((count, width), rows.dtype, rows.strides, compute, rows.depth + 1)


def levels(b: Builder, kind: CodeType, codes: Node) -> Node:
    if kind is CodeType.BF16:
        return b.bitcast(b.apply("shl", b.cast(codes, DType.UINT32), 16), DType.FP32)
    if kind.is_small_integer or kind is CodeType.INT8:
        return b.cast(b.cast(codes, DType.INT8), DType.FP32)
    numbers = b.reshape(b.cast(codes, DType.INT32), (math.prod(codes.shape),))
    return b.reshape(
        b.emit(Gather(), b.constant(levels_of(kind), DType.FP32), numbers), codes.shape
    )
