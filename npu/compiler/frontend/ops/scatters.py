"""Operators that give a copy of a tensor with some of its elements replaced."""

from npu.compiler.frontend.operator import Context, operator
from npu.compiler.frontend.ops.positions import (
    checked_indices,
    element_numbers,
    flattened,
    positions_on,
    row_numbers,
    rows_at,
    slice_numbers,
    with_rows,
)
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dims import Dims
from npu.isa.dtypes import DType
from npu.isa.functions import REDUCTIONS

_ON_TRUTHS = {"add": "max", "mul": "min"}
_WIDEST = {"f": DType.FP64, "i": DType.INT64, "u": DType.UINT64}


def _scattered(b: Context, x: Node, rank: int, numbers: Node, updates: Node) -> Node:
    """`numbers` count through the first `rank` axes of `x`."""
    table, name = flattened(b, x, rank), b.attribute("reduction", "none")
    if name == "mean" and x.dtype is not DType.BOOL:
        return b.reshape(_averaged(b, table, numbers, updates), x.shape)
    if name not in ("none", *REDUCTIONS):
        raise ValueError(f"the reduction {name!r} is not supported for {x.dtype.name}")
    name = _ON_TRUTHS.get(name, name) if x.dtype is DType.BOOL else name
    return b.reshape(
        with_rows(b, table, numbers, updates, None if name == "none" else name), x.shape
    )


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
