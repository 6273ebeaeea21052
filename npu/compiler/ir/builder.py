"""Builds nodes, folding constants and dropping views that change nothing as it goes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from npu.compiler.ir.folding import fold, literal
from npu.compiler.ir.graph import Node, Op
from npu.compiler.ir.primitives import (
    Broadcast,
    Concat,
    Elementwise,
    Reduce,
    Reshape,
    Slice,
    Transpose,
)
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType


class Builder:
    """Every node that it makes has this `origin`. Operands that do not suit raise ValueError."""

    def __init__(self, origin: str) -> None:
        self.origin = origin

    def emit(self, op: Op, *inputs: Node) -> Node:
        return fold(Node.make(op, inputs, self.origin))

    def constant(self, value: ArrayLike, dtype: DType) -> Node:
        given = np.asarray(value)
        with np.errstate(all="ignore"):
            node = literal(given, dtype, self.origin)
        if given.dtype.kind == "f" and dtype.kind in "iu" and np.any(node.data != given):
            raise ValueError(f"it needs floats, not {dtype.name}")
        return node

    def sizes(self, values: Dim | Sequence[Dim]) -> Node:
        """A scalar or a list of dims, as an INT64 tensor."""
        return literal(np.array(values, object), DType.INT64, self.origin)

    def apply(self, function: str, *operands: Node | float) -> Node:
        """Operands broadcast as in NumPy. A Python number takes the type of the last tensor."""
        tensors = [each for each in operands if isinstance(each, Node)]
        rank = max(each.rank for each in tensors)
        nodes = [
            x if isinstance(x, Node) else self.constant(x, tensors[-1].dtype) for x in operands
        ]
        return self.emit(Elementwise(function), *(self.with_rank(each, rank) for each in nodes))

    def add(self, a: Node | float, b: Node | float) -> Node:
        return self.apply("add", a, b)

    def sub(self, a: Node | float, b: Node | float) -> Node:
        return self.apply("sub", a, b)

    def mul(self, a: Node | float, b: Node | float) -> Node:
        return self.apply("mul", a, b)

    def div(self, a: Node | float, b: Node | float) -> Node:
        return self.apply("div", a, b)

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype is dtype else self.emit(Elementwise("cast", dtype), x)

    def bitcast(self, x: Node, dtype: DType) -> Node:
        return self.emit(Elementwise("bitcast", dtype), x)

    def reduce(self, function: str, x: Node, axes: Sequence[int]) -> Node:
        return self.emit(Reduce(function, tuple(sorted(axes))), x) if axes else x

    def mean(self, x: Node, axes: Sequence[int]) -> Node:
        count = self.sizes(dims.product(x.shape[axis] for axis in axes))
        return self.div(self.reduce("add", x, axes), self.cast(count, x.dtype))

    def reshape(self, x: Node, shape: Sequence[Dim]) -> Node:
        if isinstance(x.op, Reshape) and dims.product(x.shape) == dims.product(x.inputs[0].shape):
            x = x.inputs[0]
        return x if x.shape == tuple(shape) else self.emit(Reshape(tuple(shape)), x)

    def with_rank(self, x: Node, rank: int) -> Node:
        """Put axes of length one in front."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def squeeze(self, x: Node, axes: Sequence[int]) -> Node:
        return self.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        Transpose(tuple(order)).infer(x.type)
        if isinstance(earlier := x.op, Transpose):
            x, order = x.inputs[0], [earlier.order[axis] for axis in order]
        return x if list(order) == sorted(order) else self.emit(Transpose(tuple(order)), x)

    def move_axis(self, x: Node, source: int, target: int) -> Node:
        order = list(range(x.rank))
        order.insert(target % x.rank, order.pop(source))
        return self.transpose(x, order)

    def broadcast(self, x: Node, shape: Sequence[Dim]) -> Node:
        x = self.with_rank(x, len(shape))
        return x if x.shape == tuple(shape) else self.emit(Broadcast(tuple(shape)), x)

    def slice(self, x: Node, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Node:
        whole = (start, size, step) == (0, x.shape[axis], 1)
        return x if whole else self.emit(Slice(axis, start, size, step), x)

    def reverse(self, x: Node, axis: int) -> Node:
        length = x.shape[axis]
        return x if length == 1 else self.slice(x, axis, length - 1, length, -1)

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        return parts[0] if len(parts) == 1 else self.emit(Concat(axis), *parts)

    def pad_axis(self, x: Node, axis: int, before: Dim, after: Dim, value: Node) -> Node:
        """Extend one axis of `x` with the scalar `value`."""
        if before == after == 0:
            return x
        first, last = (
            self.broadcast(value, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
            for size in (before, after)
        )
        return self.concat([first, x, last], axis)
