"""Vector code for the functions that `npu.isa.functions` defines.

In FP32, exponentials, logarithms, erf and tanh are polynomials, good to a few units in the last
place. The other transcendental functions, and all in FP64, call the C library lane by lane.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from npu.emulator.jit.llvm.code import Value, llvm_type
from npu.emulator.jit.llvm.conversions import cast, from_fp16_bits, to_fp16_bits
from npu.isa.dtypes import DType

# Coefficients, highest power first.
# (exp(r) - 1 - r) / r^2, for |r| <= ln(2) / 2:
_EXP = (0.00138144691, 0.00836878048, 0.0416683942, 0.166665201, 0.499999934)
# erf(x) / x in powers of x^2, for |x| <= 1:
_ERF = (
    *(7.88912311e-05, -0.000802084248, 0.00518953549, -0.0268544447),
    *(0.112836002, -0.376126271, 1.12837917),
)
# log2(1 - erf(x)), for 1 <= x <= 4:
_LOG2_ERFC = tuple(
    each / math.log(2)
    for each in (
        *(0.000185483888, -0.00293876529, 0.0218021051, -0.103030954),
        *(-0.638232749, -1.12703595, -0.000354686365),
    )
)
# 2^r, for |r| <= 1 / 2:
_EXP2 = (0.00132647273, 0.00967151305, 0.0555073375, 0.240222421, 0.693146978, 1.0)
# (tanh(x) / x - 1) / x^2 in powers of x^2, for |x| <= 0.625:
_TANH = (-0.00571750141, 0.0206510489, -0.0537436625, 0.133314937, -0.33333284)
# (exp(x) - 1) / x, from Taylor's series, for |x| <= 0.7:
_EXPM1 = tuple(1 / math.factorial(n) for n in range(9, 0, -1))
# 2 (atanh(s) / s - 1) / s^2 in powers of s^2, likewise, for |s| <= 0.172:
_ATANH = tuple(2 / n for n in (9, 7, 5, 3))

EXP_VANISHES = -104.0  # Below this, an exponential rounds to zero in FP32.
_SQRT_HALF_BITS = 0x3F3504F3
_LN2_HIGH = 355 / 512  # So few bits that its product with an exponent is exact.
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in an FP32's low bits.


def apply(function: str, dtype: DType, operands: Sequence[Value]) -> Value:
    x = operands[0]
    if function in ("cast", "saturate"):
        return cast(x, dtype)
    if function == "bitcast":
        return _bitcast(x, dtype)
    if x.dtype is DType.FP32 and function in POLYNOMIALS:
        return POLYNOMIALS[function](x)
    if function in _FUNCTIONS:
        return _FUNCTIONS[function](*operands)
    return _c_library(function, operands)


def reduce_lanes(function: str, x: Value) -> Value:
    """Combine all the lanes, and give the result in every one."""
    distance = x.lanes // 2
    while distance:
        x = _FUNCTIONS[function](x, x.shuffled([lane ^ distance for lane in range(x.lanes)]))
        distance //= 2
    return x.shuffled([0] * x.lanes)


def _bitcast(x: Value, dtype: DType) -> Value:
    if dtype is DType.FP16:
        return from_fp16_bits(x.converted("bitcast", DType.UINT16))
    narrows = dtype.size_bytes < x.dtype.size_bytes
    return (to_fp16_bits(x) if narrows else x).converted("bitcast", dtype)


def _c_library(function: str, operands: Sequence[Value]) -> Value:
    result = operands[0]
    name = function + ("f" if result.dtype is DType.FP32 else "")
    for lane in range(result.lanes):
        scalars = [each.lane(lane) for each in operands]
        raw = result.code.call(name, llvm_type(result.dtype), *(each.raw for each in scalars))
        result = result.with_lane(lane, scalars[0].holding(raw))
    return result


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.matching(coefficients[0])
    for coefficient in coefficients[1:]:
        result = result.multiply_add(x, coefficient)
    return result


def _exp(x: Value) -> Value:
    """exp(x) = 2^n exp(r), where x = n ln(2) + r."""
    # Results that underflow are slow to compute on many CPUs, and masks ask for a lot of them.
    vanishes = x < EXP_VANISHES
    x = x.matching(0.0).where(vanishes, x.matching(89.0).where(x > 89.0, x))
    rounded = x.multiply_add(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.multiply_add(_LN2_HIGH - math.log(2), n.multiply_add(-_LN2_HIGH, x))
    result = _polynomial(r, (*_EXP, 1.0, 1.0))
    if x.code.target.lanes == 16 <= x.lanes:
        return x.matching(0.0).where(vanishes, _scaled(result, n))
    # 2^n may not fit an FP32 though the result does, so it comes in two halves.
    exponent = (rounded.converted("bitcast", DType.INT32) << 10) >> 10
    for half in (exponent >> 1, exponent - (exponent >> 1)):
        result = result * ((half + 127) << 23).converted("bitcast", DType.FP32)
    return x.matching(0.0).where(vanishes, result)


def _scaled(x: Value, n: Value) -> Value:
    """x 2^n, by the instruction of AVX-512, which alone has sixteen lanes."""
    if x.lanes > 16:
        low, high = map(_scaled, x.halves(), n.halves())
        return low.shuffled(range(x.lanes), high)
    code = x.code
    all_lanes, usual_rounding = code.constant(-1, DType.INT16), code.constant(4, DType.INT32)
    operands = (each.raw for each in (x, n, x, all_lanes, usual_rounding))
    return x.holding(code.call("llvm.x86.avx512.mask.scalef.ps.512", x.raw.type, *operands))


def _expm1(x: Value) -> Value:
    return (x * _polynomial(x, _EXPM1)).where(x.intrinsic("fabs") < 0.7, _exp(x) - 1.0)


def _log(x: Value) -> Value:
    """log(2^n (1 + f)) = n ln(2) + 2 atanh(s), where s = f / (2 + f), so that 2 s = f - s f."""
    subnormal = x < 2.0**-126
    bits = (x * 2.0**24).where(subnormal, x).converted("bitcast", DType.INT32)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    f = (bits - (exponent << 23)).converted("bitcast", DType.FP32) - 1.0
    n = cast((exponent - 24).where(subnormal, exponent), DType.FP32)
    s = f / (f + 2.0)
    near = f - s * (f - s * s * _polynomial(s * s, _ATANH))
    result = n.multiply_add(_LN2_HIGH, n.multiply_add(math.log(2) - _LN2_HIGH, near))
    undefined = x.matching(-math.inf).where(x.equals(0.0), math.nan)
    return result.where(x < math.inf, x).where(x > 0.0, undefined)


def _log1p(x: Value) -> Value:
    """The logarithm of the rounded sum, and to first order of what rounding took from it."""
    total = x + 1.0
    lost = ((x - (total - 1.0)) / total).where((total > 0.0) & (total < math.inf), 0.0)
    return x.where(total.equals(1.0), _log(total) + lost)


def _erf(x: Value) -> Value:
    size = x.intrinsic("fabs")
    power = _polynomial(size.where(size < 4.0, 4.0), _LOG2_ERFC)
    rounded = power + _ROUNDER
    fraction = _polynomial(power - (rounded - _ROUNDER), _EXP2).converted("bitcast", DType.INT32)
    exponent = rounded.converted("bitcast", DType.INT32) << 23
    tail = (fraction + exponent).converted("bitcast", DType.FP32)
    far = (x.matching(1.0) - tail).intrinsic("copysign", x)
    return far.where(size > 1.0, x * _polynomial(x * x, _ERF))


def _tanh(x: Value) -> Value:
    size = x.intrinsic("fabs")
    far = x.matching(1.0) - x.matching(2.0) / (_exp(size + size) + 1.0)
    near = x * _polynomial(x * x, (*_TANH, 1.0))
    return far.intrinsic("copysign", x).where(size > 0.625, near)


def _traps(divisor: Value) -> Value:
    """Where a CPU may trap: on zero, and on -1 under the lowest signed integer."""
    return divisor.equals(0) | divisor.equals(-1 if divisor.dtype.kind == "i" else 0)


def _divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return a / b
    return (a * b).where(_traps(b), a / b.where(~_traps(b), 1))


def _remainder(a: Value, b: Value) -> Value:
    return a % (b if a.dtype.kind == "f" else b.where(~_traps(b), 1))


def _shift(function: Callable[[Value, Value | int], Value], x: Value, distance: Value) -> Value:
    """LLVM leaves a shift by the type's width or more undefined, so that takes two."""
    last = 8 * x.dtype.size_bytes - 1
    inside = (distance >= 0) & (distance <= last)
    shifted = function(x, distance.where(inside, last))
    return shifted.where(inside, function(shifted, 1))


def _log_add_exp(a: Value, b: Value) -> Value:
    # Equal infinities have no difference.
    gap = (a - b).intrinsic("fabs").where(~a.equals(b), 0.0)
    return a.where(a > b, b) + apply("log1p", a.dtype, [apply("exp", a.dtype, [-gap])])


def _keep_if(a: Value, b: Value, condition: Value) -> Value:
    """`a` where the condition holds and else `b`, but NaN if either is."""
    chosen = a.where(condition, b)
    return chosen.where(a.equals(a), a) if a.dtype.kind == "f" else chosen


POLYNOMIALS = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "erf": _erf,
    "tanh": _tanh,
}
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": _remainder,
    "max": lambda a, b: _keep_if(a, b, a > b),
    "min": lambda a, b: _keep_if(a, b, a < b),
    "neg": operator.neg,
    "abs": lambda x: x.intrinsic("fabs") if x.dtype.kind == "f" else (-x).where(x < 0, x),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round": lambda x: x.intrinsic("rint"),
    "eq": Value.equals,
    "lt": operator.lt,
    "le": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": partial(_shift, operator.lshift),
    "shr": partial(_shift, operator.rshift),
    "logaddexp": _log_add_exp,
    "select": lambda condition, a, b: a.where(condition, b),
}
