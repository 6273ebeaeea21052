"""Copy coalescing: writes a result straight to its last copy's target, if nothing aliases that.

    vector -> L1 y;  copy y -> LLB b;  copy b -> DDR c     becomes     vector -> c

The VME's plain copy of a product out of IM counts as a copy too.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter

from npu.emulator.jit.operations import Operation
from npu.emulator.jit.rewrites.aliasing import AccessLog, are_disjoint
from npu.isa.dtypes import DType
from npu.isa.instructions import Copy, Matmul, Vector
from npu.isa.tile import SHARED_SPACES, Tile

_POSITION = attrgetter("position")
# Looking further would take time that grows with the square of a list's length.
_MAX_INSTRUCTIONS_APART = 32


def only_copies(operation: Operation) -> bool:
    each = operation.instruction
    if isinstance(each, Vector) and not each.steps and not each.scalars and len(each.inputs) == 1:
        source, target = each.inputs[0], each.target
        return source.dtype is target.dtype is DType.FP32 and source.shape == target.shape
    return isinstance(each, Copy)


def coalesce_copies(
    operations: Sequence[Operation], copiers: Mapping[Operation, Operation]
) -> None:
    """`copiers` maps a dense result to its only reader, if that is a copy of all of it."""
    alias_check = _AliasCheck(operations)
    for writer in operations:
        chain = [writer]
        while (copy := copiers.get(chain[-1])) and copy.needed:
            chain.append(copy)
        while writer.needed and len(chain) > 1:
            target = chain[-1].target.reshaped(writer.target.shape)
            if target and _can_write(writer, target) and not alias_check.may_alias(chain):
                writer.target = target
                for copy in chain[1:]:
                    copy.needed = False
                break
            chain.pop()


def _can_write(writer: Operation, target: Tile) -> bool:
    """Whether the writer's native kernel can write that target, at full speed."""
    others = [tile for tile in writer.reads if not are_disjoint(target, tile)]
    match writer.instruction:
        case Copy():
            return not others
        case Matmul(_, right, _, accumulate):
            is_plain = right.dtype is DType.FP32 and not accumulate
            return is_plain and not others and target.strides[-1] == 1
        case Vector(shape):  # It reads each element before it writes that one.
            in_place = target.shape == shape and target.broadcast(shape)
            is_safe = all(tile.broadcast(shape) == in_place for tile in others)
            return is_safe and _last_step(target) == 1
    return False


def _last_step(tile: Tile) -> int:
    steps = [stride for size, stride in zip(tile.shape, tile.strides, strict=True) if size > 1]
    return steps[-1] if steps else 1


class _AliasCheck:
    """The reads and writes of every operation, from before any write is moved."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._shared = AccessLog()
        self._lists: defaultdict[int | None, list[Operation]] = defaultdict(list)
        self._targets = {each: each.target for each in operations}
        for operation in operations:
            self._lists[operation.npc].append(operation)
            for tile in (*operation.reads, operation.target):
                self._shared.add(operation, tile)

    def may_alias(self, chain: Sequence[Operation]) -> bool:
        """Whether anything may touch the chain's last target between its first and its last."""
        first, last, target = chain[0], chain[-1], chain[-1].target
        if target.space in SHARED_SPACES:
            return self._shared.may_touch(target, first, last, copy=last)
        own = self._lists[last.npc]
        start = bisect_right(own, first.position, key=_POSITION)
        stop = bisect_left(own, last.position, key=_POSITION)
        if first.npc != last.npc or stop - start > _MAX_INSTRUCTIONS_APART:
            return True
        tiles = (tile for each in own[start:stop] for tile in (*each.reads, self._targets[each]))
        return not all(are_disjoint(target, tile) for tile in tiles)
