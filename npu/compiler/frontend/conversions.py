"""Conversions to the emulated number types, and to and from their bits, as primitives.

Each is a chain of elementwise steps, so the card does it, fused with its neighbours.
"""

import math
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.element_types import ElementType, EmulatedType
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import DType

ROUND_MODES = ("up", "down", "nearest")  # To FP8E8M0, whose values are the powers of two.

_FP32_MANTISSA_BITS, _FP32_LEAST_NORMAL = 23, 2.0**-126
_LEAST_POWER, _LARGEST_POWER = 2.0**-127, 2.0**127
_BITS_OF = {DType.FP32: DType.UINT32, DType.FP64: DType.UINT64}


class _Format(NamedTuple):
    """A signed float's layout. The codes are None if it has no such value."""

    mantissa_bits: int
    least_normal: float
    largest: float
    sign_bit: int
    nan_code: int | None
    infinity_code: int | None

    @property
    def has_negative_zero(self) -> bool:
        return self.nan_code != self.sign_bit


@cache
def _format(kind: EmulatedType) -> _Format:
    info = ml_dtypes.finfo(kind.numpy)
    specials = np.array([np.nan, np.inf], np.float32).astype(kind.numpy)
    nan, infinity = specials.view(kind.stored.numpy).tolist()
    return _Format(
        info.nmant,
        float(info.smallest_normal),
        float(info.max),
        1 << kind.bits - 1,
        nan if math.isnan(specials[0]) else None,
        infinity if math.isinf(specials[1]) else None,
    )


def converted(
    b: Builder, x: Node, to: ElementType, saturate: bool = True, round_mode: str = "up"
) -> Node:
    """The nearest values of that type, in its registers. The options are those of ONNX's Cast."""
    if isinstance(to, DType):
        return b.cast(b.cast(x, to), to.in_registers)
    if to is EmulatedType.FP16:
        return converted(b, x, DType.FP16)
    if to is EmulatedType.STRING:
        raise ValueError("a cast between strings and numbers is not supported")
    if to.in_registers.kind != "f":
        whole = b.cast(b.apply("round", x), DType.INT64) if x.dtype.kind == "f" else x
        return from_bits(b, b.cast(whole, DType.UINT8), to)  # It wraps, as wider integers do.
    if x.dtype is not DType.FP32:  # Through FP32, it would be rounded twice.
        x = b.cast(x, DType.FP64)
    if to is EmulatedType.FP8E8M0:
        return b.cast(_rounded_to_power(b, x, saturate, round_mode), DType.FP32)
    return b.cast(_rounded(b, x, _format(to), saturate and not to.has_arithmetic), DType.FP32)


def _rounded(b: Builder, x: Node, to: _Format, saturate: bool) -> Node:
    """To a multiple of the format's spacing at `x`, with ties to even."""
    power = _clipped(b, _power_below(b, x), to.least_normal, _LARGEST_POWER)
    per_power = 2.0**to.mantissa_bits
    # In this order, no step is subnormal unless the result is.
    y = b.mul(b.div(b.apply("round", b.mul(b.div(x, power), per_power)), per_power), power)
    if to.nan_code is None:  # FP4 has only numbers. ml_dtypes and ONNX's tests make a NaN zero.
        return b.apply("select", b.apply("eq", x, x), _clipped(b, y, -to.largest, to.largest), -0.0)
    if saturate:
        y = _clipped(b, y, -to.largest, to.largest)
    else:
        beyond = math.nan if to.infinity_code is None else b.mul(y, math.inf)
        y = b.apply("select", b.apply("lt", to.largest, b.apply("abs", y)), beyond, y)
    return y if to.has_negative_zero else b.apply("select", b.apply("eq", y, 0), 0, y)


def _rounded_to_power(b: Builder, x: Node, saturate: bool, round_mode: str) -> Node:
    """As in ONNX's reference, the sign is dropped, zero is the least power and infinity is NaN."""
    size = b.apply("max", b.apply("abs", b.cast(x, DType.FP64)), _LEAST_POWER)
    power = _power_below(b, size)
    if round_mode != "down":
        is_near = round_mode == "nearest"
        rises = b.apply("le", b.mul(power, 1.5), size) if is_near else b.apply("lt", power, size)
        power = b.apply("select", rises, b.mul(power, 2), power)
    fits = b.apply("lt", size, math.inf) if saturate else b.apply("le", power, _LARGEST_POWER)
    return b.apply("select", fits, b.apply("min", power, _LARGEST_POWER), math.nan)


