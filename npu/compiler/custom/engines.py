"""Instruction selection for one statement of a custom kernel, whose operands are resolved."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npu.compiler.custom.tiles import Allocator, Evaluate, MisuseError, Operand
from npu.compiler.ir.custom_form import Compute, Line, Move, Number, Product
from npu.isa.dtypes import tensor_type
from npu.isa.instructions import (
    BYTE_TYPES,
    PANEL,
    QUAD,
    Copy,
    Instruction,
    Matmul,
    Scalar,
    Step,
    Vector,
)
from npu.isa.tile import Shape, Space, Tile


class LoweredStatement(NamedTuple):
    """One execution of a statement: its operands, and the instructions for it."""

    line: Line
    target: Operand
    reads: Sequence[Operand]
    instructions: Sequence[Instruction]


def _type(tile: Tile) -> str:
    return tensor_type(tile.dtype, tile.shape)


def moving(move: Move, target: Operand, source: Operand, origin: str) -> LoweredStatement:
    if _type(target.tile) != _type(source.tile):
        problem = f"cannot copy {_type(source.tile)} to {_type(target.tile)}"
        raise MisuseError(move.line, f"{problem}: a copy keeps the shape and the type")
    copy = Copy(source.tile, target.tile, origin, move.broadcast)
    return LoweredStatement(move.line, target, [source], [copy])


def multiplying(
    product: Product, target: Operand, left: Operand, right: Operand, adds: bool, origin: str
) -> LoweredStatement:
    """A GEMM. For 8-bit types K is in quads: the right operand is (depth / 4, columns, 4)."""
    sums, a, b = target.tile, left.tile, right.tile
    given = f"cannot multiply {_type(a)} by {_type(b)} into {_type(sums)}"
    if len(sums.shape) != 2 or len(a.shape) != 2:
        raise MisuseError(product.line, f"{given}: they must be matrices")
    (rows, depth), columns = a.shape, sums.shape[1]
    of_bytes = b.dtype in BYTE_TYPES
    expected = (-(-depth // QUAD), columns, QUAD) if of_bytes else (depth, columns)
    if b.shape != expected or sums.shape[0] != rows:
        wanted = f"{list(expected)} on the right, and sums of [{rows}, {columns}]"
        raise MisuseError(product.line, f"{given}: that takes {wanted}")
    if not sums.size or (adds and not depth):
        return LoweredStatement(product.line, target, [], [])
    if not depth:
        raise MisuseError(product.line, f"{given}: the depth is zero")
    if columns % PANEL:
        raise MisuseError(product.line, f"{given}: the columns must be a multiple of {PANEL}")
    if b.strides[1:] != ((QUAD, 1) if of_bytes else (1,)) or sums.strides[1] != 1:
        problem = "the columns of the right operand and of the sums must lie side by side"
        raise MisuseError(product.line, f"{given}: {problem}; a copy can transpose")
    width = PANEL * b.strides[1]
    panels = b.viewed((1, columns // PANEL, b.shape[0], width), (0, width, b.strides[0], 1))
    batch_of_a, batch_of_sums = (x.viewed((1, *x.shape), (0, *x.strides)) for x in (a, sums))
    matmul = Matmul(batch_of_a, panels, batch_of_sums, adds, origin)
    reads = [left, right, target] if adds else [left, right]
    return LoweredStatement(product.line, target, reads, [matmul])


def computing(
    compute: Compute,
    target: Operand,
    inputs: Sequence[Operand],
    evaluate: Evaluate,
    own: Allocator,
    origin: str,
) -> LoweredStatement:
    """The VME cannot write where it reads, so such a result goes through a temporary in L1."""
    rank = max(len(each.tile.shape) for each in (target, *inputs))
    if not all(-rank <= axis < 0 for axis in compute.axes):
        raise MisuseError(compute.line, "a reduction over an axis that is not there")
    axes = tuple(sorted(axis + rank for axis in compute.axes))
    result, *tiles = (_with_rank(each.tile, rank) for each in (target, *inputs))
    shape = _whole_shape(compute, result.shape, [each.shape for each in tiles], axes)
    if not result.size:
        return LoweredStatement(compute.line, target, [], [])
    if 0 in shape:
        raise MisuseError(compute.line, "a reduction of no elements")
    scalars = tuple(_scalar(each, evaluate) for each in compute.numbers)
    steps = tuple(Step(x.function, x.dtype, x.operands, x.reduces) for x in compute.operations)
    temporary = result
    if any(each.storage is target.storage and _overlap(each.tile, result) for each in inputs):
        dense = Tile.dense(Space.L1, 0, result.dtype, result.shape)
        what = "a copy of this result, which replaces its operand,"
        temporary = own.next(dense, compute.line, what)
    vector = Vector(shape, tuple(tiles), scalars, steps, axes, temporary, origin)
    moved = [] if temporary is result else [Copy(temporary, result, origin)]
    return LoweredStatement(compute.line, target, inputs, [vector, *moved])


def _with_rank(tile: Tile, rank: int) -> Tile:
    more = rank - len(tile.shape)
    return tile.viewed((1,) * more + tile.shape, (0,) * more + tile.strides)


def _overlap(a: Tile, b: Tile) -> bool:
    return a.extent[0] < b.extent[1] and b.extent[0] < a.extent[1]


def _whole_shape(
    compute: Compute, target: Shape, inputs: list[Shape], axes: tuple[int, ...]
) -> Shape:
    """The instruction's shape. Raises MisuseError unless NumPy's rules give the same meaning."""

    def joined(*shapes: Shape) -> Shape:
        lengths = [set(each) - {1} or {1} for each in zip(*shapes, strict=True)]
        if any(len(each) > 1 for each in lengths):
            listed = " with ".join(str(list(each)) for each in dict.fromkeys(shapes))
            raise MisuseError(compute.line, f"cannot broadcast {listed}")
        return tuple(map(min, lengths))

    shape = joined(target, *inputs)
    values = inputs + [(1,) * len(shape)] * len(compute.numbers)
    for operation in compute.operations:
        value = joined(*(values[each] for each in operation.operands))
        if operation.reduces:
            if any(value[axis] != shape[axis] for axis in axes):
                problem = f"a reduction of {list(value)} in an expression of {list(shape)}"
                raise MisuseError(compute.line, f"{problem}; assign it to a tile of its own first")
            value = tuple(1 if axis in axes else size for axis, size in enumerate(value))
        values.append(value)
    if joined(target, values[-1]) != target:
        raise MisuseError(compute.line, f"cannot assign {list(values[-1])} to {list(target)}")
    return shape


def _scalar(number: Number, evaluate: Evaluate) -> Scalar:
    if number.length is None:
        return Scalar(number.dtype, number.bits)
    return Scalar.of(np.array(evaluate(number.length), number.dtype.numpy))
