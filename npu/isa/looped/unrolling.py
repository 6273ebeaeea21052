"""The instructions that a looped program issues at the lengths of one launch.

The trips of a loop go in *rounds*, one trip for each NPC. A round takes three phases: sysDMA stages
its operands in LLB, the NPCs compute, and sysDMA takes their results to DDR. Rounds are
software-pipelined, in alternate halves of LLB. A loop starts once the one before it has ended.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from npu.hardware.spec import CardSpec
from npu.isa import dims
from npu.isa.dims import Dims
from npu.isa.instructions import PANEL, Copy, Gather, Matmul, Scatter, Vector
from npu.isa.looped.layout import Layout
from npu.isa.looped.paged_attention import paged_rounds
from npu.isa.looped.program import (
    Attention,
    Lookup,
    LoopedProgram,
    PagedAttention,
    Product,
    TileLoop,
    Update,
    base_name,
    buffer_of,
)
from npu.isa.looped.registers import Registers
from npu.isa.looped.rounds import Round, batched, sizes_of
from npu.isa.looped.tiling import attention_box, product_cut, vector_box
from npu.isa.program import Phase, Program
from npu.isa.tile import STRIDE_LIMIT, Box, Shape, Space, Tile, boxes, dense_strides


def unrolled(program: LoopedProgram, sizes: Mapping[str, int]) -> Program:
    """The sizes must meet the program's conditions, and the verifier's."""
    registers = Registers()
    layout = Layout(program, registers)
    values = registers.evaluate(sizes)
    assert values is not None
    addresses = layout.addresses(values)
    known = {**sizes, **{base_name(k): addresses[v] for k, v in layout.region_of.items()}}
    phases: list[Phase] = []

    def run(loops: Sequence[TileLoop]) -> None:
        for loop in loops:
            if dims.evaluate(loop.results, known):
                phases.extend(_phases(_at(loop, known), program.spec))

    run(program.loops[: program.repeated_from])
    for number in range(dims.evaluate(program.passes, sizes)):
        for item, whole in program.items:
            address = dims.evaluate(whole.address + number * item.size_bytes, known)
            known[base_name(buffer_of(item))] = address
        run(program.loops[program.repeated_from :])
    return replace(layout.frame(values, addresses), phases=tuple(phases))


def _at(loop: TileLoop, known: Mapping[str, int]) -> TileLoop:
    def numbers(formulas: Dims) -> Shape:
        return tuple(dims.evaluate(each, known) for each in formulas)

    def fixed(x: Tile) -> Tile:
        address, shape = dims.evaluate(x.address, known), numbers(x.shape)
        # An axis of length one takes no step, so its stride may be of any size.
        axes = zip(shape, numbers(x.strides), strict=True)
        strides = tuple(0 if n == 1 and abs(step) >= STRIDE_LIMIT else step for n, step in axes)
        return Tile(x.space, address, x.dtype, shape, strides)

    loop = loop.with_tiles(fixed)
    return replace(loop, expression=replace(loop.expression, shape=numbers(loop.expression.shape)))


def _phases(loop: TileLoop, spec: CardSpec) -> Iterator[Phase]:
    head, idle = loop.head, [Round(spec, 0)] * 2
    if isinstance(head, Attention):
        busy = _attention(loop, head, spec)
    elif isinstance(head, PagedAttention):
        busy = paged_rounds(loop, head, spec)
    else:
        busy = _products(loop, head, spec) if isinstance(head, Product) else _vectors(loop, spec)
    rounds = [*idle, *busy, *idle]
    for ending, current, coming in zip(rounds, rounds[1:], rounds[2:], strict=False):
        yield Phase(tuple(coming.dma_in), tuple(ending.dma_out), tuple(map(tuple, current.npcs)))


def _vectors(loop: TileLoop, spec: CardSpec) -> Iterator[Round]:
    expression, head, npcs = loop.expression, loop.head, spec.npcs_per_cluster
    size = vector_box(expression.shape, expression.row_axes, loop.capacity, npcs)
    origin = expression.origin
    for number, some in enumerate(batched(list(boxes(expression.shape, size)), npcs)):
        now = Round(spec, number)
        for box in some:
            now.start_trip()
            if isinstance(head, Lookup):
                rows = now.incoming(head.table.dtype, sizes_of(box))
                operands = _columns(head.table, box), head.indices.part(box[:1])
                now.dma_in.append(Gather(*operands, rows, origin, head.from_end))
                now.finish(expression, box, now.load(rows, origin))
            elif isinstance(head, Update):
                rows = now.compute(expression, box, sizes_of(box))
                listed = now.load(now.stage(head.indices.part(box[:1]), origin), origin)
                operands = now.send(listed, origin), _columns(expression.target, box)
                now.dma_out.append(Scatter(rows, *operands, head.reduction, origin))
            else:
                now.finish(expression, box)
        yield now


def _products(loop: TileLoop, head: Product, spec: CardSpec) -> Iterator[Round]:
    """A box of sums stays in one NPC's IM for a round of each part of the depth."""
    expression, numbers = loop.expression, itertools.count()
    outer, columns = expression.shape[:-1], expression.shape[-1]
    depth, panels = head.left.shape[len(outer) :], -(-columns // PANEL)
    cut = product_cut(head, outer, panels, depth, loop.capacity, spec.npcs_per_cluster)
    widths = [each for (each,) in boxes((columns,), (cut.panels * PANEL,))]
    for down, across in itertools.product(
        batched(list(boxes(outer, cut.outer)), cut.down), batched(widths, cut.across)
    ):
        done = range(0)
        for part in boxes(depth, cut.depth):
            now = Round(spec, next(numbers))
            done = range(done.stop, done.stop + math.prod(sizes_of(part)))
            for box, width in itertools.product(down, across):
                now.start_trip()
                sums = _multiply(now, head, box, width, part, done)
                if done.stop == math.prod(depth):
                    now.finish(expression, (*box, width), sums)
            yield now


def _multiply(now: Round, head: Product, box: Box, width: range, part: Box, depth: range) -> Tile:
    """Gives the sums, in the shape of the result's box."""
    origin, sizes, word = head.origin, sizes_of(box), head.word
    batch, rows = box[: head.batch_rank], math.prod(sizes[head.batch_rank :])
    panels = range(width.start // PANEL, -(-width.stop // PANEL))
    left = now.load(now.stage(head.left.part((*box, *part)), origin, box), origin)
    key = None if head.batch_rank else width
    if head.packed:
        source = head.right.part((*batch, panels, word.holding(depth), range(word.size)))
        shape = (math.prod(sizes_of(batch)), *source.shape[-3:])
        right = now.load(now.stage(source, origin, key), origin).viewed(shape, dense_strides(shape))
    else:
        right = _in_panels(
            now, now.stage(head.right.part((*batch, depth, width)), origin, key), head
        )
    sums = Tile.dense(Space.IM, 0, head.sum_type, (right.shape[0], rows, len(panels) * PANEL))
    lead = depth.start % word.depth if head.packed else 0
    form = lead, head.approximate, head.encoding
    now.issue(Matmul(left, right, sums, depth.start > 0, origin, *form))
    return Tile.dense(Space.IM, 0, sums.dtype, (*sizes, sums.shape[2])).sliced(-1, 0, len(width))


def _attention(loop: TileLoop, head: Attention, spec: CardSpec) -> Iterator[Round]:
    """A block of rows stays on one NPC, for a round of each block of keys and then of values."""
    outer, keys, npcs = loop.expression.shape[:-1], head.keys.shape[-1], spec.npcs_per_cluster
    size = attention_box(outer, head.batch_rank, keys, loop.capacity, npcs)
    blocks = [each for (each,) in boxes((keys,), (loop.capacity.panels * PANEL,))]
    stages = itertools.product(batched(list(boxes(outer, size)), npcs), (_score, _weigh), blocks)
    for number, (some, stage, block) in enumerate(stages):
        now = Round(spec, number)
        for box in some:
            now.start_trip()
            # They come first, and so have the same addresses in every round.
            queries = now.in_l1(head.queries.dtype, (*sizes_of(box), head.queries.shape[-1]))
            scores, weights = (
                now.in_l1(dtype, (*sizes_of(box), keys))
                for dtype in (head.score_type, head.weight_type)
            )
            stage(now, loop, head, box, block, _Resident(queries, scores, weights))
        yield now


class _Resident(NamedTuple):
    """What attention keeps in L1 from round to round."""

    queries: Tile
    scores: Tile
    weights: Tile


def _score(
    now: Round, loop: TileLoop, head: Attention, box: Box, block: range, own: _Resident
) -> None:
    """The scores of a block of keys and, after the last, the softmax."""
    origin, depth, softmax = head.origins[0], range(head.queries.shape[-1]), head.softmax
    if block.start == 0:
        now.issue(Copy(now.stage(head.queries.part((*box, depth)), origin), own.queries, origin))
    sums = _item_product(now, head.first, own.queries, box, (depth, block), False)
    now.issue(Vector(sums.shape, (sums,), (), (), (), own.scores.along(-1, block), origin))
    if block.stop == softmax.shape[-1]:
        inputs = (own.scores, *now.operands(softmax, (*box, range(block.stop))))
        now.issue(replace(softmax, shape=own.scores.shape, inputs=inputs, target=own.weights))


def _weigh(
    now: Round, loop: TileLoop, head: Attention, box: Box, block: range, own: _Resident
) -> None:
    """Add the weighted values of a block of keys. After the last comes the epilogue."""
    weights, columns = own.weights.along(-1, block), range(head.values.shape[-1])
    sums = _item_product(now, head.second, weights, box, (block, columns), block.start > 0)
    if block.stop == own.weights.shape[-1]:
        now.finish(loop.expression, (*box, columns), sums)


def _item_product(now: Round, head: Product, left: Tile, box: Box, part: Box, adds: bool) -> Tile:
    """`left` is in L1, and is of one item of the batch. Gives the sums, as `_multiply` does."""
    staged = now.stage(head.right.part((*box[: head.batch_rank], *part)), head.origin)
    right, sizes = _in_panels(now, staged, head), sizes_of(box)
    sums = Tile.dense(Space.IM, 0, head.sum_type, (1, math.prod(sizes), right.shape[1] * PANEL))
    now.issue(Matmul(left, right, sums, adds, head.origin))
    return Tile.dense(Space.IM, 0, sums.dtype, (*sizes, sums.shape[2])).sliced(-1, 0, len(part[1]))


def _in_panels(now: Round, staged: Tile, head: Product) -> Tile:
    """The MTE pads the columns to whole panels, and interleaves the depths of a quad."""
    (*batch, depth, columns), together = staged.shape, head.word.depth
    words, panels, pitch = -(-depth // together), -(-columns // PANEL), PANEL * together
    local = now.in_l1(staged.dtype, (*batch, words, panels * pitch))
    for place in range(min(together, depth)):
        source = staged.along(-2, range(place, depth, together))
        target = local.sliced(-2, 0, source.shape[-2]).sliced(-1, place, columns, together)
        now.issue(Copy(source, target, head.origin))
    strides = (words * panels * pitch, pitch, panels * pitch, 1)
    return local.viewed((math.prod(batch), panels, words, pitch), strides)


def _columns(table: Tile, box: Box) -> Tile:
    return table.part((range(table.shape[0]), *box[1:]))
