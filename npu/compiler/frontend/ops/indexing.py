"""Gathers and scatters: operators that read or replace elements by their indices."""

from npu.compiler.frontend.common.indices import (
    checked_indices,
    element_numbers,
    flattened,
    positions_on,
    row_numbers,
    rows_at,
    slice_numbers,
    with_rows,
)
from npu.compiler.frontend.context import Context, normal_axis, operator
from npu.compiler.ir.folding import known_value
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Gather
from npu.isa import dims
from npu.isa.dims import Dims
from npu.isa.dtypes import DType
from npu.isa.functions import REDUCTIONS

_ON_BOOLEANS = {"add": "max", "mul": "min"}
_WIDEST = {"f": DType.FP64, "i": DType.INT64, "u": DType.UINT64}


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
    is_hot = b.apply("eq", hot, positions_on(b, (*before, count, *after), axis))
    return b.apply("select", is_hot, on, off)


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


def _scattered(b: Context, x: Node, rank: int, numbers: Node, updates: Node) -> Node:
    """`numbers` count through the first `rank` axes of `x`."""
    table, name = flattened(b, x, rank), b.attribute("reduction", "none")
    if name == "mean" and x.dtype is not DType.BOOL:
        return b.reshape(_averaged(b, table, numbers, updates), x.shape)
    if name not in ("none", *REDUCTIONS):
        raise ValueError(f"the reduction {name!r} is not supported for {x.dtype.name}")
    name = _ON_BOOLEANS.get(name, name) if x.dtype is DType.BOOL else name
    reduction = None if name == "none" else name
    return b.reshape(with_rows(b, table, numbers, updates, reduction), x.shape)


def _averaged(b: Context, table: Node, numbers: Node, updates: Node) -> Node:
    """Each term is divided before it is added, so that no sum overflows. Integers round down."""
    wide = _WIDEST[table.dtype.kind]
    one = b.constant(1, wide)
    ones = b.broadcast(one, table.shape[:1] + (1,) * (table.rank - 1))
    counts = with_rows(b, ones, numbers, one, "add")

    def total(function: str) -> Node:
        own = b.apply(function, b.cast(table, wide), counts)
        others = b.apply(function, b.cast(updates, wide), rows_at(b, counts, numbers))
        return with_rows(b, own, numbers, others, "add")

    mean = total("div")
    if wide is not DType.FP64:
        left = total("rem")
        mean = b.add(mean, b.div(b.sub(left, b.call("Mod", left, counts)), counts))
    return b.cast(mean, table.dtype)


@operator("ScatterElements", "Scatter")
def scatter_elements(b: Context, x: Node, indices: Node, updates: Node) -> Node:
    numbers = element_numbers(b, x.shape, indices, b.axis(0, x.rank))
    return _scattered(b, x, x.rank, numbers, updates)


@operator("ScatterND")
def scatter_slices(b: Context, x: Node, indices: Node, updates: Node) -> Node:
    numbers, rank = slice_numbers(b, x.shape, indices)
    return _scattered(b, x, rank, numbers, updates)


@operator("TensorScatter")
def update_cache(b: Context, cache: Node, update: Node, starts: Node | None = None) -> Node:
    axis, mode = b.axis(-2, cache.rank), b.choice("mode", "linear", "circular")
    if axis == 0:
        raise ValueError("cannot write along the batch axis")
    room = cache.shape[axis]
    outer = (*cache.shape[:axis], update.shape[axis])
    *coordinates, places = (positions_on(b, outer, each) for each in range(axis + 1))
    if starts:
        places = b.add(b.reshape(starts, (outer[0],) + (1,) * axis), places)
    if mode == "circular":
        places = b.call("Mod", places, b.sizes(room))
    coordinates.append(checked_indices(b, places, room, from_end=False))
    numbers = row_numbers(b, coordinates, cache.shape[: axis + 1])
    return _scattered(b, cache, axis + 1, numbers, update)


@operator("MaxUnpool")
def max_unpool(b: Context, x: Node, indices: Node, given_shape: Node | None = None) -> Node:
    """The indices count through the whole output, as MaxPool's do through its input."""
    window = b.required("kernel_shape")
    steps = b.attribute("strides", [1] * len(window))
    pads = b.attribute("pads", [0] * 2 * len(window))
    axes = zip(x.shape[2:], window, steps, pads[: len(window)], pads[len(window) :], strict=True)
    space = ((places - 1) * step + size - first - last for places, size, step, first, last in axes)
    shape: Dims = (*x.shape[:2], *space)
    if given_shape:
        shape = tuple(b.lengths(given_shape, "the output shape"))
    zeros = b.broadcast(b.constant(0, x.dtype), (dims.product(shape),))
    return b.reshape(with_rows(b, zeros, indices, x), shape)
