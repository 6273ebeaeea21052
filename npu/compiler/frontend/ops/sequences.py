"""Sequences of a static length, which exporters write for Python lists, and optional tensors."""

from npu.compiler.frontend.context import Context, TensorList, Value, normal_axis, operator
from npu.compiler.frontend.ops.slicing import parts_of
from npu.compiler.ir.graph import Node
from npu.isa.dims import Dim
from npu.isa.dtypes import DType

_MAX_ITEMS = 4096


def _position(b: Context, given: Node | None, length: int, last: int) -> int:
    (position,) = b.integers(given, "the position") if given else (last,)
    if not -length <= position <= last:
        raise ValueError(f"position {position} is out of range for {length} tensors")
    return position + length if position < 0 else position


@operator("SequenceEmpty", "SequenceConstruct")
def construct(b: Context, *items: Node) -> TensorList:
    b.ignore("dtype")
    return TensorList(items)


@operator("SequenceLength")
def length(b: Context, sequence: TensorList) -> Node:
    return b.sizes(len(sequence.items))


@operator("SequenceAt")
def at(b: Context, sequence: TensorList, position: Node) -> Node:
    items = sequence.items
    return items[_position(b, position, len(items), len(items) - 1)]


@operator("SequenceInsert")
def insert(b: Context, sequence: TensorList, x: Node, position: Node | None = None) -> TensorList:
    items = sequence.items
    index = _position(b, position, len(items), len(items))
    return TensorList((*items[:index], x, *items[index:]))


@operator("SequenceErase")
def erase(b: Context, sequence: TensorList, position: Node | None = None) -> TensorList:
    items = sequence.items
    index = _position(b, position, len(items), len(items) - 1)
    return TensorList(items[:index] + items[index + 1 :])


@operator("SplitToSequence")
def split(b: Context, x: Node, given: Node | None = None) -> TensorList:
    axis, keeps_axis = b.axis(0, x.rank), b.attribute("keepdims", 1) or given
    whole = x.shape[axis]
    sizes: list[Dim] = b.lengths(given, "the split") if given else [1]
    if not (given and given.rank):
        (size,) = sizes
        count = -(-whole // size)
        if not isinstance(count, int) or count > _MAX_ITEMS:
            raise ValueError(f"the number of parts must be fixed and small, not {count}")
        sizes = [size] * (count - 1) + [whole - size * (count - 1)] if count else []
    parts = parts_of(b, x, axis, sizes)
    return TensorList(tuple(each if keeps_axis else b.squeeze(each, [axis]) for each in parts))


@operator("ConcatFromSequence")
def concat(b: Context, sequence: TensorList) -> Node:
    if not (items := list(sequence.items)):
        raise ValueError("the sequence is empty")
    new_axis = b.attribute("new_axis", 0)
    axis = normal_axis(b.required("axis"), items[0].rank + new_axis)
    if new_axis:
        items = [b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in items]
    return b.concat(items, axis)


@operator("OptionalHasElement")
def has_element(b: Context, x: Value | None = None) -> Node:
    return b.constant(x is not None, DType.BOOL)


@operator("OptionalGetElement")
def get_element(b: Context, x: Value) -> Value:
    return x
