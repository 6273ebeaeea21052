"""The native kernel that lists the offsets of a tile's elements, for an indirect GEMM.

Operand: the list, of words. Parameters: the size of each axis, then its stride in bytes.
"""

from npu.emulator.jit.llvm.code import Code, Value
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import words
from npu.emulator.jit.llvm.target import MachineCode, Target


@cached_kernel
def offsets_kernel(target: Target, rank: int) -> MachineCode:
    code = Code(target, "offsets", 3)
    listed, parameters = words(words(code.arguments[0])[0]), words(code.arguments[1])
    sizes, strides = parameters.first(rank), (parameters + rank).first(rank)

    def nest(axis: int, position: Value, offset: Value) -> None:
        if axis == rank:
            listed[position] = offset
            return
        with code.count(sizes[axis]) as index:
            nest(axis + 1, position * sizes[axis] + index, offset + index * strides[axis])

    nest(0, code.word(0), code.word(0))
    return code.finish(0)
