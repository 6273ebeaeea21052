"""Fused attention: joins a product, the softmax of its rows and the product that follows.

    s = q @ k;  m = s + mask;  p = softmax(m);  o = p @ v    ->    o = softmax(q @ k + mask) @ v

The joined kernel is tiled by blocks of queries, so the scores never leave L1. It is found among
kernels, by how they read each other's results, so any functions of whole rows may come between.
"""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import mul

from npu.compiler.analysis.masks import Masks
from npu.compiler.ir.primitives import Contract
from npu.compiler.lowering.budget import row_bytes
from npu.compiler.lowering.fusion.buffers import Buffer, Buffers
from npu.compiler.lowering.fusion.dataflow import Dataflow
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.fusion.softmax import Softmax
from npu.hardware.spec import CardSpec
from npu.isa.dtypes import DType
from npu.isa.instructions import BYTE_TYPES, PANEL, padded_columns
from npu.isa.memory import aligned
from npu.isa.tile import Shape, Space, Tile

# The scores, the softmax, and what exporters put between: a scale, a bias, a mask, a cap.
_MAX_PROLOGUE = 6


def fuse_attention(dataflow: Dataflow, buffers: Buffers, spec: CardSpec) -> Dataflow:
    chains, masks = _Chains(dataflow.kernels, buffers), Masks()
    replaced: dict[int, Kernel | None] = {}
    for last in dataflow.kernels:
        chain = chains.ending_in(last)
        if not chain or id(chain[0]) in replaced:
            continue
        fused = _fused(chain)
        if fused and _has_room(fused, spec):
            softmax = chain[-2].expression
            if Softmax.of(softmax) and softmax.shape[-2:-1] == fused.expression.shape[-2:-1]:
                visible = masks.visible_keys(dataflow.roots[softmax.target])
                fused = replace(fused, visible_keys=visible)
            replaced |= dict.fromkeys(map(id, chain)) | {id(last): fused}
    kernels = (replaced.get(id(kernel), kernel) for kernel in dataflow.kernels)
    return replace(dataflow, kernels=[kernel for kernel in kernels if kernel])


def least_block_bytes(kernel: Kernel) -> int:
    """A bound on the L1 that it needs for one query."""
    keys, columns = _least_keys(kernel), padded_columns(kernel.expression.shape[-1])
    depth = kernel.prologue[0].head_operands[0].shape[-1]
    matrices = (depth * keys, keys * columns, depth, *[keys] * len(kernel.tiles))
    results = [columns] * (len(kernel.expression.inputs) + 3)
    return 2 * sum(aligned(each * DType.FP32.size_bytes) for each in (*matrices, *results))


def _least_keys(kernel: Kernel) -> int:
    softmax = kernel.prologue[-1].expression
    return PANEL if Softmax.of(softmax) else padded_columns(softmax.shape[-1])


def _has_room(kernel: Kernel, spec: CardSpec) -> bool:
    sums = _least_keys(kernel) + padded_columns(kernel.expression.shape[-1])
    in_im = sums * DType.FP32.size_bytes <= spec.im_bytes
    return in_im and least_block_bytes(kernel) <= row_bytes(spec)


def _is_plain_product(kernel: Kernel) -> bool:
    head = kernel.head
    if not isinstance(head, Contract) or head.packed_columns is not None or head.depth_rank != 1:
        return False
    return kernel.head_operands[0].dtype not in BYTE_TYPES and all(x.size for x in kernel.tiles)


