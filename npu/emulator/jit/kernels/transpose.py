"""The native kernel for a transpose: a copy whose source and target have different fastest axes.

It transposes blocks of elements in registers: squares, the pairs that complex numbers are, or the
triples of an image's colours. The last block of an axis steps back to end at the edge, so some
elements are copied twice.

Operands: the source, the target.
Parameters: as the loop kernel's. The block's axes come last. It declines if one is too short.
The target is contiguous on the last, and the source on the block's others.
"""

import math

from npu.emulator.jit.dispatcher import DECLINED
from npu.emulator.jit.llvm.code import Code, Value
from npu.emulator.jit.llvm.disk_cache import cached_kernel
from npu.emulator.jit.llvm.pointers import Pointer, words
from npu.emulator.jit.llvm.target import MachineCode, Target
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.tile import Shape

SQUARE = 8
_PAIR, _TRIPLE = 2, 3


def block_for(
    target: Target, dtype: DType, sizes: Shape, reads: Shape, writes: Shape
) -> dict[int, int] | None:
    """The axes of a copy's block in the kernel's order, with its length on each, if it has one."""
    last = len(sizes) - 1
    if 1 not in reads[:-1] or reads[last] == 1 or writes[last] != 1:
        return None
    across = reads.index(1)
    widest = target.lanes if dtype.size_bytes == DType.FP32.size_bytes else SQUARE
    for side in (max(widest, SQUARE), SQUARE):
        blocks = [{across: side, last: side}]
        if sizes[last] == writes[across] and sizes[last] in (_PAIR, _TRIPLE):
            blocks.append({across: side, last: sizes[last]})
        if sizes[across] == reads[last] == _PAIR:
            blocks.append({across: _PAIR, last: side})
        elif sizes[across] == _PAIR and _PAIR in reads:  # A square, whose rows go to two places.
            blocks.append({reads.index(_PAIR): side // _PAIR, across: _PAIR, last: side})
        for block in blocks:
            if all(dims.may_reach(sizes[axis], length) for axis, length in block.items()):
                return block
    return None


@cached_kernel
def transpose_kernel(target: Target, dtype: DType, rank: int, block: Shape) -> MachineCode:
    code = Code(target, "transpose", 3)
    addresses, parameters = words(code.arguments[0]), words(code.arguments[1])
    sizes, reads, writes = ((parameters + rank * n).first(rank) for n in range(3))
    height, width, steps = math.prod(block[:-1]), block[-1], (*[1] * (rank - len(block)), *block)
    count, side = sorted((height, width))
    for size, step in zip(sizes[-len(block) :], block, strict=True):
        with code.when(size < step):
            code.return_early(DECLINED)
    # Pairs and triples lie end to end, so a few vectors hold a block of them.
    read_pitch = code.word(side) if height == _PAIR else reads[-1]
    write_pitch = code.word(side) if width in (_PAIR, _TRIPLE) else writes[-2]

    def transpose_block(source: Pointer, out: Pointer) -> None:
        vectors = [(source + read_pitch * n).load(side) for n in range(count)]
        if height == _PAIR:
            orders = (range(part, _PAIR * side, _PAIR) for part in range(_PAIR))
            vectors = [vectors[0].shuffled(order, vectors[1]) for order in orders]
        elif width == _TRIPLE:
            vectors = _in_triples(*vectors)
        else:
            for _ in range(count.bit_length() - 1):
                vectors = _interleaved(vectors)
        for n, vector in enumerate(vectors):
            outer, inner = divmod(n, block[-2])
            ((out + writes[-3] * outer if outer else out) + write_pitch * inner).store(vector)

    def nest(axis: int, source: Pointer, out: Pointer) -> None:
        if axis == rank:
            transpose_block(source, out)
            return
        with code.count(sizes[axis], steps[axis]) as index:
            start = index.intrinsic("smin", sizes[axis] - steps[axis])
            nest(axis + 1, source + start * reads[axis], out + start * writes[axis])

    nest(0, *(Pointer.to(dtype, addresses[n]) for n in range(2)))
    return code.finish(0)


def _in_triples(a: Value, b: Value, c: Value) -> list[Value]:
    """An element of each, in turn."""
    lanes = a.lanes
    order = [which * lanes + lane for lane in range(lanes) for which in range(_TRIPLE)]
    two, third = a.shuffled(range(2 * lanes), b), c.shuffled([*range(lanes)] * 2)
    return [two.shuffled(order[n : n + lanes], third) for n in range(0, len(order), lanes)]


def _interleaved(vectors: list[Value]) -> list[Value]:
    """The elements of the first half and of the second, in turn."""
    lanes, half = vectors[0].lanes, len(vectors) // 2
    order = [which * lanes + lane for lane in range(lanes) for which in range(2)]
    pairs = zip(vectors[:half], vectors[half:], strict=True)
    return [a.shuffled(each, b) for a, b in pairs for each in (order[:lanes], order[lanes:])]
