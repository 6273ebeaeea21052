"""Turns a verified program into the table of kernel calls that the dispatcher walks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np

from npu.emulator.jit.dispatcher import KERNELS, MEMORIES, SCRATCH
from npu.emulator.jit.dot_products import SIGN_BIT, flips_rows
from npu.emulator.jit.forwarding import Forwarded, forward_weights
from npu.emulator.jit.gather_kernel import GatherForm, gather_kernel
from npu.emulator.jit.loop_kernel import LoopForm, OperandForm, loop_kernel
from npu.emulator.jit.matmul_kernel import matmul_kernel
from npu.emulator.jit.target import MachineCode, Target
from npu.isa.dtypes import Array, DType
from npu.isa.instructions import (
    BYTE_TYPES,
    QUAD,
    Copy,
    Gather,
    Matmul,
    Scalar,
    Scatter,
    Step,
    Vector,
)
from npu.isa.program import Program
from npu.isa.tile import Shape, Space, Tile, dense_strides, merge_axes

_BITS = {1: DType.UINT8, 2: DType.UINT16, 4: DType.UINT32, 8: DType.UINT64}
_SCRATCH_PLACE = (SCRATCH, 0)

_Key = TypeVar("_Key")
_Layout = tuple[DType, Shape, tuple[int, ...]]
_Place = tuple[int, int]  # A memory's number, and an offset in it.


class Label(NamedTuple):
    """What a message needs to know of a call that failed."""

    origin: str
    allowed: range


@dataclass(frozen=True)
class Table:
    """It holds no address and no instruction, so it is small and any process can run it."""

    words: Array
    kernels: tuple[MachineCode, ...]
    labels: tuple[Label, ...]
    scratch_bytes: int


class _Call(NamedTuple):
    kernel: MachineCode
    parameters: tuple[int, ...]


def encode(program: Program, cpu: Target) -> Table:
    pending = iter(forward_weights(program))
    lists: list[tuple[int, int | None, list[Forwarded]]] = []
    for phase in program.phases:
        earlier = len(lists)
        lists += [(earlier, owner.npc, left) for owner in phase.lists if (left := next(pending))]

    header = [len(lists)]
    words = [0] * (1 + 3 * len(lists))
    kernels: dict[MachineCode, int] = {}
    labels: dict[Label, int] = {}
    for earlier, npc, entries in lists:
        start = len(words)
        for entry in entries:
            instruction = entry.instruction
            allowed = instruction.allowed if isinstance(instruction, Gather | Scatter) else range(0)
            label = _number(labels, Label(instruction.origin, allowed))
            places = [_place(tile, npc, program) for tile in (*entry.reads, instruction.target)]
            for (kernel, parameters), operands in _calls(cpu, entry, places, kernels):
                words += (_number(kernels, kernel), len(operands), len(parameters), label)
                words += chain(*operands, parameters)
        header += (start, len(words), earlier)
    words[: len(header)] = header
    lefts = (each.left.size for each in program.instructions() if isinstance(each, Matmul))
    scratch_bytes = max(lefts, default=0) * DType.FP32.size_bytes
    return Table(np.array(words, np.int64), tuple(kernels), tuple(labels), scratch_bytes)


def _number(numbers: dict[_Key, int], key: _Key) -> int:
    return numbers.setdefault(key, len(numbers))


def _place(tile: Tile, npc: int | None, program: Program) -> _Place:
    start = npc * program.size_of(tile.space) if npc and tile.space in (Space.L1, Space.IM) else 0
    return MEMORIES[tile.space], start + tile.address


def _layout(tile: Tile) -> _Layout:
    return tile.dtype, tile.shape, tile.strides


def _calls(
    cpu: Target, entry: Forwarded, places: list[_Place], kernels: dict[MachineCode, int]
) -> Iterator[tuple[_Call, Sequence[_Place]]]:
    instruction, target = entry.instruction, entry.instruction.target
    match instruction:
        case Copy():
            yield _copy(cpu, entry.reads[0], target), places
        case Gather() | Scatter():
            call, mover = _indexed(cpu, instruction, *entry.reads)
            yield call, (*places, (KERNELS, _number(kernels, mover) * DType.INT64.size_bytes))
        case Matmul():
            # Widening the left operand into dense rows also unfolds a convolution's windows.
            left, right = entry.reads
            if left.dtype in BYTE_TYPES:
                yield from _byte_rows(cpu, left, places[0], instruction)
            else:
                rows = (DType.FP32, left.shape, dense_strides(left.shape))
                yield _loop(cpu, left.shape, (_layout(left), rows)), (places[0], _SCRATCH_PLACE)
            yield _matmul(cpu, right, instruction), (_SCRATCH_PLACE, *places[1:])
        case Vector(shape, _, scalars, steps, row_axes):
            layouts = tuple(map(_layout, (*entry.reads, target)))
            yield _loop(cpu, shape, layouts, scalars, steps, row_axes), places


def _copy(cpu: Target, source: Tile, target: Tile) -> _Call:
    bits, shape = _BITS[target.dtype.size_bytes], target.shape
    return _loop(cpu, shape, ((bits, shape, source.strides), (bits, shape, target.strides)))


def _indexed(
    cpu: Target, instruction: Gather | Scatter, source: Tile, indices: Tile
) -> tuple[_Call, MachineCode]:
    """The call, and the kernel that it calls for each row."""
    target, scatters = instruction.target, isinstance(instruction, Scatter)
    reduction = instruction.reduction if isinstance(instruction, Scatter) else None
    new, old = (tile.along(0, range(1)) for tile in (source, target))
    if reduction:
        dtype, layouts = old.dtype, tuple(map(_layout, (old, new, old)))
        move = _loop(cpu, old.shape, layouts, (), (Step(reduction, dtype, (0, 1)),))
    else:
        dtype, move = _BITS[old.dtype.size_bytes], _copy(cpu, new, old)
    form = GatherForm(indices.dtype, scatters, reduction, dtype if old.size == 1 else None)
    steps = [tile.strides[0] * tile.dtype.size_bytes for tile in (source, target)]
    allowed = instruction.allowed
    parameters = (*indices.shape, *indices.strides, allowed.start, allowed.stop, *steps)
    return _Call(gather_kernel(cpu, form), parameters + move.parameters), move.kernel


def _byte_rows(
    cpu: Target, left: Tile, place: _Place, matmul: Matmul
) -> Iterator[tuple[_Call, Sequence[_Place]]]:
    """Unfold the left operand into rows of whole quads, with nought where it has nothing."""
    depth, pitch = matmul.depth, matmul.right.shape[2] * QUAD
    flipped = flips_rows(cpu, left.dtype, matmul.right.dtype)
    nought = (Scalar(DType.UINT8, SIGN_BIT if flipped else 0),)
    if pitch != depth:
        size = (left.size // depth * pitch,)
        yield _loop(cpu, size, ((DType.UINT8, size, (1,)),), nought), (_SCRATCH_PLACE,)
    strides = tuple(n if n < depth else n // depth * pitch for n in dense_strides(left.shape))
    layouts = ((DType.UINT8, left.shape, left.strides), (DType.UINT8, left.shape, strides))
    flip = (nought, (Step("xor", DType.UINT8, (0, 1)),)) if flipped else ((), ())
    yield _loop(cpu, left.shape, layouts, *flip), (place, (SCRATCH, matmul.lead))


def _matmul(cpu: Target, right: Tile, matmul: Matmul) -> _Call:
    batch, panels, depth, _ = right.shape
    sizes = (batch, matmul.target.shape[1], depth, panels)
    parameters = (*sizes, *right.strides[:3], *matmul.target.strides[:2], matmul.accumulate)
    return _Call(matmul_kernel(cpu, matmul.left.dtype.in_registers, right.dtype), parameters)


@lru_cache(maxsize=4096)
def _loop(
    cpu: Target,
    shape: Shape,
    layouts: tuple[_Layout, ...],
    scalars: tuple[Scalar, ...] = (),
    steps: tuple[Step, ...] = (),
    row_axes: tuple[int, ...] = (),
) -> _Call:
    broadcast = [
        [0 if size == 1 else stride for size, stride in zip(sizes, strides, strict=True)]
        for _, sizes, strides in layouts
    ]
    flags = [axis in row_axes for axis in range(len(shape))]
    sizes, strides, in_row = merge_axes(shape, broadcast, flags)
    operands = tuple(
        OperandForm(dtype, any(np.compress(in_row, each)), each[-1] != 0)
        for (dtype, _, _), each in zip(layouts, strides, strict=True)
    )
    contiguous = all(each[-1] in (0, 1) for each in strides)
    form = LoopForm(operands, tuple(each.dtype for each in scalars), steps, in_row, contiguous)
    signed = [each.bits - (each.bits >> 63 << 64) for each in scalars]
    return _Call(loop_kernel(cpu, form), (*sizes, *sum(strides, ()), *signed))
