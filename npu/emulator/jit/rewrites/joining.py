"""Joins the products that each take part of a window's line, since `winograd` needs all of it.

    sums += tap 0 x w0;  sums += tap 1 x w1;  sums += tap 2 x w2   becomes   sums += line x w

The card cuts a line when its L1 is short of room, which the host is not.
"""

from collections import defaultdict
from dataclasses import replace

from npu.emulator.jit.calls import winograd
from npu.emulator.jit.operations import Accesses, Operation, are_apart
from npu.isa.instructions import Matmul
from npu.isa.tile import SHARED_SPACES, Space, Tile


def with_whole_lines(operations: list[Operation]) -> list[Operation]:
    writes = Accesses()
    for operation in operations:
        writes.add(operation, operation.target)
    runs: defaultdict[int | None, list[Operation]] = defaultdict(list)
    for operation in operations:
        run = runs[operation.npc]
        if not isinstance(operation.instruction, Matmul):
            if run and not all(are_apart(run[0].target, tile) for tile in operation.reads):
                run.clear()
            continue
        if run and not _continues(run[-1], operation):
            run.clear()
        left, right = operation.reads
        if left.space in SHARED_SPACES and right.space is Space.WEIGHTS and len(left.shape) > 3:
            run.append(operation)
            if len(run) > 1 and _join(run, writes):
                run.clear()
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


def _join(run: list[Operation], writes: Accesses) -> bool:
    """Let the last do the work of all, if together they are a line that is still there by then."""
    first, last = run[0], run[-1]
    assert isinstance(first.instruction, Matmul)
    (left, right), depth = first.reads, sum(each.reads[0].shape[-1] for each in run)
    channels = left.strides[-4]
    if depth != winograd.TAPS * channels or left.strides[-1] != 1:
        return False
    shape, strides = (*left.shape[:-2], winograd.TAPS, channels), (*left.strides[:-2], channels, 1)
    reads: tuple[Tile, Tile] = (left.viewed(shape, strides), right.along(2, range(depth)))
    matmul = replace(first.instruction, left=reads[0], right=reads[1])
    if not winograd.lines_of(matmul, *reads) or writes.may_touch(reads[0], first, last):
        return False
    for each in run[:-1]:
        each.needed = False
    last.instruction, last.reads = matmul, reads
    return True
