"""Prepares FP32 rows for `narrow_matmul`: a *record* for each row and each word of the depth.

A record has the block's values, with zeros where the depth has none, and then two FP32 numbers:
the step of its values if they are quantised, and their sum with its sign changed. A constant zero
point is a factor of that sum, as is the 128 that `ByteProducts` may add to each code.

Operands: the rows, the records. Parameters: the count of rows, the bytes from one to the next, the
depth, the lead, the count of words.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from npu.emulator.jit.dispatcher import DECLINED
from npu.emulator.jit.kernels.dot_products import SIGN_BIT, has_vnni
from npu.emulator.jit.llvm.code import Code, Value
from npu.emulator.jit.llvm.conversions import cast
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import Pointer, words
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.isa.dtypes import DType
from npu.isa.encodings import ROW_STEPS, Encoding

# With more rows of floats, it is quicker to widen a panel once and use the plain GEMM.
FEW_ROWS = 12
# A sum of larger values times bare codes could overflow where the true product does not.
_LARGEST = 2.0**100
# Beside this, the last place of an FP32 is one.
_ROUNDER = 1.5 * 2**23


def values_bytes(encoding: Encoding) -> int:
    return encoding.depth * (1 if encoding.quantises_rows else DType.FP32.size_bytes)


def record_bytes(encoding: Encoding) -> int:
    return values_bytes(encoding) + 2 * DType.FP32.size_bytes


def place_value(encoding: Encoding, depth: int) -> int:
    """The power of two by which a float is divided, for a code that is masked and not shifted.

    The highest code of a lane is shifted, since it would be taken for a negative number.
    """
    kind = encoding.codes
    shift = encoding.shifts[depth % len(encoding.shifts)]
    return shift if kind.is_small_integer and shift + kind.bits < 32 else 0


@cached_kernel
def narrow_rows_kernel(target: Target, encoding: Encoding) -> MachineCode:
    """Unless it quantises them, it declines many rows, and values that are huge or NaN."""
    code = Code(target, "narrow_rows", 3)
    addresses, parameters = map(words, code.arguments[:2])
    source, records = (Pointer.to(DType.UINT8, each) for each in addresses.first(2))
    rows, row_bytes, depth, lead, count = parameters.first(5)
    if not encoding.quantises_rows:
        with code.when(rows > FEW_ROWS):
            code.return_early(DECLINED)
    is_flipped = encoding.quantises_rows and encoding.codes.bits == 8 and has_vnni(target)
    zero = SIGN_BIT if is_flipped else encoding.zero
    padded = Pointer.to(DType.FP32, code.local_words(encoding.depth // 2))
    with code.count(rows) as row, code.count(count) as word:
        first = word * encoding.depth - lead
        block = replace(source + row * row_bytes, dtype=DType.FP32) + first
        is_ragged = (first < 0) | (first + encoding.depth > depth)
        with code.when(is_ragged), code.count(encoding.depth) as k:
            padded[k] = code.constant(0, DType.FP32)
            with code.when((first + k >= 0) & (first + k < depth)):
                padded[k] = block[k]
        block = Pointer.to(DType.FP32, padded.address.where(is_ragged, block.address))
        values = [(block + k).load(target.lanes) for k in range(0, encoding.depth, target.lanes)]
        record = records + (row * count + word) * record_bytes(encoding)
        write = _write_quantised if encoding.quantises_rows else _write_floats
        step, total = write(encoding, values, record)
        numbers = replace(record + values_bytes(encoding), dtype=DType.FP32)
        numbers[0], numbers[1] = step, total * -(1 if encoding.zeros else zero)
    return code.finish(0)


def _write_floats(encoding: Encoding, values: list[Value], record: Pointer) -> tuple[Value, Value]:
    code, lanes = record.code, values[0].lanes
    is_usable = reduce(Value.__and__, [each.intrinsic("fabs") < _LARGEST for each in values])
    with code.when(~is_usable.in_all_lanes()):
        code.return_early(DECLINED)
    for start, each in zip(range(0, encoding.depth, lanes), values, strict=True):
        factors = [2.0 ** -place_value(encoding, k) for k in range(start, start + lanes)]
        replace(record, dtype=DType.FP32)[start] = each * code.constant(factors, DType.FP32, lanes)
    return code.constant(1, DType.FP32), _across(Value.__add__, values)


def _write_quantised(
    encoding: Encoding, values: list[Value], record: Pointer
) -> tuple[Value, Value]:
    """As `npu.isa.encodings.quantised_rows`. Only the sum is NaN for a block that is not finite."""
    lanes = values[0].lanes
    peak = _across(lambda a, b: a.where(a > b, b), [each.intrinsic("fabs") for each in values])
    step = peak / ROW_STEPS
    divisor = step.where(step > 0, 1).splat(lanes)
    whole = [each / divisor + _ROUNDER - _ROUNDER for each in values]
    codes = [cast(each, DType.INT8) for each in whole]
    for start, each in zip(range(0, encoding.depth, lanes), codes, strict=True):
        replace(record, dtype=DType.INT8)[start] = each
    return step, _across(Value.__add__, whole)


def _across(function: Callable[[Value, Value], Value], vectors: list[Value]) -> Value:
    result = reduce(function, vectors)
    while result.lanes > 1:
        result = function(*result.halves())
    return result.lane(0)
