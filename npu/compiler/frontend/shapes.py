"""Operators that make tensors from shapes, or give a tensor's elements another shape."""

import math

import numpy as np

from npu.compiler import dims
from npu.compiler.dims import Dim
from npu.compiler.frontend.operator import Context, operator
from npu.compiler.graph import Node
from npu.compiler.primitives import Iota
from npu.isa.dtypes import DType


@operator("Constant")
def constant(b: Context) -> Node:
    for name, dtype in (("value_float", DType.FP32), ("value_int", DType.INT64)):
        if (value := b.attribute(name, b.attribute(f"{name}s"))) is not None:
            return b.constant(value, dtype)
    return b.tensor(b.required("value"))


@operator("ConstantOfShape")
def constant_of_shape(b: Context, shape: Node) -> Node:
    proto = b.attribute("value")
    value = b.constant(0, DType.FP32) if proto is None else b.reshape(b.tensor(proto), ())
    return b.broadcast(value, b.dims(shape, "the shape"))


@operator("Shape")
def shape_of(b: Context, x: Node) -> Node:
    return b.sizes(x.shape[b.attribute("start", 0) : b.attribute("end")])


@operator("Size")
def size_of(b: Context, x: Node) -> Node:
    return b.sizes(dims.product(x.shape))


@operator("Range")
def arange(b: Context, start: Node, limit: Node, step: Node) -> Node:
    b.ignore("stash_type")
    count: Dim
    if start.dtype.kind != "f":
        (first,), (end,), (delta,) = (b.dims(each, "the bounds") for each in (start, limit, step))
        count = -((first - end) // delta)
    elif start.data is None or limit.data is None or step.data is None:
        raise ValueError("the bounds of a range of floats must be constants")
    else:
        count = math.ceil(np.subtract(limit.data, start.data).item() / step.data.item())
    return b.add(b.mul(b.cast(b.emit(Iota(dims.maximum(count, 0))), start.dtype), step), start)


@operator("Reshape")
def reshape(b: Context, x: Node, shape: Node) -> Node:
    sizes = b.dims(shape, "the shape")
    if not b.attribute("allowzero", 0):
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        sizes[sizes.index(-1)] = dims.product(x.shape) // -dims.product(sizes)
    return b.reshape(x, sizes)


@operator("Flatten")
def flatten(b: Context, x: Node) -> Node:
    axis = x.rank if b.attribute("axis", 1) == x.rank else b.axis(1, x.rank)
    return b.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(b: Context, x: Node, given_axes: Node | None = None) -> Node:
    axes = b.axes(given_axes, x.rank)
    if not axes:
        if not all(isinstance(size, int) for size in x.shape):
            raise ValueError(f"without axes, the rank would depend on the size of {x.type}")
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    return b.squeeze(x, axes)


@operator("Unsqueeze")
def unsqueeze(b: Context, x: Node, given_axes: Node | None = None) -> Node:
    rank = x.rank + len(b.integers(given_axes, "axes") if given_axes else b.required("axes"))
    sizes = list(x.shape)
    for axis in sorted(b.axes(given_axes, rank) or []):
        sizes.insert(axis, 1)
    return b.reshape(x, sizes)


@operator("Transpose")
def transpose(b: Context, x: Node) -> Node:
    return b.transpose(x, b.attribute("perm", range(x.rank)[::-1]))


@operator("Expand")
def expand(b: Context, x: Node, shape: Node) -> Node:
    sizes = b.dims(shape, "the shape")
    x = b.with_rank(x, len(sizes))
    return b.broadcast(x, list(map(dims.broadcast, x.shape, [1] * (x.rank - len(sizes)) + sizes)))


@operator("Tile")
def tile(b: Context, x: Node, repeats: Node) -> Node:
    pairs = list(zip(b.dims(repeats, "the repeats"), x.shape, strict=True))
    spread = b.reshape(x, [each for _, size in pairs for each in (1, size)])
    repeated = b.broadcast(spread, [each for pair in pairs for each in pair])
    return b.reshape(repeated, [count * size for count, size in pairs])
