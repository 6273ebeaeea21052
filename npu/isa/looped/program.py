"""A looped program: one hardware loop for each kernel, with lengths that are set at launch.

Its tiles are whole tensors in DDR. Their shapes and strides are formulas of the model's symbols,
and their addresses are offsets from a buffer's base register.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, cast

from npu.hardware.spec import CardSpec
from npu.isa import dims
from npu.isa.dims import Dim, Dims
from npu.isa.dtypes import DType
from npu.isa.encodings import Encoding
from npu.isa.instructions import BYTE_TYPES, Scalar, Step, Vector, Word, multiplied_in
from npu.isa.tile import Shape, Space, Tile

MAX_ATTENTION_RANK = 8
_BASE = "%"  # No model's symbol can start so.


def buffer_tile(number: int, dtype: DType, shape: Shape) -> Tile:
    """All of a buffer."""
    return Tile.dense(Space.DDR, cast(int, dims.symbol(base_name(number))), dtype, shape)


def base_name(number: int) -> str:
    return f"{_BASE}{number}"


def buffer_of(tile: Tile) -> int:
    return base_and_offset(tile.address)[0]


@lru_cache(maxsize=1 << 14)
def base_and_offset(address: Dim) -> tuple[int, Dim]:
    """The buffer's number, and the offset in it. Raises ValueError unless there is one base."""
    (base,) = (name for name in dims.symbols(address) if name.startswith(_BASE))
    if base in dims.symbols(offset := address - dims.symbol(base)):
        raise ValueError(f"{address} is not an offset from a base")
    return int(base.removeprefix(_BASE)), offset


class Product(NamedTuple):
    """(batch..., rows..., depth...) x (batch..., depth, columns), on the MME.

    A `packed` right operand is (batch..., panels, words, size of a word), as `Matmul` takes it.
    """

    left: Tile
    right: Tile
    batch_rank: int
    packed: bool
    approximate: bool
    origin: str
    encoding: Encoding | None = None

    @property
    def sum_type(self) -> DType:
        return DType.INT32 if self.left.dtype in BYTE_TYPES else DType.FP32

    @property
    def precision(self) -> DType:
        return multiplied_in(self.left.dtype, self.right.dtype, self.encoding)

    @property
    def word(self) -> Word:
        return Word.of(self.left.dtype, self.encoding)


class Attention(NamedTuple):
    """softmax(queries x keys) x values, whose scores exist only in L1, a block of rows at a time.

    The *softmax* is any expression on the rows of the scores, which come before its `masks`. Its
    result is the weights. The depth of the queries, and the values' columns, are constants.
    """

    queries: Tile
    keys: Tile
    values: Tile
    masks: tuple[Tile, ...]
    scalars: tuple[Scalar, ...]
    steps: tuple[Step, ...]
    score_type: DType
    weight_type: DType
    batch_rank: int
    origins: tuple[str, str, str] = ("", "", "")  # Of the two products, and the softmax between.

    @property
    def first(self) -> Product:
        return Product(self.queries, self.keys, self.batch_rank, False, False, self.origins[0])

    @property
    def softmax(self) -> Vector:
        """Its inputs are the masks, and its target has no address."""
        shape = (*self.queries.shape[:-1], *self.keys.shape[-1:])
        weights, row = Tile.dense(Space.L1, 0, self.weight_type, shape), (len(shape) - 1,)
        return Vector(shape, self.masks, self.scalars, self.steps, row, weights, self.origins[1])

    @property
    def second(self) -> Product:
        weights = self.softmax.target
        return Product(weights, self.values, self.batch_rank, False, False, self.origins[2])


class PagedAttention(NamedTuple):
    """Causal attention over the `blocks` of a KV cache that each sequence's row of `table` lists.

    The shapes are those of the primitive. The softmax is online, so there may be any number of
    keys. Those after all of a sequence's `positions` have no effect, whatever their bits.
    """

    queries: Tile
    blocks: Tile
    table: Tile
    positions: Tile
    scale: float
    window: int | None


class Lookup(NamedTuple):
    """A gather of the rows of `table`."""

    table: Tile
    indices: Tile
    from_end: bool


class Update(NamedTuple):
    """A scatter. The expression's one input is the updates, and its target is the table."""

    indices: Tile
    reduction: str | None


class Capacity(NamedTuple):
    """The most that one trip takes: elements or, for a product, its rows, panels and depth.

    For attention, it is the rows, the panels of keys, and the scores of those rows with all keys.
    For paged attention, it is the tokens, and the blocks of the cache as panels.
    """

    elements: int
    panels: int = 0
    depth: int = 0
    scores: int = 0


