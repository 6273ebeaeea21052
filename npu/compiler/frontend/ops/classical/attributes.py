"""Reads the lists in which these operators keep their parameters, and checks their lengths."""

import numpy as np
import onnx

from npu.compiler.frontend.context import Context
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dtypes import Array, DType


def integers(b: Context, name: str, count: int | None = None) -> Array:
    """As INT64. An absent attribute is an empty list."""
    return _numbers(b, name, count, "iu", "integers").astype(np.int64)


def floats(b: Context, name: str, count: int | None = None) -> Array:
    """As FP64. Newer opsets may give them as a tensor, named with the suffix `_as_tensor`."""
    if b.attribute(f"{name}_as_tensor") is not None:
        if b.attribute(name):
            raise ValueError(f"it has both {name} and {name}_as_tensor; give one of them")
        name = f"{name}_as_tensor"
    return _numbers(b, name, count, "iuf", "numbers").astype(np.float64)


def _numbers(b: Context, name: str, count: int | None, kinds: str, what: str) -> Array:
    given = b.attribute(name, [])
    values = b.import_tensor(given).data if isinstance(given, onnx.TensorProto) else np.array(given)
    if values is None or (values.size and values.dtype.kind not in kinds):
        raise ValueError(f"{name} must be a list of {what}")
    check_length(name, values.size, count)
    return values.ravel()


def check_length(name: str, length: int, count: int | None) -> None:
    if count is not None and length != count:
        raise ValueError(f"{name} must have {count} values, not {length}")


def check_range(name: str, values: Array, count: int) -> None:
    if (wrong := values[(values < 0) | (values >= count)]).size:
        raise ValueError(f"{name} has {wrong[0]}, but must be at least 0 and below {count}")


def matrix(b: Context, name: str, rows: int) -> Array:
    values = floats(b, name)
    if rows < 1 or not values.size or values.size % rows:
        raise ValueError(f"the {values.size} values of {name} do not make {rows} rows")
    return values.reshape(rows, -1)


def as_rows(b: Context, x: Node) -> Node:
    """(rows, features). A vector is one row."""
    if x.rank not in (1, 2):
        raise ValueError(f"its input must be [rows,features] or [features], not {x.type}")
    return b.with_rank(x, 2)


def float_rows(b: Context, x: Node, features: int) -> Node:
    """The input of a linear model or an SVM, which computes in FP32 whatever it is given."""
    x = as_rows(b, x)
    if dims.differ(x.shape[1], features):
        raise ValueError(f"it takes {features} features, but its input is {x.type}")
    return b.cast(b.reshape(x, (x.shape[0], features)), DType.FP32)
