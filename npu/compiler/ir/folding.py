"""Constant folding: of numbers, and of the arithmetic that models do on their own shapes."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from npu.compiler.ir.constants import lazy_ops, narrow
from npu.compiler.ir.constants.lazy import Lazy, Tensor, chunks, whole
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import (
    Concat,
    Constant,
    Contract,
    Dequantize,
    Elementwise,
    Gather,
    Iota,
    Reduce,
    Reshape,
    Scan,
    Scatter,
    Sizes,
    Slice,
    Transpose,
    View,
    fixed,
)
from npu.isa import dims, functions
from npu.isa.dims import Dim
from npu.isa.dtypes import Array, DType
from npu.isa.tile import Space, Tile

# A result larger than this and than its operands is cheaper to compute than to store.
MAX_GROWTH_ELEMENTS = 4096
# Tensors this small, such as shapes and pads, are always folded.
_FEW_ELEMENTS = 64
# The budget for larger tensors: the elements that folding may read and write in one compilation,
# and how many more for each element of the model's constants. Unpacking 4-bit weights takes half.
FOLDED_ELEMENTS = 1 << 26
FOLDED_PER_WEIGHT = 64
# A matrix product does about this many multiplications in the time of one elementwise step.
_MULTIPLICATIONS_PER_ELEMENT = 32
# Reading a lazy tensor recurses through those that it is made of.
_MAX_LAZY_DEPTH = 32
# Narrower integers would have to wrap.
_SHAPE_TYPES = (DType.BOOL, DType.INT32, DType.INT64)


# Every builder and pass folds, so this is not passed from one to the next.
_budget: ContextVar[float] = ContextVar("folding_budget", default=math.inf)


def _truncating_divide(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return 0
    sign_a, sign_b = 1 - 2 * dims.less(a, 0), 1 - 2 * dims.less(b, 0)
    return (a * sign_a) // (b * sign_b) * sign_a * sign_b


def _unequal(a: Dim, b: Dim) -> Dim:
    return 1 - dims.equal(a, b)


# On symbolic dimensions, with booleans as 1 and 0.
_DIM_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _truncating_divide,
    "rem": lambda a, b: 0 if b == 0 else a - b * _truncating_divide(a, b),
    "abs": lambda a: dims.maximum(a, -a),
    "min": dims.minimum,
    "max": dims.maximum,
    "eq": dims.equal,
    "lt": dims.less,
    "le": lambda a, b: 1 - dims.less(b, a),
    "select": lambda condition, a, b: condition * (a - b) + b,
}
_BOOLEAN_FUNCTIONS: dict[str, Callable[..., Dim]] = {
    "not": lambda a: 1 - a,
    "and": dims.minimum,
    "or": dims.maximum,
    "xor": _unequal,
}


def known_value(node: Node) -> Array | None:
    """A node's elements, if the compiler knows them: numbers, or an object array of dims."""
    if isinstance(node.op, Sizes):
        return np.array(node.op.values, object).reshape(node.op.shape)
    return node.data


def literal(value: Tensor, dtype: DType, origin: str) -> Node:
    """The node whose `known_value` this is."""
    if isinstance(value, Lazy):
        return Node.make(Constant(lazy_ops.converted(value, dtype.numpy), dtype), (), origin)
    if value.dtype == object and not all(isinstance(each, int) for each in value.flat):
        return Node.make(Sizes(tuple(value.flat), dtype, value.shape), (), origin)
    return Node.make(Constant(value.astype(dtype.numpy, copy=False), dtype), (), origin)


@contextmanager
def folding_limited(weights: int) -> Iterator[None]:
    """Set the budget for a model with this many weights. The card computes what is not folded."""
    token = _budget.set(FOLDED_ELEMENTS + FOLDED_PER_WEIGHT * weights)
    try:
        yield
    finally:
        _budget.reset(token)


def fold(node: Node) -> Node:
    """A constant in place of `node` if its operands are known, and else `node` itself."""
    known = (known_value(x) if x.value is None else x.value for x in node.inputs)
    values = [value for value in known if value is not None]
    if len(values) < len(node.inputs) or not all(isinstance(size, int) for size in node.shape):
        return node
    if isinstance(node.op, View) and node.symbols:  # Such as one row, at a start that is a formula.
        return node
    if math.prod(fixed(node.shape)) > max(MAX_GROWTH_ELEMENTS, sum(each.size for each in values)):
        return node
    if (work := _work(node, values)) > _FEW_ELEMENTS:
        if work > _budget.get():
            return node
        _budget.set(_budget.get() - work)
    if isinstance(node.op, Dequantize):  # A pass expands it, unless an integer GEMM takes it.
        return node
    result: Tensor | None
    if any(value.dtype == object for value in values):
        is_shape = node.dtype in _SHAPE_TYPES and work <= MAX_GROWTH_ELEMENTS
        result = _short_formulas(node, list(map(whole, values))) if is_shape else None
    elif (result := _evaluate_lazily(node, values)) is None:
        with np.errstate(all="ignore"):
            result = evaluate(node, list(map(whole, values)))
    if result is None:
        return node
    if not isinstance(result, Lazy):
        result = np.asarray(result)
    elif result.size <= MAX_GROWTH_ELEMENTS or result.depth > _MAX_LAZY_DEPTH:
        result = whole(result).copy("K")  # A view would hold all that was read for it.
    return literal(result, node.dtype, node.origin)


