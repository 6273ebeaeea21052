"""Finds the tensors that can be distributed over the NPCs' L1, by rows.

That takes kernels that divide their rows among the NPCs alike, and whose every row touches only
its own part of the tensor. So each NPC reads only what it wrote. Any other tensor is in LLB, where
an NPC reads its neighbours' rows: no halo is computed twice.

Kernels that are linked by such tensors cut their rows into the same number of *units*, which the
NPCs divide. A unit may be a token; or two lines of an image, before a convolution of stride two.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from npu.compiler.ir.primitives import Contract
from npu.compiler.lowering.fusion.buffers import Buffer, Buffers
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.grouping.slices import can_slice
from npu.compiler.lowering.tiling.shares import flattened
from npu.isa.tile import Shape, Tile


class Distribution(NamedTuple):
    units: list[int]  # For each kernel.
    share_bytes: dict[Buffer, int]  # The largest share of each tensor that can be distributed.


def distribute(
    kernels: Sequence[Kernel], buffers: Buffers, npcs: int, min_share_rows: int
) -> Distribution:
    """Links the kernels of each tensor, the largest first, if their shares stay even."""
    leading = [_leading_axes(kernel, npcs * min_share_rows) for kernel in kernels]
    accesses: dict[Buffer, list[tuple[int, int]]] = defaultdict(list)
    for number, kernel in enumerate(kernels):
        is_plain = isinstance(kernel.head, Contract) and not kernel.head.batch_rank
        for buffer, tile in buffers.among(kernel.tiles):
            is_for_all_rows = is_plain and tile == kernel.head_operands[1]
            parts = 1 if is_for_all_rows else _parts(tile, buffer, leading[number])
            accesses[buffer].append((number, parts))

    units, parents = [math.prod(each) for each in leading], list(range(len(kernels)))

    def root(number: int) -> int:
        while parents[number] != number:
            number = parents[number] = parents[parents[number]]
        return number

    distributed = {}
    for buffer in sorted(accesses, key=lambda each: -each.size_bytes):
        first, *others = roots = [root(number) for number, _ in accesses[buffer]]
        common = math.gcd(*(units[each] for each in roots), *(n for _, n in accesses[buffer]))
        if _is_even(common, npcs) and not buffer.in_ddr:
            distributed[buffer], units[first] = first, common
            for each in others:
                parents[each] = first
    units = [units[root(number)] for number in range(len(kernels))]
    share_bytes = {
        buffer: buffer.size_bytes // units[number] * math.ceil(units[number] / npcs)
        for buffer, number in distributed.items()
    }
    return Distribution(units, share_bytes)


def _is_even(units: int, npcs: int) -> bool:
    """Whether the shares are so even that the NPCs together idle for less time than one works."""
    return units >= max(npcs, 2) and math.ceil(units / npcs) * (npcs - 1) < units


def _leading_axes(kernel: Kernel, least_rows: int) -> Shape:
    """Those that NPCs could divide as one. They end before any window would be cut in pieces."""
    expression, head, shape = kernel.expression, kernel.head, kernel.expression.shape
    if kernel.prologue or not isinstance(head, Contract | None) or not can_slice(kernel):
        return ()
    leading = shape[: min(expression.row_axes, default=-1)]
    if math.prod(leading) < least_rows:
        return ()
    leading = leading[: head.batch_rank or None] if head else leading
    rights = kernel.head_operands[1:] if head and not head.batch_rank else ()
    windows = [tile for tile in kernel.reads if tile not in rights and _has_halos(tile)]
    while leading and not all(flattened(tile, leading) for tile in windows):
        leading = leading[:-1]
    return leading


def _has_halos(tile: Tile) -> bool:
    covered = 1
    for stride, size in sorted(zip(map(abs, tile.strides), tile.shape, strict=True)):
        if stride and size > 1 and stride < covered:
            return True
        covered += (size - 1) * stride
    return False


def _parts(tile: Tile, buffer: Buffer, leading: Shape) -> int:
    """The most equal parts of the buffer, such that each row on leading axes stays in its own."""
    for rank in range(len(leading), 0, -1):
        flat, rows = flattened(tile, leading[:rank]), math.prod(leading[:rank])
        if flat and flat.shape[0] == rows:
            part_bytes = flat.strides[0] * flat.dtype.size_bytes
            start, end = flat.along(0, range(1)).extent
            is_within = buffer.address <= start and end <= buffer.address + part_bytes
            if is_within and part_bytes * rows == buffer.size_bytes:
                return rows
    return 1
