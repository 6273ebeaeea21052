"""Operators that choose elements by their values."""

from collections.abc import Sequence

import numpy as np

from npu.compiler.frontend.operator import Context, normal_axis, operator
from npu.compiler.frontend.ops.positions import (
    flattened,
    positions_on,
    row_numbers,
    rows_at,
    with_rows,
)
from npu.compiler.ir.flow_builder import Trip
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Iota, Scan, Sort
from npu.isa import dims
from npu.isa.dtypes import DType


def true_positions(b: Context, mask: Node) -> Node:
    """Where a list of truths is true. The result's length comes from the data."""
    if mask.data is not None:
        return b.constant(np.flatnonzero(mask.data), DType.INT64)
    (length,) = mask.shape
    # One slot more counts the others. The length then needs all of this work, which is therefore
    # done before it is known, by a program that does not depend on it.
    slots = b.apply("select", mask, _numbered(b, mask), b.sizes(length))
    values = b.apply("select", mask, b.emit(Iota(length)), 1)
    table = with_rows(b, b.broadcast(b.sizes(0), (length + 1,)), slots, values, "add")
    (count,) = b.lengths(b.sub(b.sizes(length), b.slice(table, 0, length, 1)), "the count")
    return b.slice(table, 0, 0, count)


def _numbered(b: Context, mask: Node) -> Node:
    """For each position, which true element, from zero, is the last one up to there."""
    return b.sub(b.emit(Scan("add", 0), b.cast(mask, DType.INT64)), 1)


@operator("NonZero")
def non_zero(b: Context, x: Node) -> Node:
    found = b.with_rank(true_positions(b, flattened(b, b.cast(x, DType.BOOL))), 2)
    if x.rank <= 1:
        return b.slice(found, 0, 0, x.rank)
    strides = [dims.product(x.shape[axis + 1 :]) for axis in range(x.rank)]
    steps, lengths = (b.reshape(b.sizes(each), (x.rank, 1)) for each in (strides, x.shape))
    return b.apply("rem", b.div(found, steps), lengths)


def _axis_first(b: Context, x: Node) -> tuple[Node, int]:
    """Without the attribute, the operator works on all the elements as one list."""
    if (axis := b.attribute("axis")) is None:
        return flattened(b, x), 0
    axis = normal_axis(axis, x.rank)
    return b.move_axis(x, axis, 0), axis


@operator("Compress")
def compress(b: Context, x: Node, condition: Node) -> Node:
    if condition.rank != 1:
        raise ValueError(f"the condition must be a list, not {condition.type}")
    table, axis = _axis_first(b, x)
    return b.move_axis(rows_at(b, table, true_positions(b, condition)), 0, axis)


@operator("TopK")
def top_k(b: Context, x: Node, k: Node | None = None) -> list[Node]:
    b.ignore("sorted")
    axis = b.axis(-1, x.rank)
    (count,) = b.lengths(k, "K") if k else [b.required("k")]
    order = b.emit(Sort(count, bool(b.attribute("largest", 1))), b.move_axis(x, axis, -1))
    order = b.move_axis(order, -1, axis)
    coordinates = [
        order if each == axis else positions_on(b, x.shape, each) for each in range(x.rank)
    ]
    return [rows_at(b, flattened(b, x), row_numbers(b, coordinates, x.shape)), order]


@operator("Unique")
def unique(b: Context, x: Node) -> list[Node]:
    """As in NumPy, all NaNs are one value, which sorts last."""
    table, axis = _axis_first(b, x)
    length = table.shape[0]
    rows = b.reshape(table, (length, dims.product(table.shape[1:])))
    order = _dictionary_order(b, rows)
    is_new = _unlike_the_row_before(b, rows_at(b, rows, order))
    starts = true_positions(b, is_new)
    (count,) = starts.shape
    ends = b.slice(b.concat([starts, b.sizes([length])], 0), 0, 1, count)
    firsts, counts = rows_at(b, order, starts), b.sub(ends, starts)
    inverse = with_rows(b, order, order, _numbered(b, is_new))
    if not b.attribute("sorted", 1):
        by_first = b.emit(Sort(count), firsts)
        firsts, counts = (rows_at(b, each, by_first) for each in (firsts, counts))
        inverse = rows_at(b, with_rows(b, by_first, by_first, b.emit(Iota(count))), inverse)
    return [b.move_axis(rows_at(b, table, firsts), 0, axis), firsts, inverse, counts]


def _dictionary_order(b: Context, rows: Node) -> Node:
    """Stable sorts by each column, from the last to the first."""
    length, width = rows.shape
    if width == 1:
        return b.emit(Sort(length), flattened(b, rows))

    def by_column(_: Node, state: Sequence[Node], column: Sequence[Node]) -> Trip:
        (order,) = state
        return Trip([rows_at(b, order, b.emit(Sort(length), rows_at(b, column[0], order)))])

    columns = b.reverse(b.transpose(rows, (1, 0)), 0)
    (order,), _ = b.loop(b.sizes(width), [b.emit(Iota(length))], by_column, [columns])
    return order


def _unlike_the_row_before(b: Context, rows: Node) -> Node:
    positions = b.emit(Iota(rows.shape[0]))
    before = rows_at(b, rows, b.sub(positions, 1))
    either_is_a_number = b.apply("or", *(b.apply("eq", each, each) for each in (rows, before)))
    differs = b.apply("and", b.apply("not", b.apply("eq", rows, before)), either_is_a_number)
    return b.apply("or", flattened(b, b.reduce("max", differs, [1])), b.apply("eq", positions, 0))
