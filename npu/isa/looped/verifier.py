"""Proves a looped program well formed, inside its buffers and free of races, for all lengths.

On-chip memories need no lengths: no trip takes more than its loop's capacity. For DDR the proof is
algebra on the tiles' formulas. An inequality that algebra leaves open, such as that a slice ends
inside its tensor, becomes a condition, and a launch that does not meet it is rejected.
"""

from functools import lru_cache

from npu.errors import ProgramError
from npu.hardware.spec import CardSpec
from npu.isa import dims
from npu.isa.dims import Dim
from npu.isa.dtypes import DType
from npu.isa.instructions import BLOCK_TOKENS, PANEL, can_multiply
from npu.isa.looped.disassembler import format_loop
from npu.isa.looped.initialisation import check_initialisation
from npu.isa.looped.program import (
    MAX_ATTENTION_RANK,
    Attention,
    Condition,
    Conditions,
    Lookup,
    LoopedProgram,
    PagedAttention,
    Product,
    TileLoop,
    Update,
    base_and_offset,
    buffer_of,
    buffer_tile,
)
from npu.isa.looped.tiling import needed_bytes, room_bytes, sums_bytes
from npu.isa.tile import Shape, Space, Tile
from npu.isa.verification import verifier
from npu.isa.verification.verifier import MAX_ELEMENTS, MAX_RANK, check_rows, require

_MAX_KEYS = 1 << 30  # Their positions are INT32.
_OVERRUN = "at any lengths, a tile overruns its buffer, overlaps itself or leaves bytes unwritten"


def verify_looped(program: LoopedProgram) -> tuple[Condition, ...]:
    """Gives all the conditions of a launch. Raises ProgramError if none could make it safe."""
    needs, loop = Conditions(), None
    try:
        sizes = _buffer_sizes(program, needs)
        for loop in program.loops:
            own, reaches = _check_form(loop.form, program.spec)
            for margin, extent in own:
                needs.at_least(margin, 0, extent)
            results = loop.results
            for tile, (low, high) in zip(loop.tiles, reaches, strict=True):
                offset, size = _place(tile, sizes, program.weights_bytes)
                needs.at_least(offset + low, 0, results)
                needs.at_least(size, offset + high, results)
        loop = None
        check_initialisation(program, needs)
        found = needs.found
        require(all(dims.symbols(x.margin) or dims.symbols(x.extent) for x in found), _OVERRUN)
    except ValueError as error:
        where = f": {format_loop(loop)}" if loop else ""
        raise ProgramError(f"invalid program: {error}{where}") from None
    return tuple(dict.fromkeys((*program.conditions, *found)))


def _buffer_sizes(program: LoopedProgram, needs: Conditions) -> dict[int, Dim]:
    ends, tiles = program.inputs + program.outputs, program.buffers
    sizes: dict[int, Dim] = {buffer_of(tile): tile.size_bytes for tile in tiles}
    require(len(sizes) == len(tiles), "two buffers have one base")
    for tile in tiles:
        require(tile == buffer_tile(buffer_of(tile), tile.dtype, tile.shape), "a buffer has gaps")
        for length in tile.shape:
            needs.at_least(length, 0)
    for tile, values in program.literals:
        if values is not None:
            needs.equal(tile.size_bytes if isinstance(values, bytes) else tile.size, len(values))
    needs.at_least(program.passes, 0)
    for item, whole in program.items:
        require(whole in ends and whole.dtype is item.dtype, "an item of no input or output")
        needs.equal(whole.size, program.passes * item.size)
    return sizes


def _place(tile: Tile, sizes: dict[int, Dim], weights_bytes: int) -> tuple[Dim, Dim]:
    """Its offset in its buffer, and the size of that."""
    offset: Dim = tile.address
    size: Dim = weights_bytes
    if tile.space is not Space.WEIGHTS:
        buffer, offset = base_and_offset(tile.address)
        require(tile.space is Space.DDR and buffer in sizes, "a tile is in no buffer")
        size = sizes[buffer]
    require(dims.quotient(offset, tile.dtype.size_bytes) is not None, "a misaligned address")
    return offset, size


