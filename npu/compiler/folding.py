"""Constant folding: of numbers, and of the arithmetic that models do on their own shapes."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from npu.compiler import dims
from npu.compiler.dims import Dim
from npu.compiler.graph import Node
from npu.compiler.primitives import (
    Concat,
    Constant,
    Contract,
    Elementwise,
    Gather,
    Iota,
    Reduce,
    Scan,
    Scatter,
    Sizes,
    View,
    fixed,
)
from npu.isa import functions
from npu.isa.dtypes import Array, DType
from npu.isa.tile import Space, Tile

# A result larger than this and than its operands is cheaper to compute than to store.
_MAX_GROWTH_ELEMENTS = 4096
# Narrower integers would have to wrap.
_SHAPE_TYPES = (DType.BOOL, DType.INT32, DType.INT64)


def _truncating_divide(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return 0
    sign_a, sign_b = 1 - 2 * dims.less(a, 0), 1 - 2 * dims.less(b, 0)
    return (a * sign_a) // (b * sign_b) * sign_a * sign_b


def _unequal(a: Dim, b: Dim) -> Dim:
    return dims.less(a, b) + dims.less(b, a)


# On dims, with truth as one and zero.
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
    "eq": lambda a, b: 1 - _unequal(a, b),
    "lt": dims.less,
    "le": lambda a, b: 1 - dims.less(b, a),
    "select": lambda condition, a, b: condition * (a - b) + b,
}
_TRUTH_FUNCTIONS: dict[str, Callable[..., Dim]] = {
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


def literal(value: Array, dtype: DType, origin: str) -> Node:
    """The node whose `known_value` this is."""
    if value.dtype == object and not all(isinstance(each, int) for each in value.flat):
        return Node.make(Sizes(tuple(value.flat), dtype, value.shape), (), origin)
    return Node.make(Constant(value.astype(dtype.numpy, copy=False), dtype), (), origin)


def fold(node: Node) -> Node:
    """A constant in place of `node` if its operands are known, and else `node` itself."""
    values = [value for each in node.inputs if (value := known_value(each)) is not None]
    if len(values) < len(node.inputs) or not all(isinstance(size, int) for size in node.shape):
        return node
    if math.prod(fixed(node.shape)) > max(_MAX_GROWTH_ELEMENTS, sum(each.size for each in values)):
        return node
    if any(value.dtype == object for value in values):
        result = _short_formulas(node, values) if node.dtype in _SHAPE_TYPES else None
    else:
        result = _evaluate(node, values)
    return node if result is None else literal(np.asarray(result), node.dtype, node.origin)


def _evaluate(node: Node, values: Sequence[Array]) -> Array | None:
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
        return _evaluate(node, values)
    if any(each.dtype not in _SHAPE_TYPES for each in node.inputs):
        return None
    values = [v if v.dtype == object else v.astype(np.int64).astype(object) for v in values]
    known = _DIM_FUNCTIONS | (_TRUTH_FUNCTIONS if node.dtype is DType.BOOL else {})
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
    return _evaluate(node, values)
