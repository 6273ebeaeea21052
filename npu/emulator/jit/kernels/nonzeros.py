"""The native kernel that lists the words of the depth at which a block of rows is not all zero.

After a ReLU, a third of a convolution's words are zero in all eight pixels of a block, and the GEMM
skips those. It has a list for each slice of the depth and each block: a count, and then the words'
numbers within the slice. The first block's list has all the words: see `matmul`.

Operands: the FP32 rows, the offset of each row and of each word, the lists.
Parameters: the counts of rows and of words. Each run of MAX_LANES words must be contiguous.
"""

from npu.emulator.jit.kernels.blocking import RowBlocks, slice_step, tallest_block
from npu.emulator.jit.llvm.code import Code, Value, Variable
from npu.emulator.jit.llvm.conversions import cast
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import Pointer, words
from npu.emulator.jit.llvm.target import MAX_LANES, MachineCode, Target
from npu.isa.dtypes import DType

_ENTRY = DType.UINT16
# A list has room for its count, and for a whole vector after its last word.
_SPARE_ENTRIES = 2 * MAX_LANES


def lists_bytes(rows: int, depth: int) -> int:
    """Enough for all the lists: no row needs more than one for each slice."""
    return rows * 2 * (depth + _SPARE_ENTRIES) * _ENTRY.size_bytes


class Lists:
    """Those of the slice that starts at word `start`."""

    def __init__(self, address: Value, blocks: RowBlocks, start: Value, step: Value) -> None:
        self._pitch = step + _SPARE_ENTRIES
        self._first = Pointer.to(_ENTRY, address) + start / step * blocks.count * self._pitch

    def of(self, block: Value) -> Pointer:
        return self._first + block * self._pitch

    def count(self, block: Value) -> Value:
        return cast(self.of(block).load(), DType.INT64)


@cached_kernel
def nonzeros_kernel(target: Target) -> MachineCode:
    code, lanes = Code(target, "nonzeros", 3), target.lanes
    left, row_offsets, word_offsets, address = words(code.arguments[0]).first(4)
    rows, depth = words(code.arguments[1]).first(2)
    tallest = tallest_block(target, DType.FP32, DType.FP32)
    blocks, step = RowBlocks(rows, tallest), slice_step(depth)
    with code.count(depth, step) as start, code.count(blocks.count) as block:
        own, count = Lists(address, blocks, start, step).of(block), code.variable(0)
        first, last = blocks.first_row(block), blocks.height(block) - 1
        starts = [
            left + words(row_offsets)[first + last.intrinsic("smin", n)] for n in range(tallest)
        ]
        forced = cast(block.equals(0), DType.INT32).splat(lanes) << 1
        with code.count(step.intrinsic("smin", depth - start), lanes) as word:
            offset, bits = words(word_offsets)[start + word], forced
            for each in starts:
                bits |= Pointer.to(DType.INT32, each + offset).load(lanes)
            _append(own + 1, count, word, ~(bits << 1).equals(0))  # Either sign of zero.
        own.store(cast(count.get(), _ENTRY))
    return code.finish(0)


def _append(entries: Pointer, count: Variable, first: Value, is_wanted: Value) -> None:
    """The numbers of the wanted lanes, counted from `first`. Neither way has a branch."""
    code, lanes = first.code, is_wanted.lanes
    mask = is_wanted.as_bits()
    if "avx512f" in code.target.features:
        numbers = code.constant(list(range(lanes)), DType.INT32, lanes)
        numbers += cast(first, DType.INT32).splat(lanes)
        operands = numbers.raw, numbers.matching(0).raw, is_wanted.raw
        packed = code.call("llvm.x86.avx512.mask.compress.v16i32", numbers.raw.type, *operands)
        (entries + count.get()).store(cast(numbers.holding(packed), _ENTRY))
        count.set(count.get() + mask.intrinsic("ctpop"))
        return
    for lane in range(lanes):
        entries[count.get()] = cast(first + lane, _ENTRY)
        count.set(count.get() + (mask >> lane & 1))
