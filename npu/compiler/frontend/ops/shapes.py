"""Operators that make tensors from shapes, or give a tensor's elements another shape."""

from npu.compiler.frontend.common.dynamic_axes import (
    are_from_data,
    axis_flags,
    checked,
    count_of,
    with_flagged,
    without_flagged,
)
from npu.compiler.frontend.common.indices import counting
from npu.compiler.frontend.context import Context, ShapeOnly, Strings, operator
from npu.compiler.frontend.tensors import element_type
from npu.compiler.ir.folding import known_value
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import MAX_RANK, Iota
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType


@operator("Constant")
def constant(b: Context) -> Node | Strings:
    if (text := b.attribute("value_string", b.attribute("value_strings"))) is not None:
        return Strings(b.strings(text))
    for name, dtype in (("value_float", DType.FP32), ("value_int", DType.INT64)):
        if (value := b.attribute(name, b.attribute(f"{name}s"))) is not None:
            return b.constant(value, dtype)
    return b.import_tensor(b.required("value"))


@operator("ConstantOfShape")
def constant_of_shape(b: Context, shape: Node) -> Node:
    proto = b.attribute("value")
    value = b.constant(0, DType.FP32) if proto is None else b.import_tensor(proto)
    return b.broadcast(b.reshape(value, ()), b.lengths(shape, "the shape"))


@operator("Shape")
def shape_of(b: Context, x: Node | ShapeOnly) -> Node:
    start, end = b.attribute("start", 0), b.attribute("end", MAX_RANK)
    if isinstance(x, ShapeOnly):
        return b.call("Slice", x.shape, b.sizes([start]), b.sizes([end]))
    return b.sizes(x.shape[start:end])


@operator("Size")
def size_of(b: Context, x: Node | ShapeOnly) -> Node:
    if isinstance(x, ShapeOnly):
        return b.reshape(b.reduce("mul", x.shape, [0]), ())
    return b.sizes(dims.product(x.shape))


