"""Recognises atan2, for which ONNX has no operator. torch exports `atan2(y, x)` and `angle` as

    a = Atan(y / x)
    Where(x < 0, Where(y > 0, a + pi, a - pi), a)

That is NaN at the origin, where atan2 is 0. A spectrum's phase meets the origin in every empty bin:
other runtimes' Fourier transforms often leave rounding noise there, but ours gives exact zeros.
"""

import math

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Node, under_views


def with_atan2_at_origin(b: Builder, select: Node) -> Node:
    """If `select` ends that pattern, it gives 0 where x and y are 0. Nothing else changes."""
    if select.function != "select":
        return select
    is_left, turned, angle = select.inputs
    if angle.function != "atan" or (slope := angle.inputs[0]).function != "div":
        return select
    y, x = slope.inputs
    if not (_compares_with_zero(is_left, x) and turned.function == "select"):
        return select
    is_upper, *sides = turned.inputs
    if not (_compares_with_zero(is_upper, y) and all(_is_half_turn(n, angle) for n in sides)):
        return select
    at_origin = b.apply("and", b.apply("eq", x, 0), b.apply("eq", y, 0))
    return b.apply("select", at_origin, 0, select)


def _compares_with_zero(condition: Node, x: Node) -> bool:
    condition = under_views(condition)
    return condition.function in ("lt", "le") and _has_operands(condition, x, 0)


def _is_half_turn(turned: Node, angle: Node) -> bool:
    return turned.function in ("add", "sub") and _has_operands(turned, angle, math.pi)


def _has_operands(node: Node, tensor: Node, magnitude: float) -> bool:
    """In either order. The constant may have been rounded to FP16."""
    operands = list(map(under_views, node.inputs))
    numbers = [x.data.item() for x in operands if x.data is not None and x.data.size == 1]
    is_close = any(math.isclose(abs(each), magnitude, rel_tol=1e-3) for each in numbers)
    return is_close and under_views(tensor) in operands