def _power_below(b: Builder, x: Node) -> Node:
    """The largest power of two that is at most `|x|`, or zero for a subnormal."""
    bits = _BITS_OF[x.dtype]
    exponent_mask = b.constant(np.array(np.inf, x.dtype.numpy).view(bits.numpy), bits)
    return b.bitcast(b.apply("and", b.bitcast(x, bits), exponent_mask), x.dtype)


def _clipped(b: Builder, x: Node, low: float, high: float) -> Node:
    return b.apply("min", b.apply("max", x, low), high)


def saturated(b: Builder, whole: Node, to: EmulatedType) -> Node:
    """Floats that are whole numbers, as the nearest of a narrow integer type."""
    limits = ml_dtypes.iinfo(to.numpy)
    return b.cast(_clipped(b, whole, int(limits.min), int(limits.max)), to.in_registers)


def to_bits(b: Builder, x: Node, kind: EmulatedType) -> Node:
    """From `kind.in_registers` to `kind.stored`. Results of arithmetic are rounded first."""
    if kind in (EmulatedType.FP16, EmulatedType.STRING):
        return b.cast(x, kind.stored)
    if kind.in_registers.kind != "f":
        return b.apply("and", b.cast(x, DType.UINT8), 2**kind.bits - 1)
    if kind is EmulatedType.BF16:
        return b.cast(_high_bits(b, converted(b, x, kind), 16), DType.UINT16)
    if kind is EmulatedType.FP8E8M0:
        return b.cast(_high_bits(b, x, _FP32_MANTISSA_BITS), DType.UINT8)
    own = _format(kind)
    # This gives the two formats one exponent bias, and so lines up their subnormals too.
    size = b.mul(b.apply("abs", x), _FP32_LEAST_NORMAL / own.least_normal)
    code = _high_bits(b, size, _FP32_MANTISSA_BITS - own.mantissa_bits)
    if own.infinity_code is not None:
        code = b.apply("min", code, own.infinity_code)
    code = b.apply("or", code, b.mul(_high_bits(b, x, 31), own.sign_bit))
    if own.nan_code is not None:
        code = b.apply("select", b.apply("eq", x, x), code, own.nan_code)
    return b.cast(code, DType.UINT8)


def from_bits(b: Builder, bits: Node, kind: EmulatedType) -> Node:
    """The inverse of `to_bits`. Bits of a byte that the type does not use are ignored."""
    if kind in (EmulatedType.FP16, EmulatedType.STRING):
        return b.cast(bits, kind.in_registers)
    if kind.in_registers.kind != "f":
        low = b.cast(b.apply("and", bits, 2**kind.bits - 1), kind.in_registers)
        sign_bit = 1 << kind.bits - 1
        return b.sub(b.apply("xor", low, sign_bit), sign_bit) if low.dtype.kind == "i" else low
    code = b.cast(bits, DType.UINT32)
    if kind is EmulatedType.BF16:
        return _with_high_bits(b, code, 16)
    if kind is EmulatedType.FP8E8M0:
        power = b.apply("max", _with_high_bits(b, code, _FP32_MANTISSA_BITS), _LEAST_POWER)
        return b.apply("select", b.apply("eq", code, 0xFF), math.nan, power)
    own = _format(kind)
    unsigned = b.apply("and", code, own.sign_bit - 1)
    size = _with_high_bits(b, unsigned, _FP32_MANTISSA_BITS - own.mantissa_bits)
    size = b.mul(size, own.least_normal / _FP32_LEAST_NORMAL)
    is_nan = b.apply("lt", own.largest, size)
    if not own.has_negative_zero:
        is_nan = b.apply("eq", code, own.sign_bit)
    size = b.apply("select", is_nan, math.nan, size)
    if own.infinity_code is not None:
        size = b.apply("select", b.apply("eq", unsigned, own.infinity_code), math.inf, size)
    is_positive = b.apply("eq", b.apply("and", code, own.sign_bit), 0)
    return b.apply("select", is_positive, size, b.apply("neg", size))


def _high_bits(b: Builder, x: Node, dropped: int) -> Node:
    return b.apply("shr", b.bitcast(x, DType.UINT32), dropped)


def _with_high_bits(b: Builder, code: Node, shift: int) -> Node:
    return b.bitcast(b.apply("shl", code, shift), DType.FP32)
