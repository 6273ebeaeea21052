"""The primitives: the few operations that every ONNX operator is decomposed into.

Each has `infer`, which returns its result's type or raises ValueError. Symbolic dimensions pass
every check, and are checked again once they are known. A view moves no data: its `view` method
turns its operand's tile (an address and strides) into its own.
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

from npu.compiler.ir.constants.lazy import Tensor, whole
from npu.isa import dims, functions
from npu.isa.dims import Dim, Dims, differ
from npu.isa.dtypes import Array, DType, from_numpy, tensor_type
from npu.isa.encodings import Encoding
from npu.isa.instructions import BLOCK_TOKENS, BYTE_TYPES, PANEL, Word, can_multiply
from npu.isa.tile import Shape, Space, Tile

MAX_RANK = 24
# Beyond any card's memory, and short of where offsets in bytes would overflow.
MAX_ELEMENTS = 1 << 56


class Type(NamedTuple):
    dtype: DType
    shape: Dims

    def __str__(self) -> str:
        return tensor_type(self.dtype, self.shape)


def fixed(shape: Dims) -> Shape:
    """Cast a shape to the type that tiles take. Only a looped program's may still have symbols."""
    return cast(Shape, shape)


def require(condition: object, problem: str, *types: object) -> None:
    if not condition:
        raise ValueError(problem.format(*types))


def _agree(a: Dims, b: Dims) -> bool:
    return len(a) == len(b) and not any(map(differ, a, b))


def _broadcasts(shape: Dims, to: Dims) -> bool:
    pairs = zip(shape, to, strict=False)
    return len(shape) == len(to) and not any(differ(a, 1) and differ(a, b) for a, b in pairs)


def _replaced(shape: Dims, axis: int, size: Dim) -> Dims:
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclass(frozen=True)
class Input:
    name: str
    dtype: DType
    shape: Dims

    def infer(self) -> Type:
        return Type(self.dtype, self.shape)


@dataclass(frozen=True, eq=False)
class Constant:
    """`value` may hold FP32 values in FP16. `address` is its offset in the model's weights."""

    value: Tensor
    dtype: DType
    address: int | None = None

    def infer(self) -> Type:
        stored = self.stored_type
        require(self.dtype in (stored, stored.in_registers), "the data is not of the declared type")
        return Type(self.dtype, self.value.shape)

    @property
    def data(self) -> Array:
        """All its elements. If they are lazy, this computes them each time."""
        return whole(self.value)

    @property
    def stored_type(self) -> DType:
        return from_numpy(self.value.dtype)

    @property
    def tile(self) -> Tile:
        """Where it is among the weights, once it has an address."""
        return Tile.dense(Space.WEIGHTS, self.address or 0, self.stored_type, self.value.shape)


@dataclass(frozen=True)
class Sizes:
    """A small tensor that depends on the input shapes alone, such as ONNX's Shape gives."""

    values: Dims
    dtype: DType
    shape: Shape

    def infer(self) -> Type:
        require(len(self.values) == dims.product(self.shape), "the values do not fill the shape")
        require(all(isinstance(each, Dim) for each in self.values), "an operand is not a tensor")
        return Type(self.dtype, self.shape)


@dataclass(frozen=True)
class Iota:
    """The integers from 0 up to `size`, as NumPy's `arange`."""

    size: Dim

    def infer(self) -> Type:
        return Type(DType.INT64, (self.size,))


@dataclass(frozen=True)
class Elementwise:
    """A function of the VME. Operands have one rank, and broadcast. Conversions have `to`."""

    function: str
    to: DType | None = None

    def infer(self, *operands: Type) -> Type:
        converts = self.function in functions.CONVERSIONS
        require(converts == (self.to is not None), "only a cast names a type")
        require(self.to is None or len(operands) == 1, "a cast has one operand")
        if self.to is None:
            dtype = functions.result_type(self.function, [each.dtype for each in operands])
        else:
            dtype = functions.conversion_type(self.function, operands[0].dtype, self.to)
        try:
            axes = list(zip(*(each.shape for each in operands), strict=True))
            return Type(dtype, tuple(dims.broadcast(*lengths) for lengths in axes))
        except ValueError:
            raise ValueError(f"cannot broadcast {' with '.join(map(str, operands))}") from None


