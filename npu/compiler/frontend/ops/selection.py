"""Operators that select elements by their values: masks, sorting and non-maximum suppression."""

from collections.abc import Sequence

import numpy as np

from npu.compiler.frontend.common.indices import (
    flattened,
    positions_on,
    row_numbers,
    rows_at,
    with_rows,
)
from npu.compiler.frontend.context import Context, normal_axis, operator
from npu.compiler.ir.flow_builder import Iteration
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Iota, Scan, Sort
from npu.isa import dims
from npu.isa.dtypes import DType


def true_positions(b: Context, mask: Node) -> Node:
    """The indices at which a boolean vector is true. The result's length is data-dependent."""
    if mask.data is not None:
        return b.constant(np.flatnonzero(mask.data), DType.INT64)
    (length,) = mask.shape
    # Stream compaction. One extra slot counts the false elements, so the length depends on the
    # scatter, which therefore runs before it in a program that does not depend on the length.
    slots = b.apply("select", mask, _rank_among_true(b, mask), b.sizes(length))
    values = b.apply("select", mask, b.emit(Iota(length)), 1)
    table = with_rows(b, b.broadcast(b.sizes(0), (length + 1,)), slots, values, "add")
    (count,) = b.lengths(b.sub(b.sizes(length), b.slice(table, 0, length, 1)), "the count")
    return b.slice(table, 0, 0, count)


def _rank_among_true(b: Context, mask: Node) -> Node:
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
    coordinates = [order if n == axis else positions_on(b, x.shape, n) for n in range(x.rank)]
    return [rows_at(b, flattened(b, x), row_numbers(b, coordinates, x.shape)), order]


@operator("Unique")
def unique(b: Context, x: Node) -> list[Node]:
    """As in NumPy, all NaNs are one value, which sorts last."""
    table, axis = _axis_first(b, x)
    length = table.shape[0]
    rows = b.reshape(table, (length, dims.product(table.shape[1:])))
    order = _lexicographic_order(b, rows)
    is_new = _differs_from_previous_row(b, rows_at(b, rows, order))
    starts = true_positions(b, is_new)
    (count,) = starts.shape
    ends = b.slice(b.concat([starts, b.sizes([length])], 0), 0, 1, count)
    firsts, counts = rows_at(b, order, starts), b.sub(ends, starts)
    inverse = with_rows(b, order, order, _rank_among_true(b, is_new))
    if not b.attribute("sorted", 1):
        by_first = b.emit(Sort(count), firsts)
        firsts, counts = (rows_at(b, each, by_first) for each in (firsts, counts))
        inverse = rows_at(b, with_rows(b, by_first, by_first, b.emit(Iota(count))), inverse)
    return [b.move_axis(rows_at(b, table, firsts), 0, axis), firsts, inverse, counts]


def _lexicographic_order(b: Context, rows: Node) -> Node:
    """Stable sorts by each column, from the last to the first."""
    length, width = rows.shape
    if width == 1:
        return b.emit(Sort(length), flattened(b, rows))

    def by_column(_: Node, state: Sequence[Node], column: Sequence[Node]) -> Iteration:
        (order,) = state
        return Iteration([rows_at(b, order, b.emit(Sort(length), rows_at(b, column[0], order)))])

    columns = b.reverse(b.transpose(rows, (1, 0)), 0)
    (order,), _ = b.loop(b.sizes(width), [b.emit(Iota(length))], by_column, [columns])
    return order


def _differs_from_previous_row(b: Context, rows: Node) -> Node:
    positions = b.emit(Iota(rows.shape[0]))
    before = rows_at(b, rows, b.sub(positions, 1))
    either_is_a_number = b.apply("or", *(b.apply("eq", each, each) for each in (rows, before)))
    differs = b.apply("and", b.apply("not", b.apply("eq", rows, before)), either_is_a_number)
    return b.apply("or", flattened(b, b.reduce("max", differs, [1])), b.apply("eq", positions, 0))