class _Chains:
    def __init__(self, kernels: list[Kernel], buffers: Buffers) -> None:
        self._buffers = buffers
        self._reads = Counter(x for kernel in kernels for x, _ in buffers.among(kernel.reads))
        self._writers: dict[Buffer, list[Kernel]] = defaultdict(list)
        for kernel in kernels:
            self._writers[buffers.of(kernel.expression.target)].append(kernel)

    def ending_in(self, last: Kernel) -> list[Kernel]:
        """The kernels from the scores to `last`, with the tiles between them marked, or none."""
        softmax = self._writer(last.head_operands[0]) if _is_plain_product(last) else None
        if not softmax or softmax.head:
            return []
        expression = softmax.expression
        if expression.row_axes != (len(expression.shape) - 1,):
            return []
        earlier = self._from_scores(softmax, _MAX_PROLOGUE)
        return [*earlier, last] if earlier else []

    def _from_scores(self, kernel: Kernel, most: int) -> list[Kernel]:
        expression = kernel.expression
        if kernel.head:
            return [kernel] if _is_plain_product(kernel) else []
        if most > 1 and expression.target.shape == expression.shape:
            for tile in expression.inputs:
                writer = self._writer(tile) if tile.shape == expression.shape else None
                is_link = writer and not writer.expression.row_axes
                if writer and is_link and (earlier := self._from_scores(writer, most - 1)):
                    return [*earlier, kernel]
        return []

    def _writer(self, tile: Tile) -> Kernel | None:
        """The kernel whose rows these are, if nothing else reads them."""
        if tile.space is not Space.DDR:
            return None
        buffer = self._buffers.of(tile)
        if buffer.in_ddr or self._reads[buffer] != 1 or len(self._writers[buffer]) != 1:
            return None
        (writer,) = self._writers[buffer]
        both = tile, writer.expression.target
        is_whole = all(x.shape and x.is_dense and x.size_bytes == buffer.size_bytes for x in both)
        return writer if is_whole and both[0].shape[-1] == both[1].shape[-1] else None


def _fused(chain: list[Kernel]) -> Kernel | None:
    """All stages get the same axes: the batch axes, one of queries, and their own last one."""
    shapes = (each.expression.shape[:-1] for each in chain)
    cuts = sorted({1, *(x for shape in shapes for x in accumulate(shape, mul))})
    if any(after % before for before, after in pairwise(cuts)):
        return None
    outer = tuple(after // before for before, after in pairwise(cuts))
    batches = (
        math.prod(each.expression.shape[: each.head.batch_rank])
        for each in chain
        if isinstance(each.head, Contract)
    )
    if max(batches) == cuts[-1]:
        outer += (1,)
    passed = {each.expression.target.address for each in chain[:-1]}

    def marked(tile: Tile) -> Tile:
        is_passed = tile.space is Space.DDR and tile.address in passed
        return tile.at(Space.L1, 0) if is_passed else tile

    *prologue, last = (_with_axes(each.with_tiles(marked), outer) for each in chain)
    return replace(last, prologue=tuple(prologue))


def _with_axes(kernel: Kernel, outer: Shape) -> Kernel:
    """`outer` splits the axes before the last, which any strides can express."""
    old, head = kernel.expression, kernel.head

    def split(tile: Tile, kept: int = 1) -> Tile:
        whole = tile.broadcast((*old.shape[:-1], *tile.shape[-kept:]))
        reshaped = whole.reshaped((*outer, *tile.shape[-kept:]))
        assert reshaped, "splitting axes needs no copy"
        return reshaped

    def narrowed(tile: Tile) -> Tile:
        axes = zip(tile.shape, tile.strides, strict=True)
        return tile.viewed([size if stride else 1 for size, stride in axes], tile.strides)

    new = replace(
        old,
        shape=(*outer, old.shape[-1]),
        inputs=tuple(narrowed(split(each)) for each in old.inputs),
        row_axes=(len(outer),) if old.row_axes else (),
        target=split(old.target),
    )
    if not isinstance(head, Contract):
        return Kernel(new)
    left, right = kernel.head_operands
    batch, row_rank = slice(head.batch_rank), len(old.shape) - 1 - head.batch_rank
    strides = (*right.strides[batch], *[0] * row_rank, *right.strides[-2:])
    right = split(right.viewed((*old.shape[:-1], *right.shape[-2:]), strides), kept=2)
    shape, strides = ((*each[:-3], *each[-2:]) for each in (right.shape, right.strides))
    operands = split(left), right.viewed(shape, strides)
    return Kernel(new, replace(head, batch_rank=len(outer) - 1), operands, kernel.head_origin)
