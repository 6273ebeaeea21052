"""Floats as integer keys in the same order, and the search for a value in a constant list.

A key is the float's magnitude bits, with its sign. So both zeros are one key, the float before
another has the key before it, and NaN can be given a place beyond either infinity.
"""

import numpy as np

from npu.compiler.frontend.common.indices import rows_at
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import Array, DType

_KEY_TYPES = {DType.FP32: DType.INT32, DType.FP64: DType.INT64}
# Up to this length, one fused comparison with the whole list beats a binary search.
_MAX_SCANNED = 64


def nan_key(dtype: DType) -> int:
    """One more than the key of infinity."""
    return int(np.array(np.inf, dtype.numpy).view(_KEY_TYPES[dtype].numpy)) + 1


def constant_keys(values: Array) -> Array:
    """The keys of an array of floats."""
    dtype = DType.of(values)
    magnitudes = np.abs(values).view(_KEY_TYPES[dtype].numpy)
    return np.where(np.isnan(values), nan_key(dtype), np.where(values < 0, -magnitudes, magnitudes))


def keys_of(b: Builder, x: Node, nan_first: bool = False) -> Node:
    """The keys of a tensor of floats. NaN comes after all numbers or, with `nan_first`, before."""
    bits, nan = b.bitcast(x, _KEY_TYPES[x.dtype]), nan_key(x.dtype)
    magnitudes = b.apply("and", bits, np.iinfo(bits.dtype.numpy).max)
    signed = b.apply("select", b.apply("lt", bits, 0), b.apply("neg", magnitudes), magnitudes)
    return b.apply("select", b.apply("lt", magnitudes, nan), signed, -nan if nan_first else nan)


def positions_in(b: Builder, x: Node, listed: Array) -> Node:
    """Where each element of `x` first is in `listed`, or that list's length. NaN matches NaN."""
    if x.dtype.kind == "f":
        x, listed = keys_of(b, x), constant_keys(listed)
    absent = b.constant(len(listed), DType.INT32)
    keys, firsts = np.unique(listed, return_index=True)
    if not len(keys):
        return b.broadcast(absent, x.shape)
    table, positions = b.constant(keys, x.dtype), b.constant(firsts, DType.INT32)
    if len(keys) <= _MAX_SCANNED:
        matches = b.apply("eq", b.reshape(x, (*x.shape, 1)), table)
        found = b.reduce("min", b.apply("select", matches, positions, absent), [x.rank])
        return b.reshape(found, x.shape)
    # A binary search without branches, for the last key that is not above the element.
    start, length = b.constant(0, DType.INT32), len(keys)
    while half := length // 2:
        middle = b.add(start, half)
        start = b.apply("select", b.apply("le", rows_at(b, table, middle), x), middle, start)
        length -= half
    is_found = b.apply("eq", rows_at(b, table, start), x)
    return b.apply("select", is_found, rows_at(b, positions, start), absent)