@dataclass(frozen=True)
class Reduce:
    """Reduces `axes`, which are sorted, and keeps them with length one."""

    function: str
    axes: tuple[int, ...]

    def infer(self, x: Type) -> Type:
        valid = sorted(set(self.axes).intersection(range(len(x.shape))))
        require(list(self.axes) == valid, "cannot reduce axes {} of {}", self.axes, x)
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return Type(functions.reduction_type(self.function, x.dtype), shape)


@dataclass(frozen=True)
class Contract:
    """A tensor contraction: a batched GEMM whose K (the *depth*) and M may each be several axes.

    (batch..., rows..., depth...) x (batch..., depth, columns) -> (batch..., rows..., columns)

    With `packed_columns`, the right operand is prepacked as (batch..., panels, depth, PANEL).
    8-bit operands give INT32, and are packed as (batch..., panels, depth / QUAD, PANEL * QUAD).
    With an `encoding`, it is narrow weights as bytes: (panels, words, bytes of a word).
    `approximate` allows Winograd's algorithm: see the `Matmul` instruction.
    """

    batch_rank: int = 0
    depth_rank: int = 1
    packed_columns: int | None = None
    approximate: bool = False
    encoding: Encoding | None = None

    def infer(self, left: Type, right: Type) -> Type:
        batch, first_depth = self.batch_rank, len(left.shape) - self.depth_rank
        problem = ("cannot multiply {} by {}", left, right)
        require(can_multiply(left.dtype, right.dtype, self.encoding), *problem)
        require(DType.FP16 not in (left.dtype, right.dtype), *problem)
        require(not self.encoding or (self.packed_columns is not None and not batch), *problem)
        dtype = DType.INT32 if left.dtype in BYTE_TYPES else DType.FP32
        require(0 <= batch <= first_depth < len(left.shape) and right.shape, *problem)
        depth = dims.product(left.shape[first_depth:])
        columns = right.shape[-1] if self.packed_columns is None else self.packed_columns
        matrix: Dims = (depth, columns)
        if self.packed_columns is not None:
            word = Word.of(left.dtype, self.encoding)
            matrix = (dims.ceil_div(columns, PANEL), dims.ceil_div(depth, word.depth), word.size)
        require(_agree(right.shape, left.shape[:batch] + matrix), *problem)
        return Type(dtype, (*left.shape[:first_depth], columns))


@dataclass(frozen=True)
class Dequantize:
    """(values - zero) * scale, or with no scale the INT32 difference. It is never folded.

    It exists only during import, so that a GEMM can recover its integer operands: see `quantised`.
    """

    def infer(self, values: Type, zero: Type, scale: Type | None = None) -> Type:
        for each in (zero, scale or zero):
            suits = _broadcasts(each.shape, values.shape)
            require(suits, "a scale or zero point of {} does not suit {}", each, values)
        return Type((scale or zero).dtype, values.shape)


@dataclass(frozen=True)
class Gather:
    """The rows of a table that a list of indices names. Only `from_end` allows negative ones."""

    from_end: bool = True

    def infer(self, table: Type, indices: Type) -> Type:
        usable = table.shape and len(indices.shape) == 1
        usable = usable and indices.dtype in (DType.INT32, DType.INT64)
        require(usable, "cannot index {} with {}", table, indices)
        empty = table.shape[0] == 0 and differ(indices.shape[0], 0)
        require(not empty, "cannot index {}, which is empty", table)
        return Type(table.dtype, indices.shape + table.shape[1:])


