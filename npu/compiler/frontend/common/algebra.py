"""Matrix products, norms and argmax, which operators of several families are built on."""

import math
from collections.abc import Sequence

from npu.compiler.frontend.common.indices import counting
from npu.compiler.frontend.context import Context
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Contract
from npu.compiler.ir.quantised import as_quantised, integer_product
from npu.isa import dims
from npu.isa.dtypes import DType


def contract(b: Context, left: Node, right: Node, batch_rank: int, depth_rank: int = 1) -> Node:
    """A `Contract`: on the MME for FP32 and 8-bit operands, and else as a multiply and a sum."""
    op = Contract(batch_rank, depth_rank)
    if product := integer_product(b, op, as_quantised(b, left), as_quantised(b, right)):
        return product
    if left.dtype is DType.FP32:
        return b.emit(op, left, right)
    outer = left.shape[:-depth_rank]
    depth = dims.product(left.shape[-depth_rank:])
    if dims.differ(depth, right.shape[-2]):
        raise ValueError(f"cannot multiply {left.type} by {right.type}")
    spread = (*right.shape[:batch_rank], *(1,) * (len(outer) - batch_rank), *right.shape[-2:])
    products = b.mul(b.reshape(left, (*outer, depth, 1)), b.reshape(right, spread))
    return b.squeeze(b.reduce("add", products, [len(outer)]), [len(outer)])


def norm(b: Context, x: Node, axes: Sequence[int], p: float) -> Node:
    if p <= 0:
        raise ValueError(f"p must be positive, not {p}")
    if p == 1:
        return b.reduce("add", b.apply("abs", x), axes)
    if p == 2:
        return b.apply("sqrt", b.reduce("add", b.mul(x, x), axes))
    # High powers overflow long before their root would.
    sizes = b.cast(b.apply("abs", x), DType.FP64)
    peak = b.reduce("max", sizes, axes)
    is_usable = b.apply("and", b.apply("lt", 0, peak), b.apply("lt", peak, math.inf))
    unit = b.apply("select", is_usable, peak, 1)
    total = b.reduce("add", b.apply("pow", b.div(sizes, unit), p), axes)
    return b.cast(b.mul(b.apply("pow", total, 1 / p), unit), x.dtype)


def extreme_position(b: Context, x: Node, axis: int, which: str, last: bool = False) -> Node:
    """Where on `axis` the first or `last` `max` or `min` is. It means nothing for an empty axis."""
    size, best = x.shape[axis], b.reduce(which, x, [axis])
    # A NaN makes `best` NaN, which equals nothing. As in NumPy, its position is the answer.
    found = b.apply("or", b.apply("eq", x, best), b.apply("not", b.apply("eq", x, x)))
    positions = counting(b, size, DType.INT64, x.rank - axis - 1)
    function, miss = ("max", 0) if last else ("min", size)
    return b.reduce(function, b.apply("select", found, positions, b.sizes(miss)), [axis])
