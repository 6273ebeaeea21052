"""The public functions, which check scipy's arguments and turn them into a `Problem` to run."""

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from npu.cgroups import usable_cores
from npu.compiler.fourier import sides
from npu.errors import InputError, quoted
from npu.fft.plans import Pass, Problem, plans
from npu.isa.dtypes import Array

_Integers = SupportsIndex | Sequence[SupportsIndex] | None
# The power of the length that a forward transform divides by. The inverse divides by the rest.
_NORMS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}


def fft(
    x: ArrayLike,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: int | None = None,
    *,
    plan: None = None,
    precision: str = "fp32",
) -> Array:
    """The discrete Fourier transform along an axis, which is first cut or padded to `n` points."""
    return _transform(x, _sizes(n), [axis], norm, workers, plan, precision)


def ifft(
    x: ArrayLike,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: int | None = None,
    *,
    plan: None = None,
    precision: str = "fp32",
) -> Array:
    """The inverse of `fft`."""
    return _transform(x, _sizes(n), [axis], norm, workers, plan, precision, inverse=True)


def rfft(
    x: ArrayLike,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: int | None = None,
    *,
    plan: None = None,
    precision: str = "fp32",
) -> Array:
    """The `n // 2 + 1` frequencies of a real signal that are not negative."""
    return _transform(x, _sizes(n), [axis], norm, workers, plan, precision, real=True)


def irfft(
    x: ArrayLike,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: int | None = None,
    *,
    plan: None = None,
    precision: str = "fp32",
) -> Array:
    """The inverse of `rfft`: `n` real points, by default twice one less than the frequencies."""
    return _transform(x, _sizes(n), [axis], norm, workers, plan, precision, inverse=True, real=True)


def fft2(
    x: ArrayLike,
    s: _Integers = None,
    axes: _Integers = (-2, -1),
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: int | None = None,
    *,
    plan: None = None,
    precision: str = "fp32",
) -> Array:
    """`fft` along two axes."""
    return _transform(x, s, axes, norm, workers, plan, precision)


def ifft2(
    x: ArrayLike,
    s: _Integers = None,
    axes: _Integers = (-2, -1),
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: int | None = None,
    *,
    plan: None = None,
    precision: str = "fp32",
) -> Array:
    """`ifft` along two axes."""
    return _transform(x, s, axes, norm, workers, plan, precision, inverse=True)


def rfft2(
    x: ArrayLike,
    s: _Integers = None,
    axes: _Integers = (-2, -1),
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: int | None = None,
    *,
    plan: None = None,
    precision: str = "fp32",
) -> Array:
    """`rfft` along two axes. Only the last is one-sided."""
    return _transform(x, s, axes, norm, workers, plan, precision, real=True)


def irfft2(
    x: ArrayLike,
    s: _Integers = None,
    axes: _Integers = (-2, -1),
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: int | None = None,
    *,
    plan: None = None,
    precision: str = "fp32",
) -> Array:
    """`irfft` along two axes. Only the last is one-sided."""
    return _transform(x, s, axes, norm, workers, plan, precision, inverse=True, real=True)


def fftn(
    x: ArrayLike,
    s: _Integers = None,
    axes: _Integers = None,
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: int | None = None,
    *,
    plan: None = None,
    precision: str = "fp32",
) -> Array:
    """`fft` along several axes, by default all."""
    return _transform(x, s, axes, norm, workers, plan, precision)


def ifftn(
    x: ArrayLike,
    s: _Integers = None,
    axes: _Integers = None,
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: int | None = None,
    *,
    plan: None = None,
    precision: str = "fp32",
) -> Array:
    """`ifft` along several axes, by default all."""
    return _transform(x, s, axes, norm, workers, plan, precision, inverse=True)


def rfftn(
    x: ArrayLike,
    s: _Integers = None,
    axes: _Integers = None,
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: int | None = None,
    *,
    plan: None = None,
    precision: str = "fp32",
) -> Array:
    """`rfft` along several axes, by default all. Only the last is one-sided."""
    return _transform(x, s, axes, norm, workers, plan, precision, real=True)


def irfftn(
    x: ArrayLike,
    s: _Integers = None,
    axes: _Integers = None,
    norm: str | None = None,
    overwrite_x: bool = False,
    workers: int | None = None,
    *,
    plan: None = None,
    precision: str = "fp32",
) -> Array:
    """`irfft` along several axes, by default all. Only the last is one-sided."""
    return _transform(x, s, axes, norm, workers, plan, precision, inverse=True, real=True)


