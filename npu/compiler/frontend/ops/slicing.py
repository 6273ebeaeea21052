"""Operators that cut a tensor along its axes, extend it, or join it to others."""

from collections.abc import Sequence
from itertools import accumulate

from npu.compiler.frontend.common.dynamic_axes import (
    are_from_data,
    axis_matrix,
    checked,
    count_of,
    for_every_axis,
)
from npu.compiler.frontend.context import Context, normal_axis, operator
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Iota
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType

# Longer than any axis, and short enough to calculate with.
_FAR = 1 << 61


def _by_axis(
    b: Context, given_axes: Node | None, rank: int, *lists: tuple[Node, int]
) -> tuple[Sequence[int], list[Node]]:
    """Static axes, and each list's values for them. An axis not named gets the list's default."""
    count = count_of(given_axes or lists[0][0], "axes")
    if any(count_of(values, "values") != count for values, _ in lists):
        raise ValueError(f"its operands must each have a value for {count} axes")
    lists = tuple((b.cast(b.reshape(x, (count,)), DType.INT64), default) for x, default in lists)
    if given_axes and are_from_data(given_axes):
        matrix = axis_matrix(b, given_axes, rank)
        return range(rank), [for_every_axis(b, matrix, *each) for each in lists]
    axes = b.axes(given_axes, rank) or [normal_axis(axis, rank) for axis in range(count)]
    if len(set(axes)) != count:
        raise ValueError(f"{axes} are not {count} different axes")
    return axes, [values for values, _ in lists]


@operator("Slice")
def slice_(
    b: Context,
    x: Node,
    starts: Node | None = None,
    ends: Node | None = None,
    given_axes: Node | None = None,
    steps: Node | None = None,
) -> Node:
    starts = starts or b.sizes(b.required("starts"))
    ends = ends or b.sizes(b.required("ends"))
    steps = steps or b.sizes([1] * count_of(starts, "starts"))
    steps = checked(b, steps, b.cast(steps, DType.BOOL), "a step is zero")
    with_defaults = (starts, 0), (ends, _FAR), (steps, 1)
    axes, (starts, ends, steps) = _by_axis(b, given_axes, x.rank, *with_defaults)
    lengths = b.sizes([x.shape[axis] for axis in axes])
    steps = b.apply("min", b.apply("max", steps, -_FAR), _FAR)
    backwards = b.cast(b.apply("lt", steps, 0), DType.INT64)

    def clamped(index: Node, lowest: Node | int) -> Node:
        index = b.add(index, b.mul(lengths, b.cast(b.apply("lt", index, 0), DType.INT64)))
        return b.apply("min", b.apply("max", index, lowest), b.sub(lengths, backwards))

    starts, ends = clamped(starts, 0), clamped(ends, b.apply("neg", backwards))
    span = b.mul(b.sub(ends, starts), b.sub(1, b.mul(backwards, 2)))
    stride = b.apply("abs", steps)
    sizes = b.div(b.add(b.apply("max", span, 0), b.sub(stride, 1)), stride)
    cuts = b.dims(starts, "starts"), b.lengths(sizes, "sizes"), b.dims(steps, "steps")
    for axis, start, size, step in zip(axes, *cuts, strict=True):
        x = b.slice(x, axis, start, size, step)
    return x


@operator("Split")
def split(b: Context, x: Node, given: Node | None = None) -> list[Node]:
    b.ignore("num_outputs")
    axis, count = b.axis(0, x.rank), b.output_count
    length = x.shape[axis]
    sizes = b.lengths(given, "the split") if given else b.attribute("split")
    if not sizes:
        each = (length + count - 1) // count
        sizes = [each] * (count - 1) + [length - each * (count - 1)]
    if dims.differ(sum(sizes), length) or len(sizes) != count:
        raise ValueError(f"{count} parts of {sizes} do not make up axis {axis} of {x.type}")
    # For dynamic lengths, this reshape makes the same check at run time.
    x = b.reshape(x, (*x.shape[:axis], sum(sizes), *x.shape[axis + 1 :]))
    return parts_of(b, x, axis, sizes)


