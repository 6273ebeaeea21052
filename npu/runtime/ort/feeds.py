"""Converts what a run is fed, other than arrays, as ONNX Runtime does."""

from typing import Any

import numpy as np

from npu.compiler.ir.element_types import type_of
from npu.errors import InputError, quoted
from npu.isa.dtypes import Array
from npu.runtime.eager.tensor import Tensor
from npu.runtime.ort.values import unwrapped

# For each kind of input but the floats, the kinds of Python value that it takes.
_FITS = {"b": "b", "i": "biu", "u": "biu", "O": "OSU"}


def as_input(name: str, value: Any, dtype: np.dtype[Any] | None) -> Array | Tensor:
    """An array must already have the input's type. Python's numbers are converted to it."""
    try:
        if isinstance(value := unwrapped(value), Tensor):
            return value
        if dtype is None or hasattr(value, "dtype"):
            return np.asarray(value)
        return _converted(value, dtype)
    except (ValueError, OverflowError, InputError) as error:
        raise InputError(f"input {quoted(name)}: {error}") from None


def _converted(value: Any, dtype: np.dtype[Any]) -> Array:
    """Python values of the wrong kind keep their own type, so that the run rejects them."""
    found, known = np.asarray(value), type_of(dtype)
    kind = known.in_registers.numpy.kind if known and dtype.kind == "V" else dtype.kind
    if found.size and found.dtype.kind not in _FITS.get(kind, "biuf"):
        return found
    converted = np.asarray(value, dtype)
    # NumPy checks the range of its own integers, but those of 4 and 2 bits wrap round.
    if dtype.kind == "V" and kind in "iu" and (converted.astype(found.dtype) != found).any():
        raise OverflowError(f"a value is out of range for {dtype}")
    return converted
