"""Operators that cut a tensor along its axes, or extend it."""

from npu.compiler import dims
from npu.compiler.dims import Dim
from npu.compiler.frontend.operator import Context, operator
from npu.compiler.graph import Node


def from_start(index: Dim, length: Dim) -> Dim:
    """A negative index counts from the end."""
    return index + length * dims.less(index, 0)


@operator("Slice")
def slice_(
    b: Context,
    x: Node,
    given_starts: Node | None = None,
    given_ends: Node | None = None,
    given_axes: Node | None = None,
    given_steps: Node | None = None,
) -> Node:
    starts = b.dims(given_starts, "starts") if given_starts else b.required("starts")
    ends = b.dims(given_ends, "ends") if given_ends else b.required("ends")
    axes = b.axes(given_axes, x.rank) or range(len(starts))
    steps = b.integers(given_steps, "steps") if given_steps else [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = x.shape[axis]
        high, lowest_end = (length, 0) if step > 0 else (length - 1, -1)
        start = dims.minimum(dims.maximum(from_start(start, length), 0), high)
        end = dims.minimum(dims.maximum(from_start(end, length), lowest_end), high)
        span = end - start if step > 0 else start - end
        x = b.slice(x, axis, start, dims.maximum((span + abs(step) - 1) // abs(step), 0), step)
    return x


@operator("Split")
def split(b: Context, x: Node, given: Node | None = None) -> list[Node]:
    b.ignore("num_outputs")
    axis, count = b.axis(0, x.rank), b.output_count
    length = x.shape[axis]
    sizes = b.dims(given, "the split") if given else b.attribute("split")
    if not sizes:
        each = (length + count - 1) // count
        sizes = [each] * (count - 1) + [length - each * (count - 1)]
    if dims.differ(sum(sizes), length):
        raise ValueError(f"parts of {sizes} do not make up axis {axis} of {x.type}")
    return [b.slice(x, axis, sum(sizes[:number]), size) for number, size in enumerate(sizes)]


@operator("Pad")
def pad(
    b: Context,
    x: Node,
    given: Node | None = None,
    value: Node | None = None,
    given_axes: Node | None = None,
) -> Node:
    if (mode := b.attribute("mode", "constant")) != "constant":
        raise ValueError(f"the mode {mode!r} is not supported")
    pads = b.dims(given, "pads") if given else b.required("pads")
    axes = b.axes(given_axes, x.rank) or range(x.rank)
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for axis, first, last in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        before[axis], after[axis] = first, last
    filler = b.reshape(value, ()) if value else b.constant(b.attribute("value", 0), x.dtype)
    ahead, behind = (tuple(dims.maximum(size, 0) for size in side) for side in (before, after))
    y = b.pad(x, ahead, behind, filler)
    for axis in axes:  # A negative pad crops.
        size = before[axis] + x.shape[axis] + after[axis]
        y = b.slice(y, axis, dims.maximum(-before[axis], 0), size)
    return y
