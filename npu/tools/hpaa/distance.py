"""Error metrics of a tensor against its reference."""

import math
from dataclasses import dataclass

import numpy as np

from npu.isa.dtypes import Array

# Sums are taken in doubles, of this many elements at a time.
_CHUNK = 1 << 16


@dataclass(frozen=True)
class ErrorMetrics:
    """`relative` is in the L2 norm or, for integers, the fraction of elements that differ.

    An infinity that both tensors have is no error. A NaN makes them incomparable, even if both have
    it.
    """

    relative: float = 0.0
    largest: float = 0.0
    mean: float = 0.0
    cosine: float = 1.0

    def worst(self, other: "ErrorMetrics") -> "ErrorMetrics":
        return ErrorMetrics(
            max(self.relative, other.relative),
            max(self.largest, other.largest),
            max(self.mean, other.mean),
            float(np.minimum(self.cosine, other.cosine)),
        )


INCOMPARABLE = ErrorMetrics(math.inf, math.inf, math.inf, math.nan)


def distance(found: Array | None, exact: Array) -> ErrorMetrics:
    """None stands for a tensor that could not be computed."""
    if found is None or found.shape != exact.shape:
        return INCOMPARABLE
    if not exact.size:
        return ErrorMetrics()
    sums, largest = np.zeros(5), 0.0
    found, exact = found.ravel(), exact.ravel()
    for start in range(0, exact.size, _CHUNK):
        a, b = (x[start : start + _CHUNK].astype(np.float64) for x in (found, exact))
        if not (finite := np.isfinite(a) & np.isfinite(b)).all():
            if not np.array_equal(a[~finite], b[~finite]):
                return INCOMPARABLE
            a, b = a[finite], b[finite]
        error = np.abs(a - b)
        sums += [
            error.sum(),
            *(np.einsum("i,i", *x) for x in ((error, error), (a, a), (b, b), (a, b))),
        ]
        largest = max(largest, float(error.max(initial=0)))
    if not largest:
        return ErrorMetrics()
    total, *squares, product = sums.tolist()
    error_norm, found_norm, exact_norm = map(math.sqrt, squares)
    cosine = product / (found_norm * exact_norm or math.inf)
    is_float = exact.dtype.kind == "f"
    relative = error_norm / (exact_norm or 1) if is_float else float(np.mean(found != exact))
    return ErrorMetrics(relative, largest, total / exact.size, min(cosine, 1.0))
