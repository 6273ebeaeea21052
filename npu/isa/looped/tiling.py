"""How a loop cuts its tensors into tiles, given its capacity and the lengths of a launch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from npu.hardware.spec import CardSpec
from npu.isa.dtypes import DType
from npu.isa.instructions import MAX_VECTOR_INPUTS, PANEL, QUAD, padded_columns
from npu.isa.looped.program import (
    Attention,
    Capacity,
    Lookup,
    PagedAttention,
    Product,
    TileLoop,
    Update,
)
from npu.isa.memory import ALIGNMENT
from npu.isa.tile import Shape

# Below these, setting up another NPC costs more than it saves.
_LEAST_ELEMENTS, _LEAST_ROWS = 4096, 16
# A trip's depth may start and end inside a quad.
_DEPTH_SLACK = 2 * (QUAD - 1)
_PAGED_TILES = 16  # In L1 at once, each of which is aligned.


def room_bytes(spec: CardSpec) -> int:
    """What the tiles of one trip may take, in L1 and in an NPC's share of half of LLB."""
    staging_bytes = spec.llb_bytes // 2 // spec.npcs_per_cluster // ALIGNMENT * ALIGNMENT
    return min(spec.l1_data_bytes, staging_bytes) - (MAX_VECTOR_INPUTS + 4) * ALIGNMENT


def needed_bytes(loop: TileLoop, capacity: Capacity) -> int:
    """The most that the tiles of one trip take, at any lengths."""
    expression, head = loop.expression, loop.head
    each = sum(tile.dtype.size_bytes for tile in (*expression.inputs, expression.target))
    if isinstance(head, Product):
        rows, columns, depth = capacity.elements, capacity.panels * PANEL, capacity.depth
        right_bytes = (depth + _DEPTH_SLACK) * columns * head.right.dtype.size_bytes
        if head.encoding:  # A trip's depth may start and end inside a word.
            together, word_bytes = head.word
            right_bytes = (depth + 2 * together) * capacity.panels * -(-word_bytes // together)
        return rows * (depth * head.left.dtype.size_bytes + columns * each) + right_bytes
    if isinstance(head, Attention):
        depth, columns = head.queries.shape[-1], head.values.shape[-1]
        row = depth * head.queries.dtype.size_bytes + columns * each
        key = max(
            depth * head.keys.dtype.size_bytes,
            padded_columns(columns) * head.values.dtype.size_bytes,
        )
        types = head.score_type, head.weight_type, *(mask.dtype for mask in head.masks)
        blocks = (
            capacity.elements * row + 2 * capacity.panels * PANEL * key
        )  # As loaded, and packed.
        return blocks + capacity.scores * sum(x.size_bytes for x in types) + 2 * ALIGNMENT
    if isinstance(head, PagedAttention):
        *_, group, size = expression.shape
        rows, keys = capacity.elements * group, capacity.panels * PANEL
        own = rows * (4 * size + 2 * keys + 5) + keys * (2 * padded_columns(size) + 1) + 1
        return rows * size * each + own * DType.FP32.size_bytes + _PAGED_TILES * ALIGNMENT
    if isinstance(head, Lookup):
        each += head.table.dtype.size_bytes
    elif isinstance(head, Update):  # Its indices come in, and go out again.
        each += 2 * head.indices.dtype.size_bytes
    return capacity.elements * each


def sums_bytes(loop: TileLoop, capacity: Capacity) -> int:
    """The most that one trip takes of IM."""
    columns = capacity.panels * PANEL
    if isinstance(loop.head, Attention):
        columns = max(columns, padded_columns(loop.head.values.shape[-1]))
    if isinstance(loop.head, PagedAttention):
        *_, group, size = loop.expression.shape
        columns = group * max(columns, padded_columns(size))
    return capacity.elements * columns * DType.FP32.size_bytes


def box_within(lengths: Sequence[int], most: int) -> Shape:
    """The last axes whole, then one cut evenly, and the rest one long: at most `most` elements."""
    box = [1] * len(lengths)
    for axis in reversed(range(len(lengths))):
        length = lengths[axis]
        if length > most:
            box[axis] = -(-length // -(-length // most))
            break
        box[axis], most = length, most // length
    return tuple(box)


def counts_of(lengths: Sequence[int], box: Sequence[int]) -> list[int]:
    """How many boxes there are along each axis."""
    return [-(-length // step) for length, step in zip(lengths, box, strict=True)]


def vector_box(shape: Shape, row_axes: Sequence[int], capacity: Capacity, npcs: int) -> Shape:
    """Whole rows, and few enough of them that a short tensor still reaches every NPC."""
    elements = math.prod(shape)
    most = min(capacity.elements, max(-(-elements // npcs), _LEAST_ELEMENTS))
    if elements <= most:
        return shape
    if not row_axes:
        return box_within(shape, most)
    rows = max(most // math.prod([shape[axis] for axis in row_axes]), 1)
    box = box_within([1 if axis in row_axes else size for axis, size in enumerate(shape)], rows)
    return tuple([shape[axis] if axis in row_axes else size for axis, size in enumerate(box)])


def attention_box(outer: Shape, batch_rank: int, keys: int, capacity: Capacity, npcs: int) -> Shape:
    """A block of the rows of one item of the batch."""
    share = max(-(-math.prod(outer) // npcs), _LEAST_ROWS)
    rows = min(capacity.elements, capacity.scores // keys, share)
    return (1,) * batch_rank + box_within(outer[batch_rank:], rows)


def paged_box(shape: Shape, capacity: Capacity) -> Shape:
    """Some tokens of one sequence, with the queries that share one head of keys."""
    return (1, *box_within(shape[1:2], capacity.elements), 1, *shape[3:])


class ProductCut(NamedTuple):
    """The NPCs of a round take `down` boxes of rows by `across` groups of panels."""

    outer: Shape  # Of the batch and row axes.
    panels: int
    depth: Shape
    down: int
    across: int


def product_cut(
    head: Product, outer: Shape, panels: int, depth: Shape, capacity: Capacity, npcs: int
) -> ProductCut:
    """Several items of a batch share a trip if their right operands fit together."""
    batch_rank, depth_box = head.batch_rank, box_within(depth, capacity.depth)
    if head.encoding and len(depth) == 1 and depth[0] > capacity.depth >= head.word.depth:
        together = head.word.depth  # Rows are quantised a word at a time, so none is cut.
        (words,) = box_within([-(-depth[0] // together)], capacity.depth // together)
        depth_box = (words * together,)
    item = min(panels, capacity.panels) * (math.prod(depth_box) + _DEPTH_SLACK)
    items = capacity.panels * (capacity.depth + _DEPTH_SLACK) // item
    rows = min(capacity.elements, items * math.prod(outer[batch_rank:]))
    box = box_within(outer, rows)
    boxes = math.prod(counts_of(outer, box))
    groups = max(-(-panels // capacity.panels), min(-(-npcs // boxes), panels))
    width = -(-panels // groups)
    across = min(-(-panels // width), npcs)
    down = npcs // across
    if boxes < down:
        box = box_within(outer, min(rows, max(-(-math.prod(outer) // down), _LEAST_ROWS)))
    return ProductCut(box, width, depth_box, down, across)
