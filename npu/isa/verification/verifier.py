"""Proves, before anything runs, that a program is well formed and stays inside its memories.

`races` and `initialisation` prove that its result depends on nothing but its inputs and constants.
"""

import math
from dataclasses import fields
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from typing import get_args

from npu.errors import ProgramError
from npu.isa import functions
from npu.isa.disassembler import format_instruction
from npu.isa.dtypes import DType
from npu.isa.instructions import (
    BYTE_TYPES,
    MAX_VECTOR_INPUTS,
    MAX_VECTOR_STEPS,
    PANEL,
    Copy,
    Gather,
    Instruction,
    Matmul,
    Scalar,
    Scatter,
    Step,
    Vector,
    Word,
    can_multiply,
    varies_along_row,
)
from npu.isa.program import DMA_IN, DMA_OUT, InstructionList, Program
from npu.isa.tile import NPC_SPACES, STRIDE_LIMIT, Shape, Space, Tile
from npu.isa.verification.initialisation import find_uninitialised_use
from npu.isa.verification.races import find_race

MAX_RANK = 32
# Strides of zero let a tile have far more elements than bytes. This bounds one instruction's work.
MAX_ELEMENTS = 1 << 26
# NumPy refuses even a view or an empty array whose lengths would overflow an offset in bytes.
_MAX_SPAN = 1 << 59

_DMA_ROUTES = {
    DMA_IN: {(Space.WEIGHTS, Space.LLB), (Space.DDR, Space.LLB)},
    DMA_OUT: {(Space.LLB, Space.DDR)},
}
_MTE_ROUTES = {(Space.LLB, Space.L1), (Space.L1, Space.LLB), (Space.L1, Space.L1)}
# Layers repeat, and so do NPCs: most instructions are an earlier one under another origin.
_BESIDES_ORIGIN = {
    cls: attrgetter("__class__", *(x.name for x in fields(cls) if x.name != "origin"))
    for cls in get_args(Instruction)
}


def verify(program: Program) -> None:
    """Raise ProgramError unless the program is safe to run and gives one result."""
    sizes = {space: program.size_of(space) for space in Space}
    try:
        _check_host_interface(program)
    except ValueError as error:
        raise ProgramError(f"invalid program: {error}") from None
    proven: dict[str, set[object]] = {name: set() for name in (DMA_IN, DMA_OUT, "npc")}
    for number, phase in enumerate(program.phases):
        if len(phase.npcs) > program.spec.npcs_per_cluster:
            raise ProgramError(f"invalid program: phase {number} has more lists than NPCs")
        for owner in phase.lists:
            known = proven[owner.name if owner.npc is None else "npc"]
            for instruction in owner.instructions:
                if (form := _BESIDES_ORIGIN[type(instruction)](instruction)) in known:
                    continue
                try:
                    check_instruction(instruction, owner, sizes)
                except ValueError as error:
                    where = f"phase {number}, {owner.name}"
                    can_show = all(map(_has_rank, (instruction.target, *instruction.reads)))
                    text = f": {format_instruction(instruction)}" if can_show else ""
                    raise ProgramError(f"invalid program: {where}: {error}{text}") from None
                known.add(form)
        broadcasts = (
            [each for each in own if isinstance(each, Copy) and each.broadcast]
            for own in phase.npcs
        )
        if any(ours != theirs for ours, theirs in pairwise(filter(None, broadcasts))):
            raise ProgramError(f"invalid program: phase {number}: the NPCs' broadcasts differ")
        if race := find_race(phase):
            raise ProgramError(f"invalid program: phase {number}: {race}")
    if problem := find_uninitialised_use(program):
        raise ProgramError(f"invalid program: {problem}")


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _has_rank(tile: Tile) -> bool:
    return len(tile.shape) == len(tile.strides) <= MAX_RANK


def _check_host_interface(program: Program) -> None:
    held_bytes = program.weights_bytes - program.foreign_bytes
    require(min(program.ddr_bytes, program.foreign_bytes, held_bytes) >= 0, "a negative size")
    require(max(map(program.size_of, Space)) <= _MAX_SPAN, "an oversized memory")
    needed_bytes = program.ddr_bytes + held_bytes
    require(needed_bytes <= program.spec.ddr_bytes, "it needs more DDR than a cluster has")
    for tile in program.inputs + program.outputs:
        require(
            _has_rank(tile)
            and tile == Tile.dense(Space.DDR, tile.address, tile.dtype, tile.shape)
            and min(tile.shape, default=0) >= 0
            and math.prod(size or 1 for size in tile.shape) <= _MAX_SPAN
            and 0 <= tile.address <= program.ddr_bytes - tile.size_bytes,
            "an input or output is not a dense tile inside DDR",
        )
    for address, data in program.literals:
        require(0 <= address <= program.ddr_bytes - len(data), "a literal overruns DDR")