@operator("NonMaxSuppression")
def non_max_suppression(
    b: Context,
    boxes: Node,
    scores: Node,
    max_boxes: Node | None = None,
    iou_threshold: Node | None = None,
    score_threshold: Node | None = None,
) -> Node:
    """A loop in which every class of every image picks its next box at once."""
    if (boxes.rank, scores.rank) != (3, 3) or dims.differ(boxes.shape[2], 4):
        raise ValueError(f"{boxes.type} and {scores.type} are not boxes and their scores")
    edges = _edges(b, boxes, b.attribute("center_point_box", 0))
    alive = (
        b.apply("lt", score_threshold, scores) if score_threshold else b.apply("eq", scores, scores)
    )

    def body(_: Node, state: Sequence[Node], __: Sequence[Node]) -> Iteration:
        chosen, left = _pick(b, scores, state[0], edges, iou_threshold or 0.0)
        return Iteration([left], [chosen], _any(b, left))

    _, (chosen,) = b.loop(max_boxes or b.sizes(0), [alive], body, initial_condition=_any(b, alive))
    chosen = b.move_axis(b.squeeze(chosen, [3]), 0, -1)  # (images, classes, trips)
    places = b.transpose(b.call("NonZero", b.apply("le", 0, chosen)), (1, 0))
    numbers = b.call("GatherND", chosen, places)
    return b.concat([b.slice(places, 1, 0, 2), b.reshape(numbers, (*numbers.shape, 1))], 1)


def _any(b: Context, x: Node) -> Node:
    return b.reduce("max", x, range(x.rank))


def _edges(b: Context, boxes: Node, centred: bool) -> list[Node]:
    """The low and the high edge on one axis, then on the other. Each is (images, 1, boxes)."""
    rows = b.transpose(boxes, (0, 2, 1))
    edges = []
    for axis in range(2):
        first, second = (b.slice(rows, 1, axis + offset, 1) for offset in (0, 2))
        if centred:
            edges += [b.sub(first, b.mul(second, 0.5)), b.add(first, b.mul(second, 0.5))]
        else:
            edges += [b.apply("min", first, second), b.apply("max", first, second)]
    # Doubles are never stored as FP16, which would move the edges by pixels.
    return [b.cast(each, DType.FP64) for each in edges]


def _pick(
    b: Context, scores: Node, alive: Node, edges: Sequence[Node], iou_threshold: Node | float
) -> tuple[Node, Node]:
    """Each class's best box that is alive, or -1; and the boxes that stay alive beside it."""
    count = scores.shape[2]
    numbers, wide = positions_on(b, scores.shape, 2), b.cast(scores, DType.FP64)
    top = b.reduce("max", b.apply("select", alive, wide, float("-inf")), [2])
    is_top = b.apply("and", alive, b.apply("eq", wide, top))
    first = b.reduce("min", b.apply("select", is_top, numbers, b.sizes(count)), [2])
    found = b.apply("lt", first, b.sizes(count))
    starts = b.mul(positions_on(b, scores.shape, 0), b.sizes(count))
    rows = b.add(b.apply("select", found, first, 0), starts)
    own = [rows_at(b, flattened(b, each), rows) for each in edges]
    overlap = _iou(b, *([b.cast(each, scores.dtype) for each in x] for x in (own, edges)))
    suppressed = b.apply("or", b.apply("lt", iou_threshold, overlap), b.apply("eq", numbers, first))
    return b.apply("select", found, first, -1), b.apply("and", alive, b.apply("not", suppressed))


def _iou(b: Context, first: Sequence[Node], second: Sequence[Node]) -> Node:
    """Intersection over union. It is NaN for two empty boxes, so neither suppresses the other."""

    def area(edges: Sequence[Node]) -> Node:
        height, width = (b.apply("max", b.sub(edges[n + 1], edges[n]), 0) for n in (0, 2))
        return b.mul(height, width)

    inner = zip(("max", "min", "max", "min"), first, second, strict=True)
    shared = area([b.apply(*each) for each in inner])
    return b.div(shared, b.sub(b.add(area(first), area(second)), shared))
