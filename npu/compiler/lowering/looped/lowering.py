"""From a compiled graph to a looped program, in time proportional to the number of its nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

from npu.compiler.analysis.fusion import find_fusions
from npu.compiler.analysis.states import find_states
from npu.compiler.ir import primitives
from npu.compiler.ir.custom_primitive import Custom
from npu.compiler.ir.graph import Graph
from npu.compiler.ir.primitives import (
    Constant,
    ConstantLike,
    Contract,
    Gather,
    Scatter,
    Sizes,
    fixed,
)
from npu.compiler.lowering.budget import row_bytes
from npu.compiler.lowering.expansion.reductions import factor_reductions
from npu.compiler.lowering.expansion.scans import expand_scans
from npu.compiler.lowering.expansion.sorts import expand_sorts
from npu.compiler.lowering.expansion.transforms import expand_transforms
from npu.compiler.lowering.fusion.dataflow import plan_dataflow
from npu.compiler.lowering.fusion.kernels import Kernel
from npu.compiler.lowering.looped.assumptions import Assumptions, NotLoopableError
from npu.compiler.lowering.looped.attention import fuse_attention
from npu.compiler.lowering.looped.generalise import generalise
from npu.compiler.lowering.looped.slots import temporaries_of
from npu.compiler.partition.stages import TRIPS, ScanForm
from npu.hardware.spec import CardSpec
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.instructions import PANEL, Vector
from npu.isa.looped.program import (
    Capacity,
    Item,
    Literal,
    Lookup,
    LoopedProgram,
    PagedAttention,
    Product,
    Repeat,
    Temporary,
    TileLoop,
    Update,
    buffer_of,
    buffer_tile,
)
from npu.isa.looped.tiling import needed_bytes, room_bytes, sums_bytes
from npu.isa.tile import Shape, Tile
from npu.isa.verification.verifier import MAX_ELEMENTS

# The host multiplies a whole depth at once, and needs a panel of that depth in memory.
MAX_DEPTH = 1 << 18
_ROWS, _PANELS, _LEAST_DEPTH = 128, 4, 64
_PAGED_ROWS, _PAGED_BLOCKS = 96, 8


class _Buffers:
    def __init__(self) -> None:
        self.tiles: list[Tile] = []

    def new(self, dtype: DType, shape: Shape, for_host: bool = False) -> Tile:
        self.tiles.append(buffer_tile(len(self.tiles), dtype, shape))
        return self.tiles[-1]

    def keep_in_ddr(self, tile: Tile) -> None:
        """In a looped program every buffer is in DDR already."""


def lower_looped(
    graph: Graph,
    spec: CardSpec,
    weights_bytes: int,
    half: bool,
    example: Mapping[str, int] | None,
    exact: bool = False,
) -> LoopedProgram:
    """It suits the `example` of the sizes or, without one, the usual. If `exact`, no others.

    Raises NotLoopableError, or ValueError if its formulas grow too complex.
    """
    if graph.has(Custom):
        raise NotLoopableError
    assume, buffers, longest = Assumptions(example), _Buffers(), row_bytes(spec)
    graph = expand_scans(generalise(graph, assume, exact), assume.bound)
    graph = expand_sorts(graph, assume.close_bound)
    graph = factor_reductions(expand_transforms(graph), longest, assume.estimate)
    fusions = find_fusions(graph, longest, assume.estimate)
    dataflow = plan_dataflow(graph, fusions, buffers, half, find_states(graph))
    loops = [_loop_of(kernel, spec) for kernel in dataflow.kernels]
    for loop in loops:
        if isinstance(loop.head, Product):
            depth = loop.head.left.shape[len(loop.expression.shape) - 1 :]
            assume.at_least(MAX_DEPTH, dims.product(depth))
    literals = tuple(Literal(tile, _values(op)) for tile, op in dataflow.literals)
    others = {*map(buffer_of, dataflow.inputs + dataflow.outputs + [x.tile for x in literals])}
    private = [tile for tile in buffers.tiles if buffer_of(tile) not in others]
    loops = fuse_attention(loops, private, spec, assume.estimate)
    temporaries = temporaries_of(loops, private)
    ends = tuple(dataflow.inputs), tuple(dataflow.outputs)
    return LoopedProgram(
        spec, tuple(loops), *ends, literals, temporaries, assume.found, weights_bytes=weights_bytes
    )


def repeated(body: LoopedProgram, form: ScanForm) -> LoopedProgram:
    """Make the program of a loop's body run all the trips of that loop in one launch.

    (state, items, others) -> (next state, results)  becomes
    (first state, stacks of items, others) -> (last state, stacks of results)
    """
    numbers, trips = count(1 + max(map(buffer_of, body.buffers), default=0)), dims.symbol(TRIPS)
    slots = count(1 + max((each.slot for each in body.temporaries), default=0))

    def stacked(item: Tile) -> Item:
        return Item(item, buffer_tile(next(numbers), item.dtype, fixed((trips, *item.shape))))

    def copy(source: Tile, target: Tile) -> TileLoop:
        expression = Vector(target.shape, (source,), (), (), (), target, form.origin)
        return _loop_of(Kernel(expression), body.spec)

    carried, scanned = form.carried, form.carried + form.scanned
    state, following = body.inputs[:carried], body.outputs[:carried]
    initial = [buffer_tile(next(numbers), each.dtype, each.shape) for each in state]
    read = list(map(stacked, body.inputs[carried:scanned]))
    written = list(map(stacked, body.outputs[carried:]))
    return replace(
        body,
        loops=(*map(copy, initial, state), *body.loops, *map(copy, following, state)),
        inputs=(*initial, *(each.whole for each in read), *body.inputs[scanned:]),
        outputs=(*state, *(each.whole for each in written)),
        temporaries=(*body.temporaries, *map(Temporary, following, slots)),
        repeat=Repeat(carried, trips, (*read, *written)),
    )


def _values(op: ConstantLike) -> bytes | dims.Dims | None:
    if isinstance(op, Constant):
        return op.data.tobytes()
    return op.values if isinstance(op, Sizes) else None


def _loop_of(kernel: Kernel, spec: CardSpec) -> TileLoop:
    """Lengths that the conditions make equal get one formula, as the verifier requires."""
    old, op, operands = kernel.expression, kernel.head, kernel.head_operands
    target = old.target
    if isinstance(op, Scatter):
        shape = old.shape[:1] + target.shape[1:]
    else:
        axes = enumerate(zip(target.shape, old.shape, strict=True))
        shape = tuple(whole if own == 1 and n in old.row_axes else own for n, (own, whole) in axes)
    inputs = tuple(
        _shaped(x, [1 if own == 1 else whole for own, whole in zip(x.shape, shape, strict=True)])
        for x in old.inputs
    )
    expression = Vector(shape, inputs, old.scalars, old.steps, old.row_axes, target, old.origin)
    head: Product | PagedAttention | Lookup | Update | None = None
    if isinstance(op, Contract):
        head = _product(op, operands[0], operands[1], shape, kernel.head_origin)
    elif isinstance(op, primitives.PagedAttention):
        queries, blocks, table, positions = operands
        head = PagedAttention(queries, blocks, table, positions, op.scale, op.window)
    elif isinstance(op, Gather):
        table, indices = operands
        table = _shaped(table, table.shape[:1] + shape[1:])
        head = Lookup(table, _shaped(indices, shape[:1]), op.from_end)
    elif isinstance(op, Scatter):
        head = Update(_shaped(operands[0], shape[:1]), op.reduction)
    loop = TileLoop(expression, head, Capacity(1))
    return replace(loop, capacity=_capacity(loop, spec))


def _shaped(tile: Tile, shape: Sequence[int]) -> Tile:
    return tile._replace(shape=tuple(shape))


def _product(op: Contract, left: Tile, right: Tile, shape: Shape, origin: str) -> Product:
    depth, packed = left.shape[len(shape) - 1 :], op.packed_columns is not None
    left = _shaped(left, shape[:-1] + depth)
    head = Product(left, right, op.batch_rank, packed, op.approximate, origin, op.encoding)
    matrix: dims.Dims = (dims.product(depth), shape[-1])
    if packed:
        words = dims.ceil_div(matrix[0], head.word.depth)
        matrix = (dims.ceil_div(shape[-1], PANEL), words, right.shape[-1])
    return head._replace(right=_shaped(right, shape[: op.batch_rank] + fixed(matrix)))


def _capacity(loop: TileLoop, spec: CardSpec) -> Capacity:
    """The largest tile that fits. A GEMM's accumulators shrink until it has a useful depth."""
    room = room_bytes(spec)
    if isinstance(loop.head, PagedAttention):
        tokens = max(_PAGED_ROWS // loop.expression.shape[3], 1)
        for shift in range(_PAGED_ROWS.bit_length()):
            capacity = Capacity(max(tokens >> shift, 1), max(_PAGED_BLOCKS >> shift, 1))
            if needed_bytes(loop, capacity) <= room and sums_bytes(loop, capacity) <= spec.im_bytes:
                return capacity
        raise NotLoopableError
    if not isinstance(loop.head, Product):
        return Capacity(min(room // needed_bytes(loop, Capacity(1)), MAX_ELEMENTS))
    rows, panels = _ROWS, _PANELS
    while True:
        none, one = (needed_bytes(loop, Capacity(rows, panels, depth)) for depth in (0, 1))
        depth = min((room - none) // (one - none), MAX_DEPTH)
        fits = sums_bytes(loop, Capacity(rows, panels)) <= spec.im_bytes
        least = loop.head.word.depth if loop.head.encoding else 1
        if fits and depth >= max(_LEAST_DEPTH if rows > 1 else 1, least):
            return Capacity(rows, panels, depth)
        if rows == 1:
            raise NotLoopableError
        rows, panels = rows // 2, max(panels // 2, 1)