def check_instruction(
    instruction: Instruction, owner: InstructionList, sizes: dict[Space, int]
) -> None:
    """Raises ValueError. `sizes` are those of the memories."""
    target = instruction.target
    start, end = _check_tile(target, sizes)
    require(_is_one_to_one(target.shape, target.strides), "the target overlaps itself")
    for tile in instruction.reads:
        low, high = _check_tile(tile, sizes)
        apart = tile.space is not target.space or high <= start or end <= low
        require(apart, "the target overlaps an operand")

    if isinstance(instruction, Copy | Gather | Scatter):
        routes = _DMA_ROUTES.get(owner.name, _MTE_ROUTES)
        for tile in instruction.reads:
            if (tile.space, target.space) not in routes:
                raise ValueError(f"{owner.name} has no link from {tile.space} to {target.space}")
    else:
        require(owner.npc is not None, "a sysDMA cannot compute")

    match instruction:
        case Copy(source):
            require(source.shape == target.shape, "the shapes differ")
            require(source.dtype is target.dtype, "the types differ")
            is_load = source.space is Space.LLB and target.space is Space.L1
            require(is_load or not instruction.broadcast, "a broadcast goes from LLB to L1")
        case Gather(table, indices):
            check_rows(table, indices, target.shape)
            require(table.dtype is target.dtype, "the types differ")
            require(table.size <= _MAX_SPAN, "too many elements")  # Only listed rows are read.
        case Scatter(updates, indices, _, reduction):
            require(owner.name == DMA_OUT, f"only {DMA_OUT} can scatter")
            check_rows(target, indices, updates.shape)
            require(target.dtype is updates.dtype, "the types differ")
            require(updates.size <= MAX_ELEMENTS, "too many elements")
            check_reduction(reduction, target)
        case Matmul():
            _check_matmul(instruction)
        case Vector():
            _check_vector(instruction)


def check_rows(table: Tile, indices: Tile, rows: Shape) -> None:
    """That `rows` is the shape of the table's rows at these indices."""
    require(len(indices.shape) == 1 and table.shape, "a wrong rank")
    require(indices.dtype in (DType.INT32, DType.INT64), "indices must be INT32 or INT64")
    require(rows == indices.shape + table.shape[1:], "the shapes differ")


def check_reduction(reduction: str | None, table: Tile) -> None:
    if reduction is not None:
        require(table.dtype is not DType.FP16, "a scatter cannot accumulate in FP16")
        functions.reduction_type(reduction, table.dtype)


def _check_tile(tile: Tile, sizes: dict[Space, int]) -> tuple[int, int]:
    _check_layout(tile.shape, tile.strides)
    start, end = tile.extent
    if start < 0 or end > sizes[tile.space]:
        raise ValueError(f"bytes {start} to {end} overrun the {sizes[tile.space]} of {tile.space}")
    require(tile.address % tile.dtype.size_bytes == 0, "a misaligned address")
    return start, end


@lru_cache(maxsize=4096)
def _check_layout(shape: Shape, strides: tuple[int, ...]) -> None:
    require(len(shape) == len(strides) <= MAX_RANK, "a wrong rank")
    require(all(size > 0 for size in shape), "an empty tile")
    require(all(abs(stride) < STRIDE_LIMIT for stride in strides), "an oversized stride")


@lru_cache(maxsize=4096)
def _is_one_to_one(shape: Shape, strides: tuple[int, ...]) -> bool:
    """Whether each axis steps over all that the finer ones cover."""
    covered = 1
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < covered:
            return False
        covered += (size - 1) * stride
    return True