def _work(node: Node, values: Sequence[Tensor]) -> int:
    """The most elements that folding it reads or writes."""
    size = math.prod(fixed(node.shape))
    if isinstance(node.op, Contract):
        size *= max(values[0].shape[-1] // _MULTIPLICATIONS_PER_ELEMENT, 1)
    only_indexes = isinstance(node.op, Gather | View) and (
        isinstance(values[0], Lazy) or values[0].flags.c_contiguous
    )
    return max([size, *(each.size for each in values[only_indexes:])])


def _evaluate_lazily(node: Node, values: Sequence[Tensor]) -> Tensor | None:
    """None if no operand is lazy, or if the operation needs its operands whole."""
    if 0 in node.shape or not any(isinstance(each, Lazy) for each in values):
        return None
    x = values[0]
    if isinstance(x, narrow.Narrow) and (viewed := _narrow_view(node.op, x.coded)):
        return viewed
    match node.op:
        case Elementwise(function):
            dtype = node.dtype
            return lazy_ops.mapped(
                lambda *xs: functions.apply(function, dtype, xs), dtype.numpy, *values
            )
        case Reduce(function, axes) if x.dtype.kind != "f":  # Floats round by the order of a sum.
            return lazy_ops.reduced(function, x, axes)
        case Concat(axis):
            return lazy_ops.concatenated(values, axis)
        case Gather(from_end):
            for indices in chunks(values[1]):
                _checked(indices, x.shape[0], from_end)
            return lazy_ops.gathered(x, values[1])
        case Reshape(shape):
            return lazy_ops.reshaped(x, fixed(shape))
        case Transpose(order):
            return lazy_ops.transposed(x, order)
        case Slice(axis, int(start), int(size), int(step)):
            return lazy_ops.sliced(x, axis, range(start, start + size * step, step))
    return None


def _narrow_view(op: object, x: narrow.Coded) -> Lazy | None:
    match op:
        case Reshape(shape):
            return narrow.reshaped(x, fixed(shape))
        case Transpose(order):
            return narrow.transposed(x, order)
        case Slice(axis, int(start), int(size), int(step)):
            return narrow.sliced(x, axis, range(start, start + size * step, step))
    return None


def evaluate(node: Node, values: Sequence[Array]) -> Array | None:
    """Its elements, given those of its operands. None if only the card computes its primitive."""
    match op := node.op:
        case Iota():
            return np.arange(*fixed(node.shape))
        case Elementwise(function):
            return functions.apply(function, node.dtype, values)
        case Reduce(function, axes):
            return functions.reduce(function, values[0], axes)
        case Contract(batch_rank=0, depth_rank=1, packed_columns=None):
            return np.asarray(np.matmul(values[0], values[1], dtype=node.dtype.numpy))
        case Concat(axis):
            return np.concatenate(values, axis)
        case Gather(from_end) if values[1].dtype != object:
            table, indices = values
            return np.asarray(table[_checked(indices, len(table), from_end)])
        case Scatter(reduction) if values[1].dtype != object:
            table, indices, updates = values
            if reduction and object in (table.dtype, updates.dtype):
                return None
            table = table.astype(np.result_type(table, updates))
            functions.scatter(table, _checked(indices, len(table)), updates, reduction)
            return table
        case Scan(function, axis) if values[0].dtype != object:
            return functions.scan(function, values[0].astype(node.dtype.numpy), axis)
        case _ if isinstance(op, View):
            return _view(op, values[0])
    return None


def _checked(indices: Array, rows: int, from_end: bool = True) -> Array:
    bad = functions.first_bad_index(indices, functions.allowed_indices(rows, from_end))
    if bad is not None:
        raise ValueError(f"index {bad} is out of range for {rows} rows")
    return indices


def _view(op: View, value: Array) -> Array:
    if value.dtype == object:
        positions = _view(op, np.arange(value.size).reshape(value.shape))
        return value.ravel()[positions.ravel()].reshape(positions.shape)
    tile = op.view(Tile.dense(Space.DDR, 0, DType.of(value), value.shape))
    assert tile is not None, "a dense tile takes any shape"
    if tile.size == 0:
        return np.empty(tile.shape, value.dtype)
    return tile.array(value.ravel().view(np.uint8))


def _short_formulas(node: Node, values: Sequence[Array]) -> Array | None:
    try:
        result = _evaluate_dims(node, values)
    except dims.TooComplexError:
        return None
    is_long = result is not None and node.function and any(map(dims.is_unwieldy, result.flat))
    return None if is_long else result


def _evaluate_dims(node: Node, values: Sequence[Array]) -> Array | None:
    if isinstance(node.op, Gather | Scatter | Scan):
        return evaluate(node, values)
    if any(each.dtype not in _SHAPE_TYPES for each in node.inputs):
        return None
    values = [v if v.dtype == object else v.astype(np.int64).astype(object) for v in values]
    known = _DIM_FUNCTIONS | (_BOOLEAN_FUNCTIONS if node.dtype is DType.BOOL else {})
    match node.op:
        case Elementwise("cast", to):
            cast = _DIM_FUNCTIONS["add"] if to is not DType.BOOL else _unequal
            return np.asarray(np.frompyfunc(cast, 2, 1)(values[0], 0), object)
        case Elementwise(function) if function in known:
            return np.asarray(np.frompyfunc(known[function], len(values), 1)(*values), object)
        case Reduce(function, axes):
            result = values[0]
            for axis in axes:
                result = np.frompyfunc(known[function], 2, 1).reduce(result, axis, keepdims=True)
            return result
        case Elementwise():
            return None
    return evaluate(node, values)