@operator("Range")
def arange(b: Context, start: Node, limit: Node, step: Node) -> Node:
    b.ignore("stash_type")
    start, limit, step = (b.reshape(each, ()) for each in (start, limit, step))
    count: Dim
    if start.dtype.kind != "f":
        (first,), (end,), (delta,) = (b.dims(each, "the bounds") for each in (start, limit, step))
        count = dims.maximum(-((first - end) // delta), 0)
    else:
        span = b.sub(b.cast(limit, DType.FP64), b.cast(start, DType.FP64))
        steps = b.div(b.cast(b.cast(span, start.dtype), DType.FP64), b.cast(step, DType.FP64))
        whole = b.cast(b.apply("max", b.apply("ceil", steps), 0), DType.INT64)
        is_finite = b.apply("lt", b.apply("abs", steps), float("inf"))
        (count,) = b.lengths(checked(b, whole, is_finite, "the range has no end"), "the count")
    values = b.add(b.mul(counting(b, count, start.dtype), step), start)
    return b.convert(values, b.model_type(start, 0))


@operator("EyeLike")
def eye_like(b: Context, x: Node) -> Node:
    rows, columns = x.shape
    diagonal = b.add(counting(b, rows, DType.INT64, 1), b.attribute("k", 0))
    code = b.attribute("dtype")
    ones = b.apply("eq", diagonal, b.emit(Iota(columns)))
    return b.convert(ones, x.dtype if code is None else element_type(code))


@operator("Reshape")
def reshape(b: Context, x: Node, shape: Node) -> Node:
    sizes = b.dims(shape, "the shape")
    zero_copies = not b.attribute("allowzero", 0)
    if any(map(dims.may_be_anything, sizes)):
        found = b.lengths(_resolved(b, x, shape, zero_copies), "the shape")
        pairs = zip(sizes, found, strict=True)
        return b.reshape(x, [n if isinstance(n, int) and n > 0 else other for n, other in pairs])
    if zero_copies:
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        sizes[sizes.index(-1)] = dims.product(x.shape) // -dims.product(sizes)
    return b.reshape(x, sizes)


def _resolved(b: Context, x: Node, shape: Node, zero_copies: bool) -> Node:
    """A data-dependent shape, with lengths in place of its zeros and its one -1."""
    count = count_of(shape, "lengths")
    shape = b.cast(b.reshape(shape, (count,)), DType.INT64)
    if zero_copies:
        own = b.sizes([*x.shape, *[-2] * count][:count])
        shape = b.apply("select", b.apply("eq", shape, 0), own, shape)
    is_open = b.apply("eq", shape, -1)
    is_alone = b.apply("eq", b.reduce("add", b.cast(is_open, DType.INT64), [0]), 1)
    others = b.reduce("mul", b.apply("abs", shape), [0])
    rest = b.div(b.sizes(dims.product(x.shape)), others)
    return b.apply("select", b.apply("and", is_open, is_alone), rest, shape)


@operator("Flatten")
def flatten(b: Context, x: Node) -> Node:
    axis = x.rank if b.attribute("axis", 1) == x.rank else b.axis(1, x.rank)
    return b.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(b: Context, x: Node, given_axes: Node | None = None) -> Node:
    if given_axes and are_from_data(given_axes):
        flags = axis_flags(b, given_axes, x.rank)
        return without_flagged(b, x, flags, count_of(given_axes, "axes"))
    axes = b.axes(given_axes, x.rank)
    if not axes:
        stays = b.apply("not", b.apply("eq", b.sizes([n for n in x.shape if n != 1]), 1))
        problem = "without axes, a length of one would change the rank; export it with axes"
        x = checked(b, x, stays, problem)
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    return b.squeeze(x, axes)


@operator("Unsqueeze")
def unsqueeze(b: Context, x: Node, given_axes: Node | None = None) -> Node:
    rank = x.rank + (count_of(given_axes, "axes") if given_axes else len(b.required("axes")))
    if given_axes and are_from_data(given_axes):
        return with_flagged(b, x, axis_flags(b, given_axes, rank))
    sizes = list(x.shape)
    for axis in sorted(b.axes(given_axes, rank) or []):
        sizes.insert(axis, 1)
    return b.reshape(x, sizes)


@operator("Transpose")
def transpose(b: Context, x: Node) -> Node:
    return b.transpose(x, b.attribute("perm", range(x.rank)[::-1]))


@operator("Expand")
def expand(b: Context, x: Node, shape: Node) -> Node:
    sizes = b.lengths(shape, "the shape")
    x = b.with_rank(x, len(sizes))
    sizes = [1] * (x.rank - len(sizes)) + sizes
    result = list(map(dims.broadcast, x.shape, sizes))
    if known_value(shape) is None:  # A dynamic length beside a static one needs its own check.
        asked = b.sizes(sizes)
        fits = b.apply("or", b.apply("eq", asked, 1), b.apply("eq", asked, b.sizes(result)))
        x = checked(b, x, fits, f"cannot expand {x.type} to the shape that it is given")
    return b.broadcast(x, result)


@operator("Tile")
def tile(b: Context, x: Node, repeats: Node) -> Node:
    pairs = list(zip(b.lengths(repeats, "the repeats"), x.shape, strict=True))
    spread = b.reshape(x, [each for _, size in pairs for each in (1, size)])
    repeated = b.broadcast(spread, [each for pair in pairs for each in pair])
    return b.reshape(repeated, [count * size for count, size in pairs])


@operator("DepthToSpace")
def depth_to_space(b: Context, x: Node) -> Node:
    (batch, channels, height, width), block = x.shape, b.required("blocksize")
    depth = channels // (block * block)
    if b.choice("mode", "DCR", "CRD") == "DCR":
        parts, order = (block, block, depth), (0, 4, 1, 5, 2, 3)
    else:
        parts, order = (depth, block, block), (0, 4, 2, 5, 3, 1)
    y = b.transpose(b.reshape(x, (batch, *parts, height, width)), order)
    return b.move_axis(b.reshape(y, (batch, height * block, width * block, depth)), -1, 1)


@operator("SpaceToDepth")
def space_to_depth(b: Context, x: Node) -> Node:
    (batch, channels, height, width), block = x.shape, b.required("blocksize")
    rows, columns = height // block, width // block
    order = (0, 2, 4, 3, 5, 1) if b.choice("mode", "DCR", "CRD") == "DCR" else (0, 2, 4, 1, 3, 5)
    y = b.transpose(b.reshape(x, (batch, channels, rows, block, columns, block)), order)
    return b.move_axis(b.reshape(y, (batch, rows, columns, channels * block * block)), -1, 1)
