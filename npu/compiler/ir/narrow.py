"""Narrow constants: FP32 tensors whose elements are stored as codes of 2 to 16 bits."""

import numpy as np

from npu.compiler.ir import lazy_ops
from npu.compiler.ir.lazy import Tensor


def narrow_floats(x: Tensor) -> Tensor:
    """The FP32 tensor for one whose type is a BF16, FP8 or FP4 of `ml_dtypes`."""
    return lazy_ops.converted(x, np.dtype(np.float32))
