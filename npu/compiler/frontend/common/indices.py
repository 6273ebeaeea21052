"""Index tensors, and the conversion of ONNX's indices into row numbers of a flattened tensor."""

from collections.abc import Sequence
from functools import reduce

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Gather, Iota, Scatter
from npu.isa import dims
from npu.isa.dims import Dim, Dims
from npu.isa.dtypes import DType


def flattened(b: Builder, x: Node, rank: int | None = None) -> Node:
    """With its first `rank` axes as one, or all of them."""
    rank = x.rank if rank is None else rank
    return b.reshape(x, (dims.product(x.shape[:rank]), *x.shape[rank:]))


def counting(b: Builder, size: Dim, dtype: DType, axes_after: int = 0) -> Node:
    """0, 1, 2 and so on, followed by `axes_after` axes of length one."""
    return b.reshape(b.cast(b.emit(Iota(size)), dtype), (size,) + (1,) * axes_after)


def positions_on(b: Builder, shape: Dims, axis: int) -> Node:
    """Each element's position on `axis`, ready to broadcast to `shape`."""
    return b.with_rank(counting(b, shape[axis], DType.INT64, len(shape) - 1 - axis), len(shape))


def rows_at(b: Builder, table: Node, indices: Node, from_end: bool = True) -> Node:
    """`table[indices]`, for indices of any rank."""
    rows = b.emit(Gather(from_end), table, flattened(b, indices))
    return b.reshape(rows, indices.shape + table.shape[1:])


def with_rows(
    b: Builder, table: Node, indices: Node, updates: Node, reduction: str | None = None
) -> Node:
    """A copy of `table` after `table[indices] = updates`, for indices of any rank."""
    rows = flattened(b, b.broadcast(updates, indices.shape + table.shape[1:]), indices.rank)
    return b.emit(Scatter(reduction), table, flattened(b, indices), rows)


def checked_indices(b: Builder, indices: Node, length: Dim, from_end: bool = True) -> Node:
    """The indices counted from the start. A run fails on one that is outside an axis this long.

    Once it is part of a row's number, a bad index could name a good row, or give an error about a
    number that the user never wrote. So it is first looked up by itself.
    """
    return rows_at(b, b.emit(Iota(length)), indices, from_end)


def row_numbers(b: Builder, coordinates: Sequence[Node], lengths: Dims) -> Node:
    """The row-major linear index of coordinates that are known to be inside `lengths`."""
    strides = (b.sizes(dims.product(lengths[axis + 1 :])) for axis in range(len(coordinates)))
    return reduce(b.add, list(map(b.mul, coordinates, strides)))


def element_numbers(b: Builder, shape: Dims, indices: Node, axis: int) -> Node:
    """The linear index of each element that GatherElements or ScatterElements addresses."""
    if indices.rank != len(shape):
        raise ValueError(f"the indices must have rank {len(shape)}, not be {indices.type}")
    if len(shape) == 1:
        return indices
    coordinates = []
    for each, (length, count) in enumerate(zip(shape, indices.shape, strict=True)):
        given = indices if each == axis else positions_on(b, indices.shape, each)
        is_inside = each != axis and count == length
        coordinates.append(given if is_inside else checked_indices(b, given, length))
    return row_numbers(b, coordinates, shape)


def slice_numbers(b: Builder, shape: Dims, indices: Node, batch_rank: int = 0) -> tuple[Node, int]:
    """The row that each tuple of indices names, and how many axes of `shape` make up the rows."""
    depth, outer = indices.shape[-1], indices.shape[:-1]
    usable = 0 <= batch_rank < indices.rank
    if not (usable and isinstance(depth, int) and 0 <= depth <= len(shape) - batch_rank):
        raise ValueError(f"cannot index the shape {list(shape)} with {indices.type}")
    if any(map(dims.differ, shape[:batch_rank], outer)):
        raise ValueError(f"the shape {list(shape)} and {indices.type} differ in their batch axes")
    rank = batch_rank + depth
    if rank == 0:
        return b.broadcast(b.constant(0, DType.INT64), outer), 0
    given = [b.reshape(b.slice(indices, len(outer), each, 1), outer) for each in range(depth)]
    if rank == depth == 1:
        return given[0], 1
    coordinates = [positions_on(b, outer, axis) for axis in range(batch_rank)] + given
    inside = [checked_indices(b, *pair) for pair in zip(coordinates, shape, strict=False)]
    return b.broadcast(row_numbers(b, inside, shape[:rank]), outer), rank


def reversed_if(b: Builder, x: Node, backwards: object) -> Node:
    """`x`, with its first axis reversed if `backwards`."""
    return b.reverse(x, 0) if backwards else x
