"""The five instructions. `npu.emulator.reference` defines what each one does.

Each carries its `origin`: the name of the model's node that it helps to compute.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npu.isa.dtypes import Array, DType
from npu.isa.encodings import PANEL as PANEL
from npu.isa.encodings import Encoding
from npu.isa.functions import allowed_indices
from npu.isa.tile import Shape, Tile

QUAD = 4  # The MME takes this many depths of 8-bit operands at a time.
BLOCK_TOKENS = PANEL  # In a block of a KV cache, whose keys are thus one panel.
BYTE_TYPES = (DType.INT8, DType.UINT8)
MAX_VECTOR_INPUTS = 15
MAX_VECTOR_STEPS = 128


class Word(NamedTuple):
    """The unit of a packed panel: so many depths of all its columns, in `size` elements."""

    depth: int
    size: int

    @classmethod
    def of(cls, left: DType, encoding: Encoding | None = None) -> "Word":
        if encoding:
            return cls(encoding.depth, encoding.word_bytes)
        return cls(QUAD, PANEL * QUAD) if left in BYTE_TYPES else cls(1, PANEL)

    def holding(self, depths: range) -> range:
        """The words that have these depths."""
        return range(depths.start // self.depth, -(-depths.stop // self.depth))


def can_multiply(left: DType, right: DType, encoding: Encoding | None) -> bool:
    if encoding:
        return encoding.is_valid and (left.in_registers, right) == (DType.FP32, DType.UINT8)
    of_floats = left.in_registers is right.in_registers is DType.FP32
    return of_floats or (left in BYTE_TYPES and right in BYTE_TYPES)


def multiplied_in(left: DType, right: DType, encoding: Encoding | None) -> DType:
    """The precision that a product's multiply-adds are counted in: INT8, FP16 or FP32."""
    if left in BYTE_TYPES or (encoding and encoding.quantises_rows):
        return DType.INT8
    return DType.FP16 if left is DType.FP16 and (encoding or right is left) else DType.FP32


@dataclass(frozen=True, slots=True)
class Copy:
    """sysDMA or MTE: a strided copy between tiles of one shape and type.

    A `broadcast` is a load from LLB that NPCs of the phase make together, and that LLB serves once:
    the n-th in each list that has any is the same.
    """

    source: Tile
    target: Tile
    origin: str = ""
    broadcast: bool = False

    @property
    def reads(self) -> tuple[Tile, ...]:
        return (self.source,)


@dataclass(frozen=True, slots=True)
class Gather:
    """sysDMA or MTE: `target[i] = table[indices[i]]`.

    Negative indices count from the end or, without `from_end`, are out of range.
    """

    table: Tile
    indices: Tile
    target: Tile
    origin: str = ""
    from_end: bool = True

    @property
    def reads(self) -> tuple[Tile, ...]:
        return (self.table, self.indices)

    @property
    def allowed(self) -> range:
        return allowed_indices(self.table.shape[0], self.from_end)


@dataclass(frozen=True, slots=True)
class Scatter:
    """The outgoing sysDMA: `target[indices[i]] = updates[i]`, for each `i` in turn.

    Negative indices count from the end. With a `reduction`, an update is combined with the row
    that is there.
    """

    updates: Tile
    indices: Tile
    target: Tile
    reduction: str | None
    origin: str = ""

    @property
    def reads(self) -> tuple[Tile, ...]:
        return (self.updates, self.indices)

    @property
    def allowed(self) -> range:
        return allowed_indices(self.target.shape[0])


@dataclass(frozen=True, slots=True)
class Matmul:
    """MME: a batched GEMM, summed into IM in FP32, or for bytes in INT32.

    `right` is (batch, panels, depth, PANEL) and `target` is (batch, rows, panels * PANEL). `left`
    has any shape, and is read in row-major order as (batch, rows, depth). So a convolution is
    this instruction on overlapping windows of an image (implicit im2col).

    With bytes, `right` is (batch, panels, quads, PANEL * QUAD): a column's four depths lie side by
    side. The depth of `left` starts `lead` places into the first quad and ends in the last; the
    other places of those two count for nothing.

    With an `encoding`, `left` is floats and `right` is the bytes of narrow weights, which the MME
    widens: (1, panels, words, bytes of a word). `lead` counts places of a word, as of a quad.

    One that is `approximate` allows a fast algorithm, Winograd's, whose rounding errors are larger
    and come from neighbouring windows too: a sum that should be exactly zero may not be.
    """

    left: Tile
    right: Tile
    target: Tile
    accumulate: bool
    origin: str = ""
    lead: int = 0
    approximate: bool = False
    encoding: Encoding | None = None

    @property
    def reads(self) -> tuple[Tile, ...]:
        return (self.left, self.right)

    @property
    def depth(self) -> int:
        return self.left.size // (self.target.shape[0] * self.target.shape[1])

    @property
    def macs(self) -> int:
        return self.target.size * self.depth


class Scalar(NamedTuple):
    """A number held in the instruction itself."""

    dtype: DType
    bits: int

    @classmethod
    def of(cls, value: Array) -> "Scalar":
        dtype = DType.of(value).in_registers
        return cls(dtype, int.from_bytes(value.astype(dtype.numpy).tobytes(), "little"))

    @property
    def value(self) -> Array:
        data = (self.bits % (1 << 64)).to_bytes(8, "little")
        return np.frombuffer(data, self.dtype.numpy, count=1).reshape(())


class Step(NamedTuple):
    """One function of earlier values or, if `reduces`, a reduction of one over the row."""

    function: str
    dtype: DType
    operands: tuple[int, ...]
    reduces: bool = False


@dataclass(frozen=True, slots=True)
class Vector:
    """VME: a fused expression over `shape`, to which the inputs broadcast.

    Values are numbered: the inputs, the scalars, then the steps. The last goes to `target`.
    A *row* is all the elements along `row_axes`. The target has the whole shape or, for a value
    that is the same throughout a row, length one on those axes.

    If the last step is `saturate`, the launch counts the elements of the target that it clipped.
    """

    shape: Shape
    inputs: tuple[Tile, ...]
    scalars: tuple[Scalar, ...]
    steps: tuple[Step, ...]
    row_axes: tuple[int, ...]
    target: Tile
    origin: str = ""

    @property
    def reads(self) -> tuple[Tile, ...]:
        return self.inputs

    @property
    def counts_clipping(self) -> bool:
        return ends_in_saturate(self.steps)


Instruction = Copy | Gather | Scatter | Matmul | Vector


def padded_columns(columns: int) -> int:
    """In whole panels."""
    return -(-columns // PANEL) * PANEL


def ends_in_saturate(steps: Sequence[Step]) -> bool:
    return bool(steps) and steps[-1].function == "saturate"


def varies_along_row(leaves: Sequence[bool], steps: Sequence[Step]) -> list[bool]:
    """For each value of an expression, whether it does, given that for its inputs and scalars."""
    varies = list(leaves)
    for step in steps:
        varies.append(not step.reduces and any(varies[each] for each in step.operands))
    return varies
