"""The GEMM's inner product: a word of a row, times a word of each of many columns.

A word is 32 bits: one FP32 value, or a quad of bytes. All sums of bytes are exact, which rules out
x86's pmaddubsw: it saturates. A CPU without dot products of bytes multiplies pairs of INT16.
"""

from collections.abc import Sequence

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
_BYTE_PAIR_INSTRUCTIONS = (
    ("ssse3", 4, "llvm.x86.ssse3.pmadd.ub.sw.128"),
    ("avx2", 8, "llvm.x86.avx2.pmadd.ub.sw"),
    ("avx512bw", 16, "llvm.x86.avx512.pmaddubs.w.512"),
)
_SIGN_INSTRUCTIONS = (
    ("ssse3", 4, "llvm.x86.ssse3.psign.b.128"),
    ("avx2", 8, "llvm.x86.avx2.psign.b"),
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


def widens_bytes(target: Target, panel_type: DType) -> bool:
    """Whether each quad becomes two words, of two INT16 each. The rows must be given so."""
    return panel_type.kind != "f" and not (has_vnni(target) or "dotprod" in target.features)


def add_products(sums: Value, row: Value, columns: Value, panel_type: DType) -> Value:
    """The rows have been flipped or widened if need be, and the columns widened."""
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
    return sums + _pair_sums(_as_lanes(row, DType.INT16), _as_lanes(columns, DType.INT16))


class SmallProducts:
    """Adds to INT32 sums up to eight products of quads: signed bytes by unsigned codes below 16.

    So few and so small, they can be summed in 16 bits, and pmaddubsw cannot saturate.
    """

    def __init__(self, sums: Value) -> None:
        self._sums = sums
        self._pairs: Value | None = None

    def add(self, row: Value, columns: Value) -> None:
        target = row.code.target
        if widens_bytes(target, DType.INT8):
            pairs = _byte_pair_sums(columns, row)
            self._pairs = self._pairs + pairs if self._pairs else pairs
        else:
            kind = DType.UINT8 if has_vnni(target) else DType.INT8
            self._sums = add_products(self._sums, row, columns, kind)

    def total(self) -> Value:
        pairs = self._pairs
        return self._sums + _pair_sums(pairs, pairs.matching(1)) if pairs else self._sums


class ByteProducts:
    """As `SmallProducts`, for signed codes and rows above -128. With VNNI, codes get 128 more."""

    def __init__(self, sums: Value) -> None:
        self._sums = sums

    def add(self, row: Value, columns: Value) -> None:
        target = row.code.target
        if has_vnni(target):
            flipped = columns ^ int.from_bytes([SIGN_BIT] * WORD_BYTES)
            self._sums = add_products(self._sums, row, flipped, DType.UINT8)
        elif widens_bytes(target, DType.INT8):
            # With the codes' signs moved to the rows, pmaddubsw cannot saturate.
            codes, values = (_as_lanes(each, DType.INT8) for each in (columns, row))
            moved = (_as_lanes(_with_sign_of(x, codes), DType.INT32) for x in (codes, values))
            pairs = _byte_pair_sums(*moved)
            self._sums += _pair_sums(pairs, pairs.matching(1))
        else:
            self._sums = add_products(self._sums, row, columns, DType.INT8)

    def total(self) -> Value:
        return self._sums


def _with_sign_of(x: Value, signs: Value) -> Value:
    """The bytes of `x`, negated where `signs` is negative. They may be zero where that is."""
    if name := _instruction(_SIGN_INSTRUCTIONS, x.code.target, x.lanes // WORD_BYTES):
        return x.holding(x.code.call(name, x.raw.type, x.raw, signs.raw))
    return (-x).where(signs < 0, x)


def _instruction(choices: Sequence[tuple[str, int, str]], target: Target, lanes: int) -> str | None:
    usable = (name for need, width, name in choices if width == lanes and need in target.features)
    return next(usable, None)


def _byte_pair_sums(unsigned: Value, signed: Value) -> Value:
    """The products of the bytes of two vectors of words, added two by two in 16 bits."""
    code, lanes = signed.code, signed.lanes
    if name := _instruction(_BYTE_PAIR_INSTRUCTIONS, code.target, lanes):
        octets = (_as_lanes(each, DType.INT8).raw for each in (unsigned, signed))
        raw = code.call(name, llvm_type(DType.INT16, 2 * lanes), *octets)
        return Value(code, raw, DType.INT16, 2 * lanes)
    a, b = _as_lanes(unsigned, DType.INT16), _as_lanes(signed, DType.INT16)
    return (a & 0xFF) * (b << 8 >> 8) + (a >> 8 & 0xFF) * (b >> 8)


def in_pairs(quads: Value, dtype: DType, part: int) -> Value:
    """The first two bytes of each quad, or the last two, as a word of two INT16."""
    octets = _as_lanes(quads, dtype)
    # Each goes to the upper byte of its lane, from where a shift extends it.
    order = [lane // 4 * 4 + 2 * part + lane % 4 // 2 for lane in range(octets.lanes)]
    wide = _as_lanes(octets.shuffled(order), DType.INT16 if dtype is DType.INT8 else DType.UINT16)
    return _as_lanes(wide >> 8, DType.INT32)


def _as_lanes(x: Value, dtype: DType) -> Value:
    lanes = x.lanes * x.dtype.size_bytes // dtype.size_bytes
    return Value(x.code, x.code.builder.bitcast(x.raw, llvm_type(dtype, lanes)), dtype, lanes)


def _pair_sums(a: Value, b: Value) -> Value:
    """The products of 16-bit lanes, added two by two."""
    code, lanes = a.code, a.lanes // 2
    if name := _instruction(_PAIR_INSTRUCTIONS, code.target, lanes):
        raw = code.call(name, llvm_type(DType.INT32, lanes), a.raw, b.raw)
        return Value(code, raw, DType.INT32, lanes)
    products = a.converted("sext", DType.INT32) * b.converted("sext", DType.INT32)
    return products.shuffled(range(0, a.lanes, 2)) + products.shuffled(range(1, a.lanes, 2))