def _check_matmul(matmul: Matmul) -> None:
    left, right, target = matmul.left, matmul.right, matmul.target
    require(left.space is right.space is Space.L1, "the MME reads L1")
    require(can_multiply(left.dtype, right.dtype, matmul.encoding), "a wrong type")
    of_floats, word = left.dtype not in BYTE_TYPES, Word.of(left.dtype, matmul.encoding)
    sums = DType.FP32 if of_floats else DType.INT32
    require(target.space is Space.IM and target.dtype is sums, f"the MME writes {sums.name} to IM")
    require(len(right.shape) == 4 and len(target.shape) == 3, "a wrong rank")
    batch, panels, words, width = right.shape
    rows, depth = target.shape[1], matmul.depth
    whole = width == word.size and right.strides[3] == target.strides[2] == 1
    require(whole, "a broken panel")
    require(target.shape == (batch, rows, panels * PANEL), "the shapes differ")
    require(left.size == batch * rows * depth, "the shapes differ")
    require(batch == 1 or not matmul.encoding, "encoded weights have a batch")
    require(0 <= matmul.lead < word.depth, "a wrong lead")
    require(words == -(-(matmul.lead + depth) // word.depth), "the shapes differ")
    tails = (math.prod(left.shape[axis:]) for axis in range(len(left.shape) + 1))
    require(of_floats or depth in tails, "an axis is part rows and part depth")
    require(max(left.size, right.size) <= MAX_ELEMENTS, "too many elements")


def _check_vector(vector: Vector) -> None:
    require(all(tile.space in NPC_SPACES for tile in vector.inputs), "the VME reads L1 or IM")
    require(vector.target.space is Space.L1, "the VME writes L1")
    _check_layout(vector.shape, (0,) * len(vector.shape))
    require(math.prod(vector.shape) <= MAX_ELEMENTS, "too many elements")
    check_expression(vector, vector.target.shape)


def check_expression(vector: Vector, target: Shape, first: tuple[DType, ...] = ()) -> None:
    """Its inputs follow values of the types `first`. Formulas agree only if they are the same."""
    inputs, scalars, steps = vector.inputs, vector.scalars, vector.steps
    types = _check_steps(first + tuple(tile.dtype for tile in inputs), scalars, steps)
    require(types[-1] is vector.target.dtype.in_registers, "the target has the wrong type")
    shapes = tuple(tile.shape for tile in inputs)
    _check_shapes(vector.shape, shapes, len(scalars), steps, vector.row_axes, target)


@lru_cache(maxsize=1024)
def _check_steps(
    inputs: tuple[DType, ...], scalars: tuple[Scalar, ...], steps: tuple[Step, ...]
) -> list[DType]:
    """The type of each value, in registers."""
    require(len(inputs) <= MAX_VECTOR_INPUTS, "too many inputs")
    require(max(len(steps), len(scalars) // 3) <= MAX_VECTOR_STEPS, "too many steps")
    require(inputs or scalars, "nothing to compute")
    for dtype, bits in scalars:
        limit = 2 if dtype is DType.BOOL else 1 << 8 * dtype.size_bytes
        require(dtype is not DType.FP16 and 0 <= bits < limit, "a malformed scalar")
    types = [dtype.in_registers for dtype in inputs] + [scalar.dtype for scalar in scalars]
    for step in steps:
        require(all(0 <= each < len(types) for each in step.operands), "an undefined value")
        operands = [types[each] for each in step.operands]
        if step.reduces or step.function in functions.CONVERSIONS:
            require(len(operands) == 1, "a wrong number of operands")
        if step.reduces:
            dtype = functions.reduction_type(step.function, operands[0])
        elif step.function in functions.CONVERSIONS:
            dtype = functions.conversion_type(step.function, operands[0], step.dtype)
        else:
            dtype = functions.result_type(step.function, operands)
        require(dtype is step.dtype, "a step has the wrong type")
        types.append(dtype.in_registers)
    return types


@lru_cache(maxsize=1024)
def _check_shapes(
    shape: Shape,
    inputs: tuple[Shape, ...],
    scalar_count: int,
    steps: tuple[Step, ...],
    row_axes: tuple[int, ...],
    target: Shape,
) -> None:
    require(list(row_axes) == sorted(set(row_axes) & set(range(len(shape)))), "a wrong row axis")
    for each in inputs:
        require(len(each) == len(shape), "a wrong rank")
        require(all(a in (1, b) for a, b in zip(each, shape, strict=True)), "the shapes differ")
    if target != shape:
        per_row = tuple(1 if axis in row_axes else size for axis, size in enumerate(shape))
        require(target == per_row, "the shapes differ")
        varies = [any(each[axis] != 1 for axis in row_axes) for each in inputs]
        varies = varies_along_row(varies + [False] * scalar_count, steps)
        require(not varies[-1], "a whole row goes to one element")