@lru_cache(maxsize=1024)
def _check_form(
    loop: TileLoop, spec: CardSpec
) -> tuple[tuple[Condition, ...], list[tuple[Dim, Dim]]]:
    """Its conditions, and the bytes that each tile reaches before and after its address."""
    needs, head, results = Conditions(), loop.head, loop.results
    expression, capacity = loop.expression, loop.capacity
    shape, target = expression.shape, expression.target
    require(all(len(x.shape) == len(x.strides) <= MAX_RANK for x in loop.tiles), "a wrong rank")
    for length in shape:
        needs.at_least(length, 0)
    for length in (length for tile in loop.tiles for length in tile.shape):
        needs.at_least(length, 1, results)
    require(0 < capacity.elements <= MAX_ELEMENTS, "a wrong capacity")
    if isinstance(head, Attention):
        _check_attention(head, shape)
    elif isinstance(head, PagedAttention):
        _check_paged_attention(head, shape)
    if isinstance(head, Product | Attention | PagedAttention):
        require(0 < sums_bytes(loop, capacity) <= spec.im_bytes, "a trip overruns IM")
        require(capacity.panels > 0, "a wrong capacity")
    require(needed_bytes(loop, capacity) <= room_bytes(spec), "a trip overruns L1 or LLB")
    row = dims.product(shape[axis] for axis in range(len(shape)) if axis in expression.row_axes)
    needs.at_least(row, 1, results)
    needs.at_least(capacity.elements, row, results)

    require(head is None or not expression.row_axes, "a reduction follows a product or a gather")
    first: tuple[DType, ...] = ()
    if isinstance(head, Product):
        _check_product(head, shape)
        require(capacity.depth > 0, "a wrong capacity")
        first = (head.sum_type,)
    elif isinstance(head, Attention):
        needs.at_least(capacity.scores, head.keys.shape[-1], results)
        first = (DType.FP32,)
    elif isinstance(head, PagedAttention):
        needs.at_least(_MAX_KEYS, head.table.shape[1] * BLOCK_TOKENS)
        first = (DType.FP32,)
    elif isinstance(head, Lookup):
        check_rows(head.table, head.indices, shape)
        first = (head.table.dtype,)
    elif isinstance(head, Update):
        check_rows(target, head.indices, shape)
        is_plain = not (expression.steps or expression.scalars) and len(expression.inputs) == 1
        require(is_plain, "a scatter computes")
        verifier.check_reduction(head.reduction, target)
    written = shape if isinstance(head, Update) else target.shape
    verifier.check_expression(expression, written, first)

    covered: Dim = 1  # Trips write different elements of the target, so these must not overlap.
    for size, stride in sorted(_moving_axes(target), key=lambda axis: dims.typical(axis[1])):
        needs.at_least(stride, covered, results)
        covered += (size - 1) * stride
    reaches = [_reach(tile, needs, results) for tile in loop.tiles]
    return needs.found, reaches


def _moving_axes(tile: Tile) -> list[tuple[int, int]]:
    return [axis for axis in zip(tile.shape, tile.strides, strict=True) if axis[0] != 1]


def _reach(tile: Tile, needs: Conditions, results: Dim) -> tuple[Dim, Dim]:
    low: Dim = 0
    high: Dim = 1
    for size, stride in _moving_axes(tile):
        if dims.typical(stride) < 0:
            needs.at_least(0, stride, results)
            low += (size - 1) * stride
        else:
            needs.at_least(stride, 0, results)
            high += (size - 1) * stride
    return low * tile.dtype.size_bytes, high * tile.dtype.size_bytes


def _check_attention(head: Attention, shape: Shape) -> None:
    rank, softmax = len(shape), head.softmax
    require(
        head.batch_rank + 1 < rank == len(head.queries.shape) <= MAX_ATTENTION_RANK, "a wrong rank"
    )
    require(not dims.symbols(head.queries.shape[-1] * shape[-1]), "a head's size is not constant")
    types = head.score_type, head.weight_type, head.queries.dtype
    require(all(each.in_registers is DType.FP32 for each in types), "a wrong type")
    _check_product(head.first, softmax.shape)
    verifier.check_expression(softmax, softmax.shape, (head.score_type,))
    _check_product(head.second, shape)


def _check_paged_attention(head: PagedAttention, shape: Shape) -> None:
    queries, blocks, table, positions, _, window = head
    require(len(shape) == 5 and len(table.shape) == 2, "a wrong rank")
    sequences, tokens, heads, group, size = shape
    require(not dims.symbols(heads * group * size), "a head's size is not constant")
    require(queries.dtype.in_registers is blocks.dtype is DType.FP32, "a wrong type")
    require(table.dtype is positions.dtype is DType.INT32, "a wrong type")
    agree = queries.shape == shape and positions.shape == (sequences, tokens)
    block = (2, BLOCK_TOKENS, size)
    agree = agree and table.shape[0] == sequences and blocks.shape[1:] == (heads, *block)
    require(agree, "the shapes differ")
    require(blocks.viewed(block, blocks.strides[2:]).is_dense, "a block has gaps")
    require(window is None or 0 < window < 1 << 31, "a wrong window")


def _check_product(head: Product, shape: Shape) -> None:
    left, right, outer = head.left, head.right, shape[:-1]
    require(can_multiply(left.dtype, right.dtype, head.encoding), "a wrong type")
    is_matrix = head.packed and not head.batch_rank
    require(is_matrix or not head.encoding, "encoded weights are not one packed matrix")
    require(0 <= head.batch_rank < len(shape) <= len(left.shape), "a wrong rank")
    depth = dims.product(left.shape[len(outer) :])
    matrix: tuple[Dim, ...] = (depth, shape[-1])
    if head.packed:
        words = dims.ceil_div(depth, head.word.depth)
        matrix = (dims.ceil_div(shape[-1], PANEL), words, head.word.size)
        is_whole = (
            right.strides[-1:] == (1,) and dims.quotient(right.strides[-3], PANEL) is not None
        )
        require(right.shape[-3:] == matrix and is_whole, "a broken panel")
    agree = left.shape[: len(outer)] == outer and right.shape == outer[: head.batch_rank] + matrix
    require(agree, "the shapes differ")
