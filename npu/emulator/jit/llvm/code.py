"""A small typed layer over llvmlite, so that generators read like the loops that they generate."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from llvmlite import ir

from npu.emulator.jit.llvm.target import MachineCode, Target, compile_function
from npu.isa.dtypes import DType

Operand: TypeAlias = "Value | float"

_FLOAT_TYPES = {DType.FP16: ir.HalfType(), DType.FP32: ir.FloatType(), DType.FP64: ir.DoubleType()}


def llvm_type(dtype: DType, lanes: int = 0) -> ir.Type:
    """A scalar type or, with `lanes`, a vector type."""
    bits = 1 if dtype is DType.BOOL else 8 * dtype.size_bytes
    element = _FLOAT_TYPES.get(dtype) or ir.IntType(bits)
    return ir.VectorType(element, lanes) if lanes else element


def type_suffix(dtype: DType, lanes: int) -> str:
    """How an intrinsic's name spells a type, such as `v16f32`."""
    element = f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.size_bytes}"
    return f"v{lanes}{element}" if lanes else element


class Code:
    """One native function under construction. It takes 64-bit words and returns one."""

    def __init__(self, target: Target, name: str, argument_count: int) -> None:
        word = llvm_type(DType.INT64)
        signature = ir.FunctionType(word, [word] * argument_count)
        self.target = target
        self._function = ir.Function(ir.Module(), signature, name)
        self._variables = ir.IRBuilder(self._function.append_basic_block())
        self._body = self._function.append_basic_block()
        self.builder = ir.IRBuilder(self._body)
        self.arguments = [Value(self, each, DType.INT64) for each in self._function.args]

    def finish(self, result: Operand) -> MachineCode:
        """Return `result`, and compile the function."""
        self.builder.ret(self.word(result).raw)
        self._variables.branch(self._body)
        return compile_function(self._function, self.target)

    def constant(self, value: float | Sequence[float], dtype: DType, lanes: int = 0) -> "Value":
        if lanes and not isinstance(value, Sequence):
            return self.constant(value, dtype).splat(lanes)
        return Value(self, ir.Constant(llvm_type(dtype, lanes), value), dtype, lanes)

    def word(self, value: Operand) -> "Value":
        return value if isinstance(value, Value) else self.constant(value, DType.INT64)

    def variable(self, initial: Operand) -> "Variable":
        value = self.word(initial)
        variable = Variable(self._variables.alloca(value.raw.type), value)
        variable.set(value)
        return variable

    def local_words(self, count: int) -> "Value":
        """The address of room for `count` words on the stack."""
        word = llvm_type(DType.INT64)
        room = self._variables.alloca(word, count)
        return Value(self, self.builder.ptrtoint(room, word), DType.INT64)

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Call an LLVM intrinsic or a function of the C library."""
        module = self._function.module
        signature = ir.FunctionType(result, [each.type for each in arguments])
        callee = module.globals.get(name) or ir.Function(module, signature, name)
        return self.builder.call(callee, arguments)

    def call_address(self, address: "Value", *arguments: "Value") -> "Value":
        """Call another function that this class made."""
        word = llvm_type(DType.INT64)
        signature = ir.FunctionType(word, [word] * len(arguments))
        callee = self.builder.inttoptr(address.raw, signature.as_pointer())
        return Value(self, self.builder.call(callee, [each.raw for each in arguments]), DType.INT64)

    @contextmanager
    def when(self, condition: "Value") -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield

    def return_early(self, result: Operand) -> None:
        self.builder.ret(self.word(result).raw)

    @contextmanager
    def repeat(self) -> Iterator["Loop"]:
        """Run the block again and again, until it leaves the loop."""
        start, end = (self._function.append_basic_block() for _ in range(2))
        self.builder.branch(start)
        self.builder.position_at_end(start)
        yield Loop(self, end)
        self.builder.branch(start)
        self.builder.position_at_end(end)

    @contextmanager
    def count(self, stop: Operand, step: Operand = 1) -> Iterator["Value"]:
        """`for index in range(0, stop, step)`."""
        counter = self.variable(0)
        with self.repeat() as loop:
            index = counter.get()
            loop.leave_if(index >= stop)
            yield index
            counter.set(index + step)


@dataclass(frozen=True)
class Loop:
    code: Code
    end: ir.Block

    def leave_if(self, condition: "Value") -> None:
        with self.code.when(condition):
            self.code.builder.branch(self.end)


@dataclass(frozen=True)
class Variable:
    slot: ir.Value
    like: "Value"

    def get(self) -> "Value":
        return self.like.holding(self.like.code.builder.load(self.slot))

    def set(self, value: Operand) -> None:
        self.like.code.builder.store(self.like.matching(value).raw, self.slot)


def _binary(*, f: str = "", i: str, u: str = "") -> Callable[["Value", Operand], "Value"]:
    """The builder's method for floats, for signed integers, and for unsigned if it differs."""

    def method(self: "Value", other: Operand) -> "Value":
        emit = getattr(self.code.builder, {"f": f, "i": i}.get(self.dtype.kind, u or i))
        return self.holding(emit(self.raw, self.matching(other).raw))

    return method