@dataclass(frozen=True)
class Scatter:
    """A copy of a table, in which each update in turn replaces the row that its index names.

    With a `reduction`, it is combined with that row instead.
    """

    reduction: str | None = None

    def infer(self, table: Type, indices: Type, updates: Type) -> Type:
        rows = Gather().infer(table, indices)
        fits = rows.dtype is updates.dtype and _agree(rows.shape, updates.shape)
        require(fits, "the updates must be {}, not {}", rows, updates)
        if self.reduction is not None:
            functions.reduction_type(self.reduction, table.dtype)
        return table


@dataclass(frozen=True)
class PagedAttention:
    """Causal attention over a KV cache in blocks, which a table lists for each sequence.

    queries    (sequences, tokens, heads, group, size), and so is the result
    blocks     (count, heads, 2, BLOCK_TOKENS, size): the keys, and then the values
    table      (sequences, blocks of each)
    positions  (sequences, tokens): the last key that each token sees

    With a `window`, a token sees only so many keys, up to that one.
    """

    scale: float
    window: int | None = None

    def infer(self, queries: Type, blocks: Type, table: Type, positions: Type) -> Type:
        problem = ("cannot attend with {} to {} at {} and {}", queries, blocks, table, positions)
        require(queries.dtype is blocks.dtype is DType.FP32 and len(queries.shape) == 5, *problem)
        require(table.dtype is positions.dtype is DType.INT32 and len(table.shape) == 2, *problem)
        sequences, tokens, heads, group, size = queries.shape
        require(all(isinstance(x, int) and x > 0 for x in (heads, group, size)), *problem)
        require(blocks.shape[1:] == (heads, 2, BLOCK_TOKENS, size), *problem)
        require(table.shape[0] == sequences and positions.shape == (sequences, tokens), *problem)
        require(self.window is None or 0 < self.window < 1 << 31, "a wrong window")
        return queries


@dataclass(frozen=True)
class Scan:
    """An inclusive prefix scan along `axis`, such as a cumulative sum. It may be reassociated."""

    function: str
    axis: int

    def infer(self, x: Type) -> Type:
        require(self.function in functions.SCANS, "cannot scan with {}", self.function)
        require(0 <= self.axis < len(x.shape), "cannot scan axis {} of {}", self.axis, x)
        return Type(functions.result_type(self.function, (x.dtype, x.dtype)), x.shape)


@dataclass(frozen=True)
class Sort:
    """A stable argsort of the last axis, of which the first `count` indices are kept.

    NaN is greater than every number.
    """

    count: Dim
    descending: bool = False

    def infer(self, x: Type) -> Type:
        require(x.shape and x.dtype is not DType.FP16, "cannot sort {}", x)
        count, length = self.count, x.shape[-1]
        enough = not (isinstance(count, int) and isinstance(length, int)) or count <= length
        require(enough, "cannot take {} of {} elements", count, length)
        return Type(DType.INT64, (*x.shape[:-1], count))


@dataclass(frozen=True)
class Fourier:
    """The discrete Fourier transform: (..., points, parts) -> (..., points, 2).

    The parts are real and imaginary, or real alone. The inverse divides by the number of points.
    """

    inverse: bool = False

    def infer(self, x: Type) -> Type:
        usable = x.dtype is DType.FP32 and len(x.shape) > 1
        usable = usable and not (differ(x.shape[-1], 1) and differ(x.shape[-1], 2))
        require(usable, "cannot transform {}: it must be FP32, with a last axis of 1 or 2", x)
        require(x.shape[-2] != 0, "cannot transform {}, which has no points", x)
        return Type(x.dtype, (*x.shape[:-1], 2))


@dataclass(frozen=True)
class Concat:
    axis: int

    def infer(self, first: Type, *others: Type) -> Type:
        axis, total = self.axis, first.shape[self.axis]
        for other in others:
            alike = _agree(_replaced(first.shape, axis, 1), _replaced(other.shape, axis, 1))
            require(alike and first.dtype is other.dtype, "cannot join {} and {}", first, other)
            total += other.shape[axis]
        require(axis >= 0, "a negative axis")
        return Type(first.dtype, _replaced(first.shape, axis, total))


