"""Widens the codes of an encoded panel (see `npu.isa.encodings`), a vector of columns at a time."""

from dataclasses import dataclass, replace

from npu.emulator.jit.llvm.code import Operand, Value
from npu.emulator.jit.llvm.conversions import cast, from_fp16_bits
from npu.emulator.jit.llvm.pointers import Pointer
from npu.isa.dtypes import DType
from npu.isa.encodings import E4M3_FACTOR, PANEL, CodeType, Encoding, levels_of

_PERMUTES = {
    16: ("avx512f", "llvm.x86.avx512.permvar.sf.512"),
    8: ("avx2", "llvm.x86.avx2.permps"),
}


@dataclass(frozen=True)
class Columns:
    """A vector's worth of the columns of one word, from the `first`."""

    encoding: Encoding
    word: Pointer  # Of bytes.
    first: Value

    def line(self, number: Operand) -> Value:
        return self._load(0, self.encoding.lane, self.word.code.word(number) * PANEL)

    def scale(self) -> Value | None:
        encoding = self.encoding
        return self._load(encoding.scales_at, encoding.scales) if encoding.scales else None

    def zero(self) -> Value | None:
        encoding, code = self.encoding, self.word.code
        if encoding.zeros:
            return cast(self._load(encoding.zeros_at, encoding.zeros), DType.FP32)
        lanes = code.target.lanes
        return code.constant(encoding.zero, DType.FP32, lanes) if encoding.zero else None

    def _load(self, at: int, dtype: DType, skip: Operand = 0) -> Value:
        start = replace(self.word + at, dtype=dtype) + self.first + skip
        return start.load(self.word.code.target.lanes)


def widen_word(encoding: Encoding, word: Pointer, target: Pointer) -> None:
    """Write its weights as FP32, (depth, PANEL)."""
    code, shifts = word.code, encoding.shifts
    with code.count(PANEL, code.target.lanes) as first:
        columns = Columns(encoding, word, first)
        zero, scale = columns.zero(), columns.scale()
        unrolled = max(4 // len(shifts), 1)
        with code.count(encoding.depth // len(shifts), unrolled) as number:
            start = target + first + number * (len(shifts) * PANEL)
            for each in range(unrolled):
                line = columns.line(number + each)
                for place, shift in enumerate(shifts, each * len(shifts)):
                    weights = level(encoding.codes, line, shift)
                    weights = weights - zero if zero else weights
                    start[place * PANEL] = weights * scale if scale else weights


def level(kind: CodeType, line: Value, shift: int) -> Value:
    """The FP32 value of the code at this place in each lane."""
    match kind:
        case CodeType.INT8:
            return line.converted("sitofp", DType.FP32)
        case CodeType.BF16:
            return (line.converted("zext", DType.UINT32) << 16).converted("bitcast", DType.FP32)
        case CodeType.E5M2:
            return from_fp16_bits(line.converted("zext", DType.UINT16) << 8)
        case CodeType.E4M3:
            bits = (line.converted("sext", DType.UINT16) << 7) & 0xBF80
            return from_fp16_bits(bits) * E4M3_FACTOR
    if kind.is_small_integer:
        return ((line >> shift) & (1 << kind.bits) - 1).converted("sitofp", DType.FP32)
    return _looked_up(levels_of(kind).tolist(), line, shift)


def _looked_up(levels: list[float], line: Value, shift: int) -> Value:
    """A permutation of a register does the work of the lowest levels of a tree of selections."""
    code, lanes = line.code, line.lanes
    feature, permute = _PERMUTES.get(lanes, ("", ""))
    if len(levels) == lanes and feature in code.target.features:
        table = code.constant(levels, DType.FP32, lanes)
        return table.holding(code.call(permute, table.raw.type, table.raw, (line >> shift).raw))
    if len(levels) == 1:
        return code.constant(levels[0], DType.FP32, lanes)
    half = len(levels) // 2
    low, high = (_looked_up(each, line, shift) for each in (levels[:half], levels[half:]))
    deciding = (line << 32 - shift - half.bit_length()).converted("bitcast", DType.INT32)
    return high.where(deciding < 0, low)
