"""Loads and stores for generated code, between the types of memory and those of registers."""

from dataclasses import dataclass

from llvmlite import ir

from npu.emulator.jit.llvm.code import Code, Operand, Value, llvm_type, type_suffix
from npu.emulator.jit.llvm.conversions import from_fp16_bits, to_fp16_bits
from npu.isa.dtypes import DType

# What is really loaded and stored for the types that registers hold differently.
_CARRIERS = {DType.BOOL: DType.UINT8, DType.FP16: DType.UINT16}


@dataclass(frozen=True)
class Pointer:
    """The address of elements of one type. Adding to it steps by elements."""

    code: Code
    raw: ir.Value
    dtype: DType

    @classmethod
    def to(cls, dtype: DType, address: Value) -> "Pointer":
        code = address.code
        return cls(code, code.builder.inttoptr(address.raw, ir.PointerType()), dtype)

    @property
    def _carrier(self) -> DType:
        return _CARRIERS.get(self.dtype, self.dtype)

    @property
    def address(self) -> Value:
        word = self.code.builder.ptrtoint(self.raw, llvm_type(DType.INT64))
        return Value(self.code, word, DType.INT64)

    def __add__(self, elements: Operand) -> "Pointer":
        step = [self.code.word(elements).raw]
        raw = self.code.builder.gep(self.raw, step, source_etype=llvm_type(self._carrier))
        return Pointer(self.code, raw, self.dtype)

    def __getitem__(self, index: Operand) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Operand, value: Value) -> None:
        (self + index).store(value)

    def opaque(self) -> "Pointer":
        """The same, but LLVM keeps it in a register, and does not derive it again from others."""
        signature = ir.FunctionType(self.raw.type, [self.raw.type])
        raw = self.code.builder.asm(signature, "", "=r,0", [self.raw], side_effect=False)
        return Pointer(self.code, raw, self.dtype)

    def first(self, count: int) -> list[Value]:
        return [self[index] for index in range(count)]

    def load(self, lanes: int = 0, mask: Value | None = None) -> Value:
        """Lanes outside the mask are not touched, and read as zero."""
        kind = llvm_type(self._carrier, lanes)
        if mask is None:
            raw = self.code.builder.load(self.raw, typ=kind, align=1)
        else:
            name = f"llvm.masked.load.{type_suffix(self._carrier, lanes)}.p0"
            raw = self.code.call(name, kind, self.raw, self._one, mask.raw, ir.Constant(kind, None))
        value = Value(self.code, raw, self._carrier, lanes)
        if self.dtype is DType.FP16:
            return from_fp16_bits(value)
        return value > 0 if self.dtype is DType.BOOL else value

    def store(self, value: Value, mask: Value | None = None) -> None:
        if self.dtype is DType.FP16:
            value = to_fp16_bits(value)
        elif self.dtype is DType.BOOL:
            value = value.converted("zext", DType.UINT8)
        if mask is None:
            self.code.builder.store(value.raw, self.raw, align=1)
        else:
            name = f"llvm.masked.store.{type_suffix(self._carrier, value.lanes)}.p0"
            self.code.call(name, ir.VoidType(), value.raw, self.raw, self._one, mask.raw)

    def prefetch(self, level: int = 2) -> None:
        """Ask for this line in the cache of that level. Any address is safe."""
        read, locality, data = (self.code.constant(x, DType.INT32).raw for x in (0, 4 - level, 1))
        self.code.call("llvm.prefetch.p0", ir.VoidType(), self.raw, read, locality, data)

    def load_atomic(self) -> Value:
        kind = llvm_type(self.dtype)
        raw = self.code.builder.load_atomic(self.raw, "acquire", self.dtype.size_bytes, typ=kind)
        return Value(self.code, raw, self.dtype)

    def add_atomic(self, amount: Value) -> None:
        self.code.builder.atomic_rmw("add", self.raw, amount.raw, "acq_rel")

    def replace_atomic(self, expected: Value, new: Value) -> Value:
        """Store `new` if `expected` is there, and say whether it was."""
        pair = self.code.builder.cmpxchg(self.raw, expected.raw, new.raw, "acq_rel", "acquire")
        return Value(self.code, self.code.builder.extract_value(pair, 1), DType.BOOL)

    @property
    def _one(self) -> ir.Value:
        """The alignment that masked accesses promise."""
        return self.code.constant(1, DType.INT32).raw


def words(address: Value) -> Pointer:
    return Pointer.to(DType.INT64, address)