@dataclass(frozen=True)
class Reshape:
    shape: Dims

    def infer(self, x: Type) -> Type:
        same = not differ(dims.product(x.shape), dims.product(self.shape))
        require(same, "cannot reshape {} to {}", x, list(self.shape))
        return Type(x.dtype, self.shape)

    def view(self, tile: Tile) -> Tile | None:
        return tile.reshaped(fixed(self.shape))


@dataclass(frozen=True)
class Transpose:
    order: tuple[int, ...]

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(map(self.order.index, range(len(self.order))))

    def infer(self, x: Type) -> Type:
        valid = sorted(self.order) == list(range(len(x.shape)))
        require(valid, "cannot put the axes of {} in the order {}", x, list(self.order))
        return Type(x.dtype, tuple(x.shape[axis] for axis in self.order))

    def view(self, tile: Tile) -> Tile:
        return tile.transposed(self.order)


@dataclass(frozen=True)
class Broadcast:
    shape: Dims

    def infer(self, x: Type) -> Type:
        require(_broadcasts(x.shape, self.shape), "cannot broadcast {} to {}", x, list(self.shape))
        return Type(x.dtype, self.shape)

    def view(self, tile: Tile) -> Tile:
        return tile.broadcast(fixed(self.shape))


@dataclass(frozen=True)
class Slice:
    axis: int
    start: Dim
    size: Dim
    step: Dim = 1

    def infer(self, x: Type) -> Type:
        require(self.axis >= 0 and self.step != 0, "a negative axis, or a step of zero")
        length = x.shape[self.axis]
        if isinstance(length, int) and isinstance(self.size, int) and self.size > 0:
            for index in (self.start, self.start + (self.size - 1) * self.step):
                inside = not isinstance(index, int) or 0 <= index < length
                require(inside, "index {} is out of range on axis {} of {}", index, self.axis, x)
        return Type(x.dtype, _replaced(x.shape, self.axis, self.size))

    def view(self, tile: Tile) -> Tile:
        start, size, step = fixed((self.start, self.size, self.step))
        step = 1 if size in (0, 1) else step
        return tile.sliced(self.axis, 0 if size == 0 else start, size, step)


@dataclass(frozen=True)
class Window:
    """im2col as a view: (batch, space..., channels) -> (batch, output..., window..., channels)."""

    sizes: Shape
    steps: tuple[int, ...]
    dilations: tuple[int, ...]

    def _output_shape(self, space: Dims) -> Dims:
        axes = zip(space, self.sizes, self.steps, self.dilations, strict=True)
        return tuple(
            (n - (size - 1) * dilation - 1) // step + 1 for n, size, step, dilation in axes
        )

    def infer(self, x: Type) -> Type:
        require(min(self.sizes + self.steps + self.dilations) > 0, "a window must be positive")
        output = self._output_shape(x.shape[1:-1])
        fits = all(not isinstance(count, int) or count > 0 for count in output)
        require(fits, "a window of {} does not fit in {}", list(self.sizes), list(x.shape[1:-1]))
        return Type(x.dtype, (x.shape[0], *output, *self.sizes, x.shape[-1]))

    def view(self, tile: Tile) -> Tile:
        batch, *space, channel = tile.strides
        between = [stride * step for stride, step in zip(space, self.steps, strict=True)]
        within = [stride * dilation for stride, dilation in zip(space, self.dilations, strict=True)]
        shape = fixed(self.infer(Type(tile.dtype, tile.shape)).shape)
        return tile.viewed(shape, (batch, *between, *within, channel))


View = Reshape | Transpose | Broadcast | Slice | Window
Movement = View | Concat | Gather | Scatter
ConstantLike = Constant | Sizes | Iota  # Their values depend on the inputs' shapes at most.
Fusable = Elementwise | Reduce | Contract
Primitive = (
    Input | ConstantLike | Movement | Fusable | Scan | Sort | Fourier | Dequantize | PagedAttention
)


def accumulates(op: object) -> bool:
    """Whether it builds each result up from earlier ones, which FP16 would round every time."""
    return isinstance(op, Scan) or (isinstance(op, Scatter) and op.reduction is not None)
