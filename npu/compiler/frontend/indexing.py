"""Operators that pick parts of tensors, or put parts together."""

from npu.compiler import dims
from npu.compiler.folding import known_value
from npu.compiler.frontend.operator import Context, normal_axis, operator
from npu.compiler.frontend.slicing import from_start
from npu.compiler.graph import Node
from npu.compiler.primitives import Gather


@operator("Concat")
def concat(b: Context, *parts: Node) -> Node:
    return b.concat(parts, normal_axis(b.required("axis"), parts[0].rank))


@operator("Gather")
def gather(b: Context, x: Node, indices: Node) -> Node:
    axis = b.axis(0, x.rank)
    known = known_value(indices)
    if known is not None and known.size == 1:
        (index,) = b.dims(indices, "the index")
        length = x.shape[axis]
        if isinstance(index, int) and isinstance(length, int) and index < -length:
            raise ValueError(f"index {index} is out of range on axis {axis} of {x.type}")
        rows = b.slice(x, axis, from_start(index, length), 1)
    else:
        listed = b.reshape(indices, (dims.product(indices.shape),))
        rows = b.move_axis(b.emit(Gather(), b.move_axis(x, axis, 0), listed), 0, axis)
    return b.reshape(rows, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