def parts_of(b: Context, x: Node, axis: int, sizes: Sequence[Dim]) -> list[Node]:
    starts = accumulate(sizes, initial=0)
    return [b.slice(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@operator("Concat")
def concat(b: Context, *parts: Node) -> Node:
    return b.concat(parts, normal_axis(b.required("axis"), parts[0].rank))


@operator("Pad")
def pad(
    b: Context,
    x: Node,
    pads: Node | None = None,
    value: Node | None = None,
    given_axes: Node | None = None,
) -> Node:
    mode = b.choice("mode", "constant", "edge", "reflect", "wrap")
    pads = pads or b.sizes(b.required("pads"))
    count = count_of(given_axes, "axes") if given_axes else x.rank
    if pads.shape != (2 * count,):
        raise ValueError(f"{count} axes need {2 * count} pads, not {pads.type}")
    if given_axes and are_from_data(given_axes):
        halves = [(b.slice(pads, 0, start, count), 0) for start in (0, count)]
        axes, sides = _by_axis(b, given_axes, x.rank, *halves)
        pads = b.concat(sides, 0)
    else:
        axes = b.axes(given_axes, x.rank) or range(count)
    amounts = b.dims(pads, "pads")
    filler = b.constant(b.attribute("value", 0), x.dtype)
    if value and value.shape != (0,):
        filler = b.reshape(value, ())
    sides_of = zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True)
    for axis, before, after in sorted(sides_of, key=lambda each: -each[0]):
        ahead, behind = dims.maximum(before, 0), dims.maximum(after, 0)
        size = before + x.shape[axis] + after
        if mode == "constant":  # A negative pad crops, even into the other side's padding.
            x = b.slice(b.pad_axis(x, axis, ahead, behind, filler), axis, ahead - before, size)
        else:
            x = b.slice(x, axis, ahead - before, size - ahead - behind)
            x = _padded_from_itself(b, x, axis, ahead, behind, mode)
    return x


@operator("CenterCropPad")
def crop_or_pad(b: Context, x: Node, shape: Node) -> Node:
    axes = b.axes(None, x.rank) or range(x.rank)
    for axis, size in zip(axes, b.lengths(shape, "the shape"), strict=True):
        excess, lack = (dims.maximum(n, 0) for n in (x.shape[axis] - size, size - x.shape[axis]))
        x = b.pad_axis(x, axis, lack // 2, lack - lack // 2, b.constant(0, x.dtype))
        x = b.slice(x, axis, excess // 2, size)
    return x


def _padded_from_itself(b: Context, x: Node, axis: int, before: Dim, after: Dim, mode: str) -> Node:
    """Edge, reflect or wrap padding: views of `x`, or a gather if a pad may exceed its length."""
    length = x.shape[axis]
    if before == after == 0:
        return x
    longest = dims.maximum(before, after)
    if not isinstance(longest, int) or dims.less(longest, length) == 0:
        positions = b.sub(b.emit(Iota(before + length + after)), b.sizes(before))
        return b.call("Gather", x, _source_positions(b, positions, length, mode), axis=axis)
    if mode == "edge":
        first, last = (
            b.broadcast(b.slice(x, axis, at, 1), (*x.shape[:axis], size, *x.shape[axis + 1 :]))
            for at, size in ((0, before), (length - 1, after))
        )
    elif mode == "reflect":
        first, last = b.slice(x, axis, before, before, -1), b.slice(x, axis, length - 2, after, -1)
    else:
        first, last = b.slice(x, axis, length - before, before), b.slice(x, axis, 0, after)
    return b.concat([first, x, last], axis)


def _source_positions(b: Context, positions: Node, length: Dim, mode: str) -> Node:
    last = b.sizes(length - 1)
    if mode == "edge":
        return b.apply("min", b.apply("max", positions, 0), last)
    if mode == "wrap":
        return b.call("Mod", positions, b.sizes(length))
    phase = b.apply("rem", b.apply("abs", positions), b.sizes(dims.maximum(2 * length - 2, 1)))
    return b.sub(last, b.apply("abs", b.sub(phase, last)))
