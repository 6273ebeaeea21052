"""Fused attention: one loop for a product, the row-wise loops on its result and a second product.

    s = q x k;  t = s * scale + mask;  p = softmax(t);  y = p x v
    ->  y = softmax(q x k * scale + mask) x v

It is found among the loops, where an exporter's choice of operators no longer shows: the scores
need only pass whole from each loop to the next, through any reshapes, with no other reader.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from npu.hardware.spec import CardSpec
from npu.isa import dims
from npu.isa.dims import Estimate
from npu.isa.dtypes import DType
from npu.isa.instructions import MAX_VECTOR_INPUTS, MAX_VECTOR_STEPS, PANEL, Scalar, Step, Vector
from npu.isa.looped.program import (
    MAX_ATTENTION_RANK,
    Attention,
    Capacity,
    Product,
    TileLoop,
    buffer_of,
)
from npu.isa.looped.tiling import needed_bytes, room_bytes, sums_bytes
from npu.isa.tile import Shape, Space, Tile

_ROWS, _PANELS = 64, 8
_MAX_STAGES = 6

# The number of a loop, and its operand that holds the scores. The first product has none.
_Link = tuple[int, Tile | None]


def fuse_attention(
    loops: Sequence[TileLoop], temporaries: Sequence[Tile], spec: CardSpec, estimate: Estimate
) -> list[TileLoop]:
    """Rows of scores that are too long for L1, by their `estimate`, stay in separate loops."""
    chains, result = _Chains(loops, temporaries), dict(enumerate(loops))
    for number, loop in enumerate(loops):
        if not (_is_plain_product(loop) and (chain := chains.behind(loop.tiles[0]))):
            continue
        if any(result.get(n) is not loops[n] for n, _ in chain):
            continue
        fused = _fused([(loops[n], scores) for n, scores in chain], loop)
        capacity = _capacity(fused, spec) if fused else None
        if fused and capacity and estimate(loop.tiles[0].shape[-1]) <= capacity.scores:
            result[number] = replace(fused, capacity=capacity)
            for n, _ in chain:
                del result[n]
    return list(result.values())


def _is_plain_product(loop: TileLoop) -> bool:
    """Of floats that are computed at run time, with one axis of depth and at least one of rows."""
    head, rank = loop.head, len(loop.expression.shape)
    if not isinstance(head, Product) or head.packed or head.sum_type is not DType.FP32:
        return False
    return head.batch_rank + 1 < len(head.left.shape) == rank <= MAX_ATTENTION_RANK


class _Chains:
    def __init__(self, loops: Sequence[TileLoop], temporaries: Sequence[Tile]) -> None:
        self._loops, self._buffers = loops, {buffer_of(tile): tile for tile in temporaries}
        self._uses: defaultdict[int, list[tuple[int, Tile]]] = defaultdict(list)
        for number, loop in enumerate(loops):
            for tile in loop.tiles:
                if tile.space is Space.DDR:
                    self._uses[buffer_of(tile)].append((number, tile))

    def behind(self, scores: Tile, most: int = _MAX_STAGES) -> list[_Link] | None:
        """The loops that make these scores, from a product on, if nothing else needs them."""
        if scores.space is not Space.DDR or not most or (writer := self._writer(scores)) is None:
            return None
        loop = self._loops[writer]
        shape, row_axes = loop.expression.shape, loop.expression.row_axes
        if shape != loop.expression.target.shape or shape[-1:] != scores.shape[-1:]:
            return None
        if loop.head is not None or row_axes not in ((), (len(shape) - 1,)):
            return [(writer, None)] if _is_plain_product(loop) else None
        for tile in loop.expression.inputs:
            if tile.shape == shape and (chain := self.behind(tile, most - 1)):
                return [*chain, (writer, tile)]
        return None

    def _writer(self, read: Tile) -> int | None:
        """The loop that writes its buffer, if that and this read are all its uses, and in order."""
        whole, uses = self._buffers.get(buffer_of(read)), self._uses[buffer_of(read)]
        if whole is None or len(uses) != 2:
            return None
        layouts = {(x.address, x.dtype, x.size, x.is_dense) for x in (whole, uses[0][1], read)}
        return uses[0][0] if len(layouts) == 1 else None


def _fused(chain: Sequence[tuple[TileLoop, Tile | None]], last: TileLoop) -> TileLoop | None:
    loops, first = [loop for loop, _ in chain], chain[0][0]
    stored = [loop.expression.target.dtype for loop in loops]
    score_type = DType.FP32 if first.expression.steps else stored.pop(0)
    # One expression cannot notice an overflow of FP16 between two of its steps.
    if DType.FP16 in stored[:-1] or not any(loop.expression.row_axes for loop in loops):
        return None
    shapes = dict.fromkeys(loop.expression.shape[:-1] for loop in reversed(loops))
    for outer in (*shapes, last.expression.shape[:-1]):
        if len(outer) < MAX_ATTENTION_RANK and (fused := _over(outer, chain, last, score_type)):
            return fused
    return None


def _over(
    outer: Shape, chain: Sequence[tuple[TileLoop, Tile | None]], last: TileLoop, score_type: DType
) -> TileLoop | None:
    """With these axes for the batch and the rows, if strides can express every operand so."""
    first, second, epilogue = chain[0][0].head, last.head, last.expression
    assert isinstance(first, Product)
    assert isinstance(second, Product)
    depth, (keys, columns) = first.left.shape[-1], second.right.shape[-2:]
    items = {dims.product(each.right.shape[:-2]) for each in (first, second)}
    ranks = [n for n in range(len(outer)) if {dims.product(outer[:n])} == items]
    if not ranks or dims.symbols(depth * columns):
        return None
    batch, shape, (masks, scalars, steps) = outer[: ranks[-1]], (*outer, columns), _merged(chain)
    wanted = [
        (first.left, first.left.shape, (*outer, depth)),
        (first.right, first.right.shape, (*batch, depth, keys)),
        (second.right, second.right.shape, (*batch, keys, columns)),
        (epilogue.target, epilogue.shape, shape),
    ]
    whole = [x if own == new else x.reshaped(new) for x, own, new in wanted]
    masked = [_broadcasting(x, own, (*outer, keys)) for x, own in masks]
    inputs = [_broadcasting(x, epilogue.shape, shape) for x in epilogue.inputs]
    if None in (*whole, *masked, *inputs):
        return None
    if len(masks) >= MAX_VECTOR_INPUTS or max(len(steps), len(scalars)) > MAX_VECTOR_STEPS:
        return None
    queries, key_tile, values, target = filter(None, whole)
    head = Attention(
        *(queries, key_tile, values, tuple(filter(None, masked)), scalars, steps),
        score_type=score_type,
        weight_type=second.left.dtype,
        batch_rank=len(batch),
        origins=(first.origin, chain[-1][0].expression.origin, second.origin),
    )
    epilogue = replace(epilogue, shape=shape, inputs=tuple(filter(None, inputs)), target=target)
    return TileLoop(epilogue, head, last.capacity)


def _broadcasting(tile: Tile, before: Shape, after: Shape) -> Tile | None:
    """An operand of an expression of one shape, as that of one of the other."""
    if before == after:
        return tile
    if (found := tile.broadcast(before).reshaped(after)) is None:
        return None
    sizes = (1 if stride == 0 else size for size, stride in zip(after, found.strides, strict=True))
    return found._replace(shape=tuple(sizes))


def _merged(
    chain: Sequence[tuple[TileLoop, Tile | None]],
) -> tuple[list[tuple[Tile, Shape]], tuple[Scalar, ...], tuple[Step, ...]]:
    """One expression on the scores: its other inputs, each with its loop's shape, and the rest."""
    stages: list[tuple[Vector, Tile | None]] = [(loop.expression, x) for loop, x in chain]
    first_scalar = 1 + sum(tile is not x for each, x in stages for tile in each.inputs)
    first_step = first_scalar + sum(len(each.scalars) for each, _ in stages)
    masks: list[tuple[Tile, Shape]] = []
    scalars: list[Scalar] = []
    steps: list[Step] = []
    result = 0
    for each, scores in stages:
        numbers = [] if scores else [result]
        for tile in each.inputs:
            if tile is not scores:
                masks.append((tile, each.shape))
            numbers.append(result if tile is scores else len(masks))
        numbers += (first_scalar + len(scalars) + n for n in range(len(each.scalars)))
        numbers += (first_step + len(steps) + n for n in range(len(each.steps)))
        scalars += each.scalars
        steps += (x._replace(operands=tuple(numbers[n] for n in x.operands)) for x in each.steps)
        result = numbers[-1]
    return masks, tuple(scalars), tuple(steps)


def _capacity(loop: TileLoop, spec: CardSpec) -> Capacity | None:
    """The blocks of queries and of keys shrink until they leave half of the room to the scores."""
    room, rows, panels = room_bytes(spec), _ROWS, _PANELS
    while rows:
        none, one = (Capacity(rows, panels, scores=count) for count in (0, 1))
        left = room - needed_bytes(loop, none)
        scores = left // (needed_bytes(loop, one) - needed_bytes(loop, none))
        if left >= room // 2 and scores >= PANEL and sums_bytes(loop, none) <= spec.im_bytes:
            return Capacity(rows, panels, scores=scores)
        rows, panels = (rows, panels // 2) if panels > 1 else (rows // 2, 1)
    return None
