"""Operators that choose elements by their position."""

from npu.compiler.frontend.operator import Context, normal_axis, operator
from npu.compiler.frontend.ops.positions import (
    checked_indices,
    element_numbers,
    flattened,
    positions_on,
    row_numbers,
    rows_at,
    slice_numbers,
)
from npu.compiler.ir.folding import known_value
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Gather
from npu.isa import dims
from npu.isa.dtypes import DType


@operator("Gather")
def gather(b: Context, x: Node, indices: Node) -> Node:
    axis = b.axis(0, x.rank)
    known = known_value(indices)
    if known is not None and known.size == 1:
        (index,) = b.dims(indices, "the index")
        length = x.shape[axis]
        if isinstance(index, int) and isinstance(length, int) and index < -length:
            raise ValueError(f"index {index} is out of range on axis {axis} of {x.type}")
        from_start = index + length * dims.less(index, 0)
        rows = b.slice(x, axis, from_start, 1)
    else:
        listed = flattened(b, indices)
        rows = b.move_axis(b.emit(Gather(), b.move_axis(x, axis, 0), listed), 0, axis)
    return b.reshape(rows, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherElements")
def gather_elements(b: Context, x: Node, indices: Node) -> Node:
    return rows_at(b, flattened(b, x), element_numbers(b, x.shape, indices, b.axis(0, x.rank)))


@operator("GatherND")
def gather_slices(b: Context, x: Node, indices: Node) -> Node:
    numbers, rank = slice_numbers(b, x.shape, indices, b.attribute("batch_dims", 0))
    return rows_at(b, flattened(b, x, rank), numbers)


@operator("Trilu")
def triangle(b: Context, x: Node, k: Node | None = None) -> Node:
    if x.rank < 2:
        raise ValueError(f"{x.type} is not a matrix")
    diagonal = b.sub(positions_on(b, x.shape[-2:], 1), positions_on(b, x.shape[-2:], 0))
    edge = b.reshape(k, ()) if k else 0
    low, high = (edge, diagonal) if b.attribute("upper", 1) else (diagonal, edge)
    return b.apply("select", b.apply("le", low, high), x, 0)


@operator("OneHot")
def one_hot(b: Context, indices: Node, depth: Node, values: Node) -> Node:
    axis = b.axis(-1, indices.rank + 1)
    (count,) = b.lengths(b.cast(depth, DType.INT64), "the depth")
    before, after = indices.shape[:axis], indices.shape[axis:]
    hot = b.reshape(b.cast(indices, DType.INT64), (*before, 1, *after))
    if b.opset >= 11:
        hot = b.apply("select", b.apply("lt", hot, 0), b.add(hot, b.sizes(count)), hot)
    off, on = (b.slice(b.reshape(values, (2,)), 0, each, 1) for each in range(2))
    return b.apply(
        "select", b.apply("eq", hot, positions_on(b, (*before, count, *after), axis)), on, off
    )


@operator("ReverseSequence")
def reverse_sequence(b: Context, x: Node, lengths: Node) -> Node:
    batch = normal_axis(b.attribute("batch_axis", 1), 2)
    time = normal_axis(b.attribute("time_axis", 0), 2)
    if batch == time:
        raise ValueError("the batch and time axes must differ")
    plane = x.shape[:2]
    lengths = b.reshape(lengths, (plane[0], 1) if time else (1, plane[1]))
    lengths = checked_indices(b, lengths, plane[time] + 1, from_end=False)
    coordinates = [positions_on(b, plane, axis) for axis in range(2)]
    now = coordinates[time]
    mirrored = b.sub(b.sub(lengths, 1), now)
    coordinates[time] = b.apply("select", b.apply("lt", now, lengths), mirrored, now)
    return rows_at(b, flattened(b, x, 2), row_numbers(b, coordinates, plane))
