"""The strings of a model. The card has no text, so its graph has their indices instead."""

import numpy as np
from numpy.typing import ArrayLike

from npu.errors import quoted
from npu.isa.dtypes import Array


def text_of(value: object) -> str:
    if not isinstance(value, str | bytes):
        raise ValueError(f"expected strings, got {type(value).__name__}")
    try:
        return value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        raise ValueError(f"the string {quoted(repr(value))} is not UTF-8") from None


class Vocabulary:
    """It grows as the model is imported. The empty string is always there, with the index zero."""

    def __init__(self) -> None:
        self._indices = {"": 0}

    def indices(self, values: ArrayLike) -> Array:
        """An INT64 array with the shape of `values`, which are `str`, or `bytes` in UTF-8."""
        strings, known = np.asarray(values, object), self._indices
        found = [known.setdefault(text_of(each), len(known)) for each in strings.flat]
        return np.array(found, np.int64).reshape(strings.shape)

    @property
    def strings(self) -> tuple[str, ...]:
        return tuple(self._indices)