def _transform(
    x: ArrayLike,
    s: _Integers,
    axes: _Integers,
    norm: str | None,
    workers: int | None,
    plan: object,
    precision: str,
    *,
    inverse: bool = False,
    real: bool = False,
) -> Array:
    if plan is not None:
        raise InputError("plan must be None: plans are made and cached automatically")
    if precision not in ("fp16", "fp32"):
        raise InputError(f"precision must be fp16 or fp32, not {quoted(str(precision))}")
    if not isinstance(norm, str | None) or norm not in _NORMS:
        raise InputError(f"norm must be backward, ortho or forward, not {quoted(str(norm))}")
    threads, array = _threads(workers), _operand(x)
    if real and not inverse and array.dtype.kind == "c":
        raise InputError("x must be real for a one-sided transform: use fft, or give x.real")
    lengths = _lengths(array.shape, s, axes, from_one_side=real and inverse)
    if real and not lengths:
        raise InputError("a one-sided transform needs an axis, but there is none")
    power = 1 - _NORMS[norm] if inverse else _NORMS[norm]
    passes = [Pass(axis, n, inverse, n**-power, sides.whole) for axis, n in lengths.items()]
    shape = [lengths.get(axis, size) for axis, size in enumerate(array.shape)]
    if real and inverse:
        passes[-1] = passes[-1]._replace(side=sides.from_one_side)
    elif real:
        passes = [passes[-1]._replace(side=sides.to_one_side), *passes[:-1]]
        shape[passes[0].axis] = passes[0].length // 2 + 1
    dtype = np.float32 if real and inverse else np.complex64
    if not passes:
        return array.astype(dtype)
    if array.size == 0:
        return np.zeros(shape, dtype)
    parts = array.itemsize // np.float32().itemsize
    problem = Problem((*array.shape, parts), tuple(passes), precision)
    return plans.run(problem, array.ravel().view(np.float32), threads).view(dtype).reshape(shape)


def _sizes(n: int | None) -> list[int] | None:
    """Only in `s` does -1 stand for the axis's own length."""
    if n is None:
        return None
    if (size := _integers([n], "n")[0]) < 1:
        raise InputError(f"a transform needs 1 point or more, but n is {size}")
    return [size]


def _operand(x: ArrayLike) -> Array:
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise InputError(f"x is not an array: {error}") from None
    if array.dtype.kind not in "biufc":
        raise InputError(f"x must hold numbers, not {array.dtype}")
    return np.asarray(array, np.complex64 if array.dtype.kind == "c" else np.float32)


def _lengths(
    shape: Sequence[int], s: _Integers, axes: _Integers, from_one_side: bool
) -> dict[int, int]:
    """The transform's length along each axis, in the order given."""
    rank, sizes = len(shape), None if s is None else _integers(s, "a length")
    chosen = list(range(-len(shape if sizes is None else sizes), 0))
    chosen = chosen if axes is None else _integers(axes, "an axis")
    for axis in chosen:
        if not -rank <= axis < rank:
            raise InputError(f"axis {axis} is out of range for x, whose shape is {list(shape)}")
    lengths = {axis % rank: shape[axis] for axis in chosen}
    if len(lengths) < len(chosen):
        raise InputError(f"the axes must all differ, but they are {chosen}")
    if sizes is None and from_one_side and chosen:
        lengths[chosen[-1] % rank] = 2 * (shape[chosen[-1]] - 1)
    elif sizes is not None and len(sizes) != len(chosen):
        raise InputError(f"s must have a length for each of the axes {chosen}, but it is {sizes}")
    elif sizes is not None:
        pairs = zip(lengths.items(), sizes, strict=True)
        lengths = {axis: own if size == -1 else size for (axis, own), size in pairs}
    for axis, length in lengths.items():
        if length < 1:
            raise InputError(
                f"a transform needs 1 point or more, but axis {axis} would have {length}"
            )
    return lengths


def _integers(values: Any, role: str) -> list[int]:
    try:
        return [operator.index(each) for each in (values if np.iterable(values) else [values])]
    except TypeError:
        raise InputError(f"{role} must be an integer, but got {values!r}") from None


def _threads(workers: int | None) -> int | None:
    """As in scipy, -1 is every core, -2 all but one, and so on."""
    if workers is None:
        return None
    (count,), cores = _integers([workers], "workers"), usable_cores()
    if count == 0 or count < -cores:
        raise InputError(f"workers must be positive, or from -1 to -{cores}, not {count}")
    return count if count > 0 else cores + 1 + count
