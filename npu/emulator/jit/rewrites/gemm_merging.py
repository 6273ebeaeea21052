"""Merges GEMMs that each take part of a window's line, since `winograd` needs all of it.

    sums += tap 0 x w0;  sums += tap 1 x w1;  sums += tap 2 x w2   becomes   sums += line x w

The card cuts a line when its L1 is short of room, which the host is not.
"""

from collections import defaultdict
from dataclasses import replace

from npu.emulator.jit.calls import winograd
from npu.emulator.jit.operations import Operation
from npu.emulator.jit.rewrites.aliasing import AccessLog, are_disjoint
from npu.isa.instructions import Matmul
from npu.isa.tile import SHARED_SPACES, Space, Tile


def with_whole_lines(operations: list[Operation]) -> list[Operation]:
    writes = AccessLog()
    for operation in operations:
        writes.add(operation, operation.target)
    chains: defaultdict[int | None, list[Operation]] = defaultdict(list)
    for operation in operations:
        chain = chains[operation.npc]
        if not isinstance(operation.instruction, Matmul):
            if chain and not all(are_disjoint(chain[0].target, tile) for tile in operation.reads):
                chain.clear()
            continue
        if chain and not _continues(chain[-1], operation):
            chain.clear()
        left, right = operation.reads
        if left.space in SHARED_SPACES and right.space is Space.WEIGHTS and len(left.shape) > 3:
            chain.append(operation)
            if len(chain) > 1 and _merge(chain, writes):
                chain.clear()
    return [each for each in operations if each.needed]


def _continues(before: Operation, after: Operation) -> bool:
    """Whether both its operands go on along the depth from where the earlier one's ended."""
    assert isinstance(after.instruction, Matmul)
    (left, right), depth = before.reads, after.instruction.depth
    done = range(left.shape[-1], left.shape[-1] + depth)
    return (
        after.instruction.accumulate
        and after.target == before.target
        and left.shape[-3:] == (1, 1, right.shape[2])
        and after.reads == (left.along(-1, done), right.along(2, done))
    )


def _merge(chain: list[Operation], writes: AccessLog) -> bool:
    """Replace the chain by one GEMM, if it makes up a line that nothing overwrites meanwhile."""
    first, last = chain[0], chain[-1]
    assert isinstance(first.instruction, Matmul)
    (left, right), depth = first.reads, sum(each.reads[0].shape[-1] for each in chain)
    channels = left.strides[-4]
    if depth != winograd.TAPS * channels or left.strides[-1] != 1:
        return False
    shape, strides = (*left.shape[:-2], winograd.TAPS, channels), (*left.strides[:-2], channels, 1)
    reads: tuple[Tile, Tile] = (left.viewed(shape, strides), right.along(2, range(depth)))
    matmul = replace(first.instruction, left=reads[0], right=reads[1])
    if not winograd.lines_of(matmul, *reads) or writes.may_touch(reads[0], first, last):
        return False
    for each in chain[:-1]:
        each.needed = False
    last.instruction, last.reads = matmul, reads
    return True
