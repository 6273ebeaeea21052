"""The GEMM's inner product: a word of a row, times a word of each of many columns.

A word is 32 bits: one FP32 value, or a quad of bytes. All sums of bytes are exact, which rules out
x86's pmaddubsw: it saturates.
"""

from npu.emulator.jit.llvm.code import Value, llvm_type
from npu.emulator.jit.llvm.target import Target
from npu.isa.dtypes import DType

WORD_BYTES = 4
SIGN_BIT = 0x80

_PAIR_INSTRUCTIONS = (
    ("sse2", 4, "llvm.x86.sse2.pmadd.wd"),
    ("avx2", 8, "llvm.x86.avx2.pmadd.wd"),
    ("avx512bw", 16, "llvm.x86.avx512.pmaddw.d.512"),
)


def has_vnni(target: Target) -> bool:
    return {16: "avx512vnni", 8: "avxvnni"}.get(target.lanes) in target.features


def flips_rows(target: Target, row_type: DType, panel_type: DType) -> bool:
    """VNNI takes one signed and one unsigned operand, and NEON's dot products two that are alike.

    Rows of the wrong kind change sides: dot(row, col) = dot(row ^ 0x80, col) - dot(0x80, col)
    """
    if panel_type.kind == "f":
        return False
    return has_vnni(target) if row_type is panel_type else "dotprod" in target.features


def add_products(
    sums: Value, row: Value, row_type: DType, columns: Value, panel_type: DType
) -> Value:
    """The types are those of the elements in the words. The columns' decides if rows may flip."""
    code = sums.code
    if panel_type.kind == "f":
        return row.multiply_add(columns, sums)
    if has_vnni(code.target):
        unsigned, signed = (row, columns) if panel_type is DType.INT8 else (columns, row)
        name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.lanes}"
        return sums.holding(code.call(name, sums.raw.type, sums.raw, unsigned.raw, signed.raw))
    if "dotprod" in code.target.features:
        name = f"llvm.aarch64.neon.{'s' if panel_type is DType.INT8 else 'u'}dot.v4i32.v16i8"
        quads = (code.builder.bitcast(x.raw, llvm_type(panel_type, 16)) for x in (columns, row))
        return sums.holding(code.call(name, sums.raw.type, sums.raw, *quads))
    for a, b in zip(_widened(row, row_type), _widened(columns, panel_type), strict=True):
        sums += _pair_sums(a, b)
    return sums


def _widened(quads: Value, dtype: DType) -> tuple[Value, Value]:
    """The even bytes and the odd ones, in 16 bits each."""
    code, lanes = quads.code, 2 * quads.lanes
    wide = DType.INT16 if dtype is DType.INT8 else DType.UINT16
    pairs = Value(code, code.builder.bitcast(quads.raw, llvm_type(wide, lanes)), wide, lanes)
    return (pairs << 8) >> 8, pairs >> 8


def _pair_sums(a: Value, b: Value) -> Value:
    """The products of 16-bit lanes, added two by two."""
    code, lanes = a.code, a.lanes // 2
    for feature, width, name in _PAIR_INSTRUCTIONS:
        if width == lanes and feature in code.target.features:
            raw = code.call(name, llvm_type(DType.INT32, lanes), a.raw, b.raw)
            return Value(code, raw, DType.INT32, lanes)
    products = a.converted("sext", DType.INT32) * b.converted("sext", DType.INT32)
    return products.shuffled(range(0, a.lanes, 2)) + products.shuffled(range(1, a.lanes, 2))
