"""Symbolic integers, known only at run time: dynamic axes, and counters of loops over them."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from npu.compiler.ir import custom_form as form
from npu.isa import dims
from npu.isa.dims import Dim, Symbolic
from npu.kernels.lines import kernel_error

_INTEGERS = (int, np.integer, np.bool_)


def _binary(function: Callable[[Dim, Dim], Dim], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Length", other: object) -> Any:
        if not isinstance(other, (Length, *_INTEGERS)):
            return NotImplemented
        operands = self.dim, dim_of(other)
        return length_of(function(*(operands[::-1] if reflected else operands)))

    return method


def _remainder(a: Dim, b: Dim) -> Dim:
    return a - a // b * b


def is_true(a: Dim) -> Dim:
    return 1 - dims.equal(a, 0)


class Length:
    """A symbolic integer expression. Comparisons give one or zero."""

    __array_ufunc__ = None

    def __init__(self, dim: Symbolic) -> None:
        self.dim = dim

    def __repr__(self) -> str:
        return repr(self.dim)

    def __bool__(self) -> NoReturn:
        raise kernel_error(
            "this condition is known only at run time, since the model has a dynamic axis: use "
            "k.when or k.require for `if`, and k.min and k.max for min and max"
        )

    def __index__(self) -> NoReturn:
        raise kernel_error(
            "this number is known only at run time, since the model has a dynamic axis: use "
            "k.range for range, and index tiles rather than lists"
        )

    def __neg__(self) -> Any:
        return length_of(-self.dim)

    __add__ = __radd__ = _binary(operator.add)
    __mul__ = __rmul__ = _binary(operator.mul)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, True)
    __mod__, __rmod__ = _binary(_remainder), _binary(_remainder, True)
    __lt__, __gt__ = _binary(dims.less), _binary(dims.less, True)
    __ge__ = _binary(lambda a, b: dims.less(b, a + 1))
    __le__ = _binary(lambda a, b: dims.less(a, b + 1))
    __eq__ = _binary(dims.equal)
    __ne__ = _binary(lambda a, b: is_true(a - b))


def length_of(dim: Dim) -> Any:
    """Wrap a dimension for the user's code: an int, or a Length if it is symbolic."""
    return Length(dim) if isinstance(dim, Symbolic) else dim


def dim_of(value: object) -> Dim:
    if isinstance(value, Length):
        return value.dim
    if not isinstance(value, _INTEGERS):
        raise kernel_error(
            f"expected an integer that the shapes decide, got {type(value).__name__}"
        )
    return int(value)


def shape_of(value: object) -> dims.Dims:
    return tuple(map(dim_of, value if isinstance(value, tuple | list) else [value]))


def stored(dim: Dim) -> form.Length:
    """A dimension as a kernel's definition stores it: an int, or a formula's text."""
    if isinstance(dim, int):
        if abs(dim) >> 63:
            raise kernel_error(f"{dim} is too large")
        return dim
    if len(text := repr(dim)) > form.MAX_FORMULA:
        raise kernel_error("a length depends on the input shapes in too complex a way")
    return text


def count_of(start: Dim, stop: Dim, step: int) -> Dim:
    """The length of a range."""
    span = stop - start if step > 0 else start - stop
    return dims.maximum((span + abs(step) - 1) // abs(step), 0)