@dataclass(frozen=True)
class TileLoop:
    """A hardware loop: one kernel on whole tensors, a tile a trip, shared among the NPCs.

    The result of a product, attention or a lookup comes before the expression's own inputs.
    """

    expression: Vector
    head: Product | Attention | PagedAttention | Lookup | Update | None
    capacity: Capacity

    @property
    def head_operands(self) -> tuple[Tile, ...]:
        masks = self.head.masks if isinstance(self.head, Attention) else ()
        return tuple(each for each in (*(self.head or ()), *masks) if isinstance(each, Tile))

    @property
    def reads(self) -> tuple[Tile, ...]:
        return (*self.head_operands, *self.expression.inputs)

    @property
    def tiles(self) -> tuple[Tile, ...]:
        return (*self.reads, self.expression.target)

    @property
    def results(self) -> Dim:
        """How many rows or elements it computes. With none, it makes no trip."""
        shape, rows = self.expression.shape, self.expression.row_axes
        return dims.product(size for axis, size in enumerate(shape) if axis not in rows)

    @property
    def form(self) -> "TileLoop":
        """Without its addresses and origins. The layers of a network share a few forms."""
        loop = self.with_tiles(lambda tile: tile.at(Space.DDR, 0))
        head = loop.head._replace(origin="") if isinstance(loop.head, Product) else loop.head
        head = head._replace(origins=("", "", "")) if isinstance(head, Attention) else head
        return TileLoop(replace(loop.expression, origin=""), head, self.capacity)

    def with_tiles(self, change: Callable[[Tile], Tile]) -> "TileLoop":
        old, head = self.expression, self.head
        inputs, target = tuple(map(change, old.inputs)), change(old.target)
        new = Vector(old.shape, inputs, old.scalars, old.steps, old.row_axes, target, old.origin)
        if head is not None:
            fields: list[Any] = [change(x) if isinstance(x, Tile) else x for x in head]
            head = type(head)(*fields)
        if isinstance(head, Attention):
            head = head._replace(masks=tuple(map(change, head.masks)))
        return TileLoop(new, head, self.capacity)


class Literal(NamedTuple):
    """A buffer that the host fills at launch: with bytes, formulas or, with None, 0, 1, 2..."""

    tile: Tile
    values: bytes | Dims | None


class Temporary(NamedTuple):
    """Those of one `slot` are never live together, and share an address."""

    tile: Tile
    slot: int


class Item(NamedTuple):
    """A buffer that is the n-th item of an input or an output, in the n-th pass of a `Repeat`."""

    tile: Tile
    whole: Tile


class Repeat(NamedTuple):
    """An outer loop round the loops from `start` on, as for a recurrent layer's time steps."""

    start: int
    passes: Dim
    items: tuple[Item, ...]


class Condition(NamedTuple):
    """A shape guard. A launch is rejected if `margin` is negative, unless `extent` is zero."""

    margin: Dim
    extent: Dim = 1


@dataclass(frozen=True)
class LoopedProgram:
    """The host binds its `inputs` and `outputs` at launch.

    An output that is also an input is *state*, which the program updates in place.

    It computes its model only at lengths that meet its `conditions`. The verifier adds its own.
    """

    spec: CardSpec
    loops: tuple[TileLoop, ...]
    inputs: tuple[Tile, ...] = ()
    outputs: tuple[Tile, ...] = ()
    literals: tuple[Literal, ...] = ()
    temporaries: tuple[Temporary, ...] = ()
    conditions: tuple[Condition, ...] = ()
    repeat: Repeat | None = None
    weights_bytes: int = 0
    foreign_bytes: int = 0  # As in `Program`.

    @property
    def items(self) -> tuple[Item, ...]:
        return self.repeat.items if self.repeat else ()

    @property
    def passes(self) -> Dim:
        return self.repeat.passes if self.repeat else 0

    @property
    def buffers(self) -> list[Tile]:
        others = (each[0] for each in (*self.literals, *self.temporaries, *self.items))
        states = self.states
        outputs = (tile for n, tile in enumerate(self.outputs) if n not in states)
        return [*self.inputs, *outputs, *others]

    @property
    def states(self) -> dict[int, int]:
        """By the position of each output that is state, its position among the inputs."""
        positions = {tile: position for position, tile in enumerate(self.inputs)}
        return {n: positions[tile] for n, tile in enumerate(self.outputs) if tile in positions}

    @property
    def repeated_from(self) -> int:
        return self.repeat.start if self.repeat else len(self.loops)


class Conditions:
    """Collects the inequalities that algebra alone does not prove."""

    def __init__(self) -> None:
        self._found: dict[Condition, None] = {}

    def at_least(self, large: Dim, small: Dim, extent: Dim = 1) -> None:
        if extent != 0 and not dims.never_negative(margin := large - small):
            self._found[Condition(margin, 1 if isinstance(extent, int) else extent)] = None

    def equal(self, a: Dim, b: Dim) -> None:
        if a != b:
            self.at_least(a, b)
            self.at_least(b, a)

    @property
    def found(self) -> tuple[Condition, ...]:
        return tuple(self._found)
