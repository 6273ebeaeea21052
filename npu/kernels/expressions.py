"""Expressions for the vector engine (VME), written as in NumPy. An assignment fuses them."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from npu.compiler.ir.custom_form import Number
from npu.isa import dims, functions
from npu.isa.dims import Dims
from npu.isa.dtypes import DType
from npu.isa.instructions import Scalar
from npu.kernels.lengths import Length, length_of, shape_of, stored
from npu.kernels.lines import kernel_error

_NAMES: dict[object, str] = {
    known.compute: name
    for name, known in functions.FUNCTIONS.items()
    if isinstance(known.compute, np.ufunc)
}
_COMPOSED: dict[object, Callable[..., "Value"]] = {
    np.greater: lambda a, b: apply("lt", b, a),
    np.greater_equal: lambda a, b: apply("le", b, a),
    np.not_equal: lambda a, b: apply("not", apply("eq", a, b)),
    np.isnan: lambda a: a != a,
    np.square: lambda a: a * a,
    np.reciprocal: lambda a: 1 / a,
    np.divide: lambda a, b: _divide(a, b),
    np.where: lambda condition, a, b: apply("select", condition, a, b),
    np.clip: lambda a, low, high: apply("min", apply("max", a, low), high),
    **{
        getattr(np, name): lambda a, *args, name=name, **kw: getattr(a, name)(*args, **kw)
        for name in ("sum", "prod", "max", "min", "mean")
    },
}


def _operator(function: object, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> "Value":
        return _call(function, operands[::-1] if reflected else operands, {})

    return method


def _reduction(function: str) -> Callable[..., "Value"]:
    def method(self: "Value", axis: Any = None, keepdims: bool = True) -> "Value":
        if not keepdims:
            raise kernel_error(
                "a reduction keeps its axes; reshape the tile that it is assigned to"
            )
        axes = self._axes(axis)
        dtype = _typed(functions.reduction_type, function, self._dtype.in_registers)
        shape = tuple(1 if n in axes else x for n, x in enumerate(self._shape, -len(self._shape)))
        return Expression(function, (self,), dtype, shape, axes) if axes else self

    return method


class Value:
    """A tile or an expression."""

    def __init__(self, dtype: DType, shape: Dims) -> None:
        self._dtype, self._shape = dtype, shape

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(length_of, self._shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Any:
        return length_of(dims.product(self._shape))

    def astype(self, dtype: DTypeLike) -> "Value":
        return Expression("cast", (self,), element_type(dtype), self._shape)

    sum, prod = _reduction("add"), _reduction("mul")
    max, min = _reduction("max"), _reduction("min")

    def mean(self, axis: Any = None, keepdims: bool = True) -> "Value":
        count = dims.product(self._shape[each] for each in self._axes(axis))
        return _divide(self.sum(axis, keepdims), length_of(count))

    def _axes(self, axis: Any) -> tuple[int, ...]:
        """Normalise to negative axes, which broadcasting does not change."""
        rank = len(self._shape)
        axes = range(rank) if axis is None else shape_of(axis)
        if not all(isinstance(each, int) and -rank <= each < rank for each in axes):
            raise kernel_error(f"axis {axis} is out of range for {rank} axes")
        return tuple(sorted({each % rank - rank for each in axes if isinstance(each, int)}))

    def _writes(self) -> int:
        """The version of its buffer: how many statements have written it so far."""
        return 0

    def __bool__(self) -> NoReturn:
        raise kernel_error("a program has no branches on data; choose between values with np.where")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise kernel_error(
            "a tile has no values while the kernel is traced; k.print shows those of a run"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **kwargs: Any) -> Any:
        if method != "__call__" or kwargs:
            raise kernel_error(f"the VME has np.{ufunc.__name__} only as a plain call")
        return _call(ufunc, operands, {})

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        return _call(function, args, kwargs)

    __add__, __radd__ = _operator(np.add), _operator(np.add, True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, True)
    __pow__, __rpow__ = _operator(np.power), _operator(np.power, True)
    __and__ = __rand__ = _operator(np.bitwise_and)
    __or__ = __ror__ = _operator(np.bitwise_or)
    __xor__ = __rxor__ = _operator(np.bitwise_xor)
    __lshift__, __rshift__ = _operator(np.left_shift), _operator(np.right_shift)
    __neg__, __abs__, __invert__ = _operator(np.negative), _operator(np.abs), _operator(np.invert)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __matmul__ = _operator(np.matmul)


class Expression(Value):
    """A lazy operation, or with `axes` a reduction. `writes` has its operands' versions."""

    def __init__(
        self,
        function: str,
        operands: Sequence[Value | Number],
        dtype: DType,
        shape: Dims,
        axes: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(dtype, shape)
        self.function, self.operands, self.axes = function, operands, axes
        self.writes = [x._writes() if isinstance(x, Value) else 0 for x in operands]


def element_type(dtype: DTypeLike) -> DType:
    try:
        return DType(np.dtype(dtype).name)
    except (TypeError, ValueError):
        raise kernel_error(f"the card has no type {dtype!r}") from None


def apply(function: str, *operands: object) -> Value:
    """Scalars take the type of the other operand. There is no other type promotion."""
    alike = operands[1:] if function == "select" else operands
    default = DType.FP32 if any(isinstance(x, float | np.floating) for x in alike) else DType.INT64
    like = next((x._dtype.in_registers for x in alike if isinstance(x, Value)), default)
    values = [x if isinstance(x, Value) else number(x, like) for x in operands]
    types = [x._dtype.in_registers if isinstance(x, Value) else x.dtype for x in values]
    dtype = _typed(functions.result_type, function, types)
    shapes = [x._shape for x in values if isinstance(x, Value)]
    rank = max(map(len, shapes), default=0)
    # Lengths that do not broadcast are refused later, and only if the statement is executed.
    axes = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    shape = tuple(next((size for size in lengths if size != 1), 1) for lengths in axes)
    return Expression(function, values, dtype, shape)


def number(value: object, dtype: DType) -> Number:
    if isinstance(value, Length):
        return Number(dtype, length=stored(value.dim))
    if not isinstance(value, int | float | np.number | np.bool_) or np.iscomplexobj(value):
        raise kernel_error(
            f"an operand is a tile, an expression or a number, not {type(value).__name__}"
        )
    try:
        with np.errstate(over="raise", invalid="raise"):
            array = np.array(value, dtype.numpy)
        if dtype.kind == "f" or array == value:
            return Number(dtype, Scalar.of(array).bits)
    except (OverflowError, ValueError, FloatingPointError):
        pass
    raise kernel_error(f"{dtype.name} cannot hold {value}; convert the other operand with astype")


def _divide(a: object, b: object) -> Value:
    quotient = apply("div", a, b)
    if quotient._dtype.kind != "f":
        raise kernel_error(
            '`/` is for floats; use astype, or k.apply("div", a, b), which truncates'
        )
    return quotient


def _typed(rule: Callable[..., DType], *arguments: object) -> DType:
    try:
        return rule(*arguments)
    except ValueError as error:
        raise kernel_error(f"the VME {error}") from None


def _call(function: Any, operands: Sequence[Any], keywords: dict[str, Any]) -> Value:
    if function in _COMPOSED:
        return _COMPOSED[function](*operands, **keywords)
    if function not in _NAMES:
        advice = "; k.matmul uses the MME" if function in (np.matmul, np.dot) else ""
        raise kernel_error(f"the VME has no np.{function.__name__}{advice}")
    return apply(_NAMES[function], *operands)
