"""Interpolation as filter taps: the indices of the elements to read, and the weight of each."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from npu.compiler.frontend.common.indices import counting
from npu.compiler.frontend.context import Context
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Gather
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType


class Taps(NamedTuple):
    """Along one axis. Both have the taps on their first axis, before those of the coordinates."""

    positions: Node
    weights: Node


def as_float(b: Context, length: Dim) -> Node:
    return b.cast(b.sizes(length), DType.FP32)


def clamped(b: Context, x: Node, length: Dim) -> Node:
    return b.apply("min", b.apply("max", x, 0), b.cast(b.sizes(length - 1), x.dtype))


def taps_around(
    b: Context,
    coordinates: Node,
    radius: Dim,
    cubic: float | None,
    distance_scale: Node | None = None,
) -> Taps:
    """`radius` taps on each side, of a triangle or of Keys's cubic with this coefficient.

    A `distance_scale` below one widens the filter, for antialiasing.
    """
    offsets = b.sub(counting(b, 2 * radius, DType.INT64, coordinates.rank), b.sizes(radius - 1))
    positions = b.add(b.cast(b.apply("floor", coordinates), DType.INT64), offsets)
    fraction = b.sub(coordinates, b.apply("floor", coordinates))
    distance = b.apply("abs", b.sub(b.cast(offsets, coordinates.dtype), fraction))
    distance = b.mul(distance, distance_scale) if distance_scale else distance
    if cubic is None:
        return Taps(positions, b.apply("max", b.sub(1, distance), 0))
    near = b.sub(b.mul(distance, cubic + 2), cubic + 3)
    near = b.add(b.mul(near, b.mul(distance, distance)), 1)
    to_end = b.apply("max", b.sub(2, distance), 0)
    far = b.mul(b.mul(b.sub(distance, 1), b.mul(to_end, to_end)), cubic)
    return Taps(positions, b.apply("select", b.apply("le", distance, 1), near, far))


def zero_outside(b: Context, taps: Taps, length: Dim) -> Taps:
    inside = clamped(b, taps.positions, length)
    return Taps(inside, b.apply("select", b.apply("eq", inside, taps.positions), taps.weights, 0))


def weighted_taps(b: Context, x: Node, items: Node, axes: Sequence[Taps]) -> Node:
    """From (items, space..., channels) to (every combination of taps, places..., channels).

    `items` and the coordinates have one rank, and broadcast to the places. Taps must lie inside.
    """
    rows, shares = b.cast(items, DType.INT64), []
    for axis, (taps, length) in enumerate(zip(axes, x.shape[1:-1], strict=True)):
        positions, weights = (
            b.reshape(each, (each.shape[0], *(1,) * (len(axes) - 1 - axis), *each.shape[1:]))
            for each in taps
        )
        rows = b.add(b.mul(rows, b.sizes(length)), positions)
        shares.append(b.cast(weights, x.dtype))
    table = b.reshape(x, (dims.product(x.shape[:-1]), x.shape[-1]))
    values = b.emit(Gather(), table, b.reshape(rows, (dims.product(rows.shape),)))
    shape = (dims.product(rows.shape[: len(axes)]), *rows.shape[len(axes) :])
    share = b.reshape(b.broadcast(reduce(b.mul, shares), rows.shape), (*shape, 1))
    products = b.mul(b.reshape(values, (*shape, x.shape[-1])), share)
    # A tap of weight zero may have been clamped onto an infinity.
    return b.apply("select", b.apply("eq", share, 0), 0, products)


def summed(b: Context, x: Node, axis: int = 0) -> Node:
    return b.squeeze(b.reduce("add", x, [axis]), [axis])