def _comparison(symbol: str) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        builder = self.code.builder
        by_kind = {"f": builder.fcmp_ordered, "i": builder.icmp_signed}
        compare = by_kind.get(self.dtype.kind, builder.icmp_unsigned)
        return self.holding(compare(symbol, self.raw, self.matching(other).raw), DType.BOOL)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar, or a vector of `lanes` elements. Python numbers mix in, taking its type."""

    code: Code
    raw: ir.Value
    dtype: DType
    lanes: int = 0

    def holding(self, raw: ir.Value, dtype: DType | None = None) -> "Value":
        return Value(self.code, raw, dtype or self.dtype, self.lanes)

    def matching(self, other: Operand) -> "Value":
        if isinstance(other, Value):
            return other
        return self.code.constant(other, self.dtype, self.lanes)

    __add__ = _binary(f="fadd", i="add")
    __sub__ = _binary(f="fsub", i="sub")
    __mul__ = _binary(f="fmul", i="mul")
    __truediv__ = _binary(f="fdiv", i="sdiv", u="udiv")
    __mod__ = _binary(f="frem", i="srem", u="urem")
    __and__, __or__, __xor__ = _binary(i="and_"), _binary(i="or_"), _binary(i="xor")
    __lshift__, __rshift__ = _binary(i="shl"), _binary(i="ashr", u="lshr")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        return self * -1

    def where(self, condition: "Value", otherwise: Operand) -> "Value":
        other = self.matching(otherwise)
        return self.holding(self.code.builder.select(condition.raw, self.raw, other.raw))

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        """An intrinsic whose operands and result all have this value's type."""
        operands = [self.raw, *(self.matching(each).raw for each in others)]
        name = f"llvm.{name}.{type_suffix(self.dtype, self.lanes)}"
        return self.holding(self.code.call(name, self.raw.type, *operands))

    def multiply_add(self, factor: Operand, addend: Operand) -> "Value":
        return self.intrinsic("fmuladd", factor, addend)

    def converted(self, instruction: str, dtype: DType) -> "Value":
        """Apply one of LLVM's conversions, such as `zext` or `bitcast`."""
        convert = getattr(self.code.builder, instruction)
        return self.holding(convert(self.raw, llvm_type(dtype, self.lanes)), dtype)

    def shuffled(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes of `other` are numbered after this one's."""
        indices = self.code.constant(list(order), DType.INT32, len(order))
        raw = self.code.builder.shuffle_vector(self.raw, (other or self).raw, indices.raw)
        return Value(self.code, raw, self.dtype, len(order))

    def halves(self) -> tuple["Value", "Value"]:
        middle = self.lanes // 2
        return self.shuffled(range(middle)), self.shuffled(range(middle, self.lanes))

    def splat(self, lanes: int) -> "Value":
        """A vector with this scalar in every lane."""
        empty = ir.Constant(llvm_type(self.dtype, 1), None)
        raw = self.code.builder.insert_element(empty, self.raw, self.code.word(0).raw)
        return Value(self.code, raw, self.dtype, 1).shuffled([0] * lanes)

    def lane(self, index: int) -> "Value":
        raw = self.code.builder.extract_element(self.raw, self.code.word(index).raw)
        return Value(self.code, raw, self.dtype)

    def as_bits(self) -> "Value":
        """A word with a bit for each lane of a vector of conditions."""
        builder = self.code.builder
        bits = builder.bitcast(self.raw, ir.IntType(self.lanes))
        return Value(self.code, builder.zext(bits, llvm_type(DType.INT64)), DType.INT64)

    def in_all_lanes(self) -> "Value":
        return self.as_bits().equals((1 << self.lanes) - 1)

    def with_lane(self, index: int, scalar: "Value") -> "Value":
        position = self.code.word(index).raw
        return self.holding(self.code.builder.insert_element(self.raw, scalar.raw, position))
