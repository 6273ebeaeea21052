"""Conversions between element types, for generated code."""

import numpy as np

from npu.emulator.jit.llvm.code import Value, llvm_type, type_suffix
from npu.isa.dtypes import DType

_INFINITY = 0x7C00  # In FP16.
_EXPONENT_BIAS_GAP = 127 - 15


def cast(x: Value, dtype: DType) -> Value:
    """The VME's `cast`. A value cast to FP16 is rounded, and stays FP32 in its register."""
    if dtype is DType.FP16:
        return from_fp16_bits(to_fp16_bits(cast(x, DType.FP32)))
    if dtype is x.dtype:
        return x
    if dtype is DType.BOOL:
        return ~x.equals(0)
    widens = x.dtype is DType.BOOL or dtype.size_bytes > x.dtype.size_bytes
    if x.dtype.kind == dtype.kind == "f":
        return x.converted("fpext" if widens else "fptrunc", dtype)
    if dtype.kind == "f":
        return x.converted("sitofp" if x.dtype.kind == "i" else "uitofp", dtype)
    if x.dtype.kind == "f" and dtype.size_bytes <= 2:
        # Quantisation is all such casts, and LLVM saturates a vector one lane at a time.
        limits = np.iinfo(dtype.numpy)
        if limits.min:  # Otherwise the next comparison makes NaN zero.
            x = x.where(x.equals(x), 0)
        x = x.where(x > limits.min, limits.min)
        x = x.where(x < limits.max, limits.max)
        return x.converted("fptosi", DType.INT32).converted("trunc", dtype)
    if x.dtype.kind == "f":
        types = f"{type_suffix(dtype, x.lanes)}.{type_suffix(x.dtype, x.lanes)}"
        name = f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat.{types}"
        return x.holding(x.code.call(name, llvm_type(dtype, x.lanes), x.raw), dtype)
    if widens:
        return x.converted("sext" if x.dtype.kind == "i" else "zext", dtype)
    return x.converted("trunc", dtype)


# Without F16C, LLVM would call a compiler's support library that the process may not have, so
# these two do the work in integer arithmetic there.


def from_fp16_bits(bits: Value) -> Value:
    if bits.code.target.converts_fp16:
        return bits.converted("bitcast", DType.FP16).converted("fpext", DType.FP32)
    wide = bits.converted("zext", DType.UINT32)
    magnitude = wide & 0x7FFF
    finite = _as_bits(_as_float(magnitude << 13) * 2.0**_EXPONENT_BIAS_GAP)
    result = finite.where(magnitude < _INFINITY, (magnitude << 13) | 0x7F800000)
    return _as_float(result | ((wide & 0x8000) << 16))


def to_fp16_bits(x: Value) -> Value:
    if x.code.target.converts_fp16:
        return x.converted("fptrunc", DType.FP16).converted("bitcast", DType.UINT16)
    size = x.intrinsic("fabs")
    bits = _as_bits(size)
    to_even = ((bits >> 13) & 1) + 0xFFF
    normal = (bits + to_even - (_EXPONENT_BIAS_GAP << 23)) >> 13
    # Beside one half, the last place of an FP32 is that of FP16's subnormals.
    subnormal = _as_bits(size + 0.5) & 0x7FF
    result = subnormal.where(size < 2.0**-14, normal.where(size < 2.0**16, _INFINITY))
    result = result.where(x.equals(x), _INFINITY | 0x200)
    return (result | ((_as_bits(x) >> 16) & 0x8000)).converted("trunc", DType.UINT16)


def _as_bits(x: Value) -> Value:
    return x.converted("bitcast", DType.UINT32)


def _as_float(bits: Value) -> Value:
    return bits.converted("bitcast", DType.FP32)
