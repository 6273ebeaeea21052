"""The VME's functions and reductions, each defined by NumPy code.

The compiler folds constants with these and the reference interpreter runs them; the JIT must agree.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from npu.isa.dtypes import Array, DType

_FLOATS, _INTEGERS, _NUMBERS, _BITS, _ANY = "f", "iu", "iuf", "biu", "biuf"


@dataclass(frozen=True)
class Function:
    """A function whose operands all have one type, of one of `kinds`."""

    arity: int
    kinds: str
    compute: Callable[..., Array]
    compares: bool = False


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero, as in C; an integer divided by zero gives zero."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


FUNCTIONS = {
    "add": Function(2, _NUMBERS, np.add),
    "sub": Function(2, _NUMBERS, np.subtract),
    "mul": Function(2, _NUMBERS, np.multiply),
    "div": Function(2, _NUMBERS, _divide),
    "rem": Function(2, _NUMBERS, np.fmod),
    "pow": Function(2, _FLOATS, np.power),
    "max": Function(2, _ANY, np.maximum),
    "min": Function(2, _ANY, np.minimum),
    "neg": Function(1, _NUMBERS, np.negative),
    "abs": Function(1, _NUMBERS, np.abs),
    "sqrt": Function(1, _FLOATS, np.sqrt),
    "exp": Function(1, _FLOATS, np.exp),
    "log": Function(1, _FLOATS, np.log),
    "log1p": Function(1, _FLOATS, np.log1p),
    "expm1": Function(1, _FLOATS, np.expm1),
    "logaddexp": Function(2, _FLOATS, np.logaddexp),
    "erf": Function(1, _FLOATS, _erf),
    "tanh": Function(1, _FLOATS, np.tanh),
    "sin": Function(1, _FLOATS, np.sin),
    "cos": Function(1, _FLOATS, np.cos),
    "tan": Function(1, _FLOATS, np.tan),
    "asin": Function(1, _FLOATS, np.arcsin),
    "acos": Function(1, _FLOATS, np.arccos),
    "atan": Function(1, _FLOATS, np.arctan),
    "sinh": Function(1, _FLOATS, np.sinh),
    "cosh": Function(1, _FLOATS, np.cosh),
    "asinh": Function(1, _FLOATS, np.arcsinh),
    "acosh": Function(1, _FLOATS, np.arccosh),
    "atanh": Function(1, _FLOATS, np.arctanh),
    "floor": Function(1, _FLOATS, np.floor),
    "ceil": Function(1, _FLOATS, np.ceil),
    "round": Function(1, _FLOATS, np.rint),
    "eq": Function(2, _ANY, np.equal, compares=True),
    "lt": Function(2, _NUMBERS, np.less, compares=True),
    "le": Function(2, _NUMBERS, np.less_equal, compares=True),
    "and": Function(2, _BITS, np.bitwise_and),
    "or": Function(2, _BITS, np.bitwise_or),
    "xor": Function(2, _BITS, np.bitwise_xor),
    "not": Function(1, _BITS, np.invert),
    # A distance that is negative, or the type's width or more, shifts every bit out.
    "shl": Function(2, _INTEGERS, np.left_shift),
    "shr": Function(2, _INTEGERS, np.right_shift),
}
# These name the type that they give. Like select(condition, a, b), they are not in FUNCTIONS.
# `saturate` is a cast from FP32 to bytes whose clipping the card counts.
CONVERSIONS = ("cast", "bitcast", "saturate")

REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
SCANS: dict[str, np.ufunc] = {**REDUCTIONS, "logaddexp": np.logaddexp}


def result_type(function: str, operands: Sequence[DType]) -> DType:
    """The type that it gives, unless it is a conversion. Raises ValueError if it cannot apply."""
    if function == "select":
        if len(operands) == 3 and operands[0] is DType.BOOL and operands[1] is operands[2]:
            return operands[1]
    elif (known := FUNCTIONS.get(function)) and len(operands) == known.arity:
        first = operands[0]
        if first.kind in known.kinds and all(operand is first for operand in operands):
            return DType.BOOL if known.compares else first
    raise ValueError(f"cannot apply {function} to {', '.join(each.name for each in operands)}")


def conversion_type(function: str, operand: DType, to: DType) -> DType:
    """Registers hold FP16 as FP32, so the 16 bits of an FP32 are those of the nearest FP16."""
    widths = (2, 4) if operand is DType.FP32 else (operand.size_bytes,)
    crosses = DType.BOOL not in (operand, to) and operand.kind != to.kind
    if function == "bitcast" and not (crosses and to.size_bytes in widths):
        raise ValueError(f"cannot read the bits of {operand.name} as {to.name}")
    if function == "saturate" and (operand is not DType.FP32 or to.size_bytes > 1 or not crosses):
        raise ValueError(f"cannot saturate {operand.name} to {to.name}")
    return to


def reduction_type(function: str, operand: DType) -> DType:
    if function not in REDUCTIONS:
        raise ValueError(f"{function} is not a reduction")
    return result_type(function, (operand, operand))


def reduction_identity(function: str, dtype: DType) -> Array:
    """What a reduction of no elements gives."""
    lowest: float
    highest: float
    if dtype.kind in "iu":
        lowest, highest = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    else:
        lowest, highest = (False, True) if dtype is DType.BOOL else (-math.inf, math.inf)
    return np.array({"add": 0, "mul": 1, "max": lowest, "min": highest}[function], dtype.numpy)


def apply(function: str, dtype: DType, operands: Sequence[Array]) -> Array:
    """Apply a function whose result has the type `dtype`."""
    with np.errstate(all="ignore"):
        if function in ("cast", "saturate"):
            return _cast(operands[0], dtype)
        if function == "bitcast":
            narrows = dtype.size_bytes < operands[0].itemsize
            return (
                operands[0].astype(np.float16 if narrows else operands[0].dtype).view(dtype.numpy)
            )
        compute = np.where if function == "select" else FUNCTIONS[function].compute
        return np.asarray(compute(*operands))


def is_clipped(x: Array, dtype: DType) -> Array:
    """Which elements lie outside the range of an integer type."""
    limits = np.iinfo(dtype.numpy)
    return np.asarray((x < limits.min) | (x > limits.max))


def reduce(function: str, operand: Array, axes: tuple[int, ...]) -> Array:
    """Reduce `axes` to length one."""
    identity = reduction_identity(function, DType.of(operand))
    with np.errstate(all="ignore"):
        return np.asarray(
            REDUCTIONS[function].reduce(
                operand, axis=axes, dtype=operand.dtype, keepdims=True, initial=identity.item()
            )
        )


def scan(function: str, operand: Array, axis: int) -> Array:
    with np.errstate(all="ignore"):
        return SCANS[function].accumulate(operand, axis, operand.dtype)


def allowed_indices(rows: int, from_end: bool = True) -> range:
    return range(-rows if from_end else 0, rows)


def first_bad_index(indices: Array, allowed: range) -> int | None:
    bad = indices[(indices < allowed.start) | (indices >= allowed.stop)]
    return int(bad[0]) if bad.size else None


def scatter(table: Array, indices: Array, updates: Array, reduction: str | None) -> None:
    """Update these rows of `table`, one after another."""
    if reduction:
        with np.errstate(all="ignore"):
            REDUCTIONS[reduction].at(table, indices, updates)
    elif len(indices):  # NumPy does not promise which of two writes to a row is the later.
        rows, from_end = np.unique(indices[::-1].astype(np.int64) % len(table), return_index=True)
        table[rows] = updates[::-1][from_end]


def _cast(x: Array, dtype: DType) -> Array:
    """Floats saturate on their way to integers, and NaN gives zero. Integers wrap."""
    if dtype is DType.FP16:
        return x.astype(np.float32).astype(np.float16)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype.numpy)
    limits = np.iinfo(dtype.numpy)
    wide = x.astype(np.float64)
    inside = np.where((wide > limits.min) & (wide < limits.max), wide, 0).astype(dtype.numpy)
    low, high = np.array([limits.min, limits.max], dtype.numpy)
    return np.where(wide >= limits.max, high, np.where(wide <= limits.min, low, inside))
