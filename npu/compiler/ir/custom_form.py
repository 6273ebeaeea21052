"""A traced custom kernel: what each NPC does, with no Python left in it.

This is the "kernels" section of a .stcm file, which every later release must read, so the names of
its fields and tags are fixed. It has no addresses, phases or instructions: `npu.compiler.custom`
makes those, once the lengths are known.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from npu.isa.dtypes import DType
from npu.isa.storage.stcm import Count

MAX_FORMULA = 4000

# A number, or a formula of `dims` over the kernel's symbols and those of the loops around it.
Length = int | Annotated[str, Meta(max_length=MAX_FORMULA)]
# A position in `Definition.files`, and a line of that file.
Line = tuple[Count, Annotated[int, Meta(ge=0, lt=10**9)]]


class _Record(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Argument(_Record, frozen=True):
    """A dense tensor in DDR."""

    name: str
    dtype: DType
    shape: tuple[Length, ...]


class Allocation(_Record, frozen=True):
    line: Line
    memory: Literal["llb", "l1", "im"]
    dtype: DType
    shape: tuple[Length, ...]


class Cut(_Record, frozen=True, tag="cut"):
    """`count` elements of an axis. With no count, it takes one element and drops the axis."""

    line: Line
    axis: Count
    start: Length
    count: Length | None = None
    step: int = 1


class Reorder(_Record, frozen=True, tag="reorder"):
    line: Line
    order: tuple[Count, ...]


class Reshape(_Record, frozen=True, tag="reshape"):
    line: Line
    shape: tuple[Length, ...]


Owner = Literal["arguments", "shared", "own"]


class View(_Record, frozen=True):
    """One of the kernel's `arguments` or `shared` tiles, or of the NPC's `own`, or part of it."""

    owner: Owner
    number: Count
    steps: tuple[Cut | Reorder | Reshape, ...] = ()


class Move(_Record, frozen=True, tag="move"):
    """A copy: by sysDMA if either end is in DDR, and else by the MTE."""

    line: Line
    target: View
    source: View
    broadcast: bool = False


class Product(_Record, frozen=True, tag="product"):
    line: Line
    target: View
    left: View
    right: View
    accumulate: Length = 0


class Number(_Record, frozen=True):
    """The value with these `bits` or, if it has one, of `length`."""

    dtype: DType
    bits: Count = 0
    length: Length | None = None


class Operation(_Record, frozen=True):
    function: str
    dtype: DType
    operands: tuple[Count, ...]
    reduces: bool = False


class Compute(_Record, frozen=True, tag="compute"):
    """Values are numbered: inputs, numbers, operations. `axes` count from the last, which is -1."""

    line: Line
    target: View
    inputs: tuple[View, ...] = ()
    numbers: tuple[Number, ...] = ()
    operations: tuple[Operation, ...] = ()
    axes: tuple[int, ...] = ()


class Barrier(_Record, frozen=True, tag="barrier"):
    line: Line


class Repeat(_Record, frozen=True, tag="repeat"):
    """A loop that runs its body `count` times, with `symbol` counting from zero."""

    line: Line
    symbol: str
    count: Length
    body: tuple["Statement", ...]


class Require(_Record, frozen=True, tag="require"):
    line: Line
    condition: Length
    message: str


Statement = Move | Product | Compute | Barrier | Repeat | Require


class Body(_Record, frozen=True):
    """What one NPC does."""

    own: tuple[Allocation, ...]
    statements: tuple[Statement, ...]


class Definition(_Record, frozen=True, eq=False):
    """Its `arguments` are `input_count` inputs, and then its outputs."""

    name: str
    files: tuple[str, ...]
    line: Line
    symbols: tuple[str, ...]
    arguments: tuple[Argument, ...]
    input_count: Count
    shared: tuple[Allocation, ...]
    bodies: tuple[Body, ...]
    independent_rows: bool = False

    def __repr__(self) -> str:
        return repr(self.name)
