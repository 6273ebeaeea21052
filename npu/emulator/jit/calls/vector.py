"""Selects native kernels for the VME's expressions, and for copies, gathers and scatters."""

from dataclasses import replace
from functools import lru_cache, partial

from npu.emulator.jit.calls.call import Work
from npu.emulator.jit.kernels.expression import LoopForm, OperandForm
from npu.emulator.jit.kernels.gather import GatherForm, gather_kernel
from npu.emulator.jit.kernels.loop import loop_kernel
from npu.emulator.jit.kernels.transpose import block_for, transpose_kernel
from npu.emulator.jit.kernels.window import window_form, window_kernel
from npu.emulator.jit.llvm.arithmetic import POLYNOMIALS
from npu.emulator.jit.llvm.target import MAX_LANES, MachineCode, Target
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.instructions import Scalar, Step
from npu.isa.tile import Shape, Tile, merge_axes

_BITS = {1: DType.UINT8, 2: DType.UINT16, 4: DType.UINT32, 8: DType.UINT64}
_INTERLEAVED = 2

Layout = tuple[DType, Shape, tuple[int, ...]]


def layout_of(tile: Tile) -> Layout:
    return tile.dtype, tile.shape, tile.strides


def copy_work(cpu: Target, source: Tile, target: Tile) -> Work:
    bits = _BITS[target.dtype.size_bytes]
    return _copy_work(cpu, bits, target.shape, source.strides, target.strides)


@lru_cache(maxsize=4096)
def _copy_work(cpu: Target, bits: DType, shape: Shape, *layouts: tuple[int, ...]) -> Work:
    """A copy may go in any order, so its innermost loop is the target's finest axis."""
    axes = sorted(zip(shape, *layouts, strict=True), key=lambda axis: -abs(dims.typical(axis[2])))
    sizes, *strides = zip(*axes or [(1, 1, 1)], strict=True)
    sizes, (reads, writes), _ = merge_axes(sizes, strides, [False] * len(sizes))
    plain = partial(loop_work, cpu, sizes, ((bits, sizes, reads), (bits, sizes, writes)))
    if (block := block_for(cpu, bits, sizes, reads, writes)) is None:
        return plain()
    order = [*(axis for axis in range(len(sizes)) if axis not in block), *block]
    parameters = tuple(each[axis] for each in (sizes, reads, writes) for axis in order)
    kernel = transpose_kernel(cpu, bits, len(sizes), tuple(block.values()))
    may_decline = any(dims.symbols(sizes[axis]) for axis in block)
    return Work(kernel, parameters, fallback=plain() if may_decline else None)


def indexed_work(
    cpu: Target,
    source: Tile,
    indices: Tile,
    target: Tile,
    from_end: bool,
    scatters: bool = False,
    reduction: str | None = None,
) -> tuple[Work, MachineCode]:
    """The work of a gather or a scatter, and the native kernel that it calls for each row."""
    new, old = (tile.sliced(0, 0, 1) for tile in (source, target))
    if reduction:
        dtype, layouts = old.dtype, tuple(map(layout_of, (old, new, old)))
        move = loop_work(cpu, old.shape, layouts, (), (Step(reduction, dtype, (0, 1)),))
    else:
        dtype, move = _BITS[old.dtype.size_bytes], copy_work(cpu, new, old)
    move = move.fallback or move
    form = GatherForm(indices.dtype, scatters, reduction, dtype if old.size == 1 else None)
    steps = [tile.strides[0] * tile.dtype.size_bytes for tile in (source, target)]
    rows = (target if scatters else source).shape[0]
    parameters = (*indices.shape, *indices.strides, -rows if from_end else 0, rows, *steps)
    return Work(gather_kernel(cpu, form), parameters + move.parameters), move.kernel


@lru_cache(maxsize=4096)
def loop_work(
    cpu: Target,
    shape: Shape,
    layouts: tuple[Layout, ...],
    scalars: tuple[Scalar, ...] = (),
    steps: tuple[Step, ...] = (),
    row_axes: tuple[int, ...] = (),
) -> Work:
    form, sizes, strides = loop_form(shape, layouts, scalars, steps, row_axes)
    kept_bytes = len(form.kept) * (sizes[-1] + _INTERLEAVED * MAX_LANES) * DType.FP32.size_bytes
    window = window_form(cpu, form, sizes, strides)
    parameters = loop_parameters(sizes, strides, scalars)
    if not window:
        form = replace(form, interleaved=_interleaving(cpu, form, sizes[-1]))
        return Work(loop_kernel(cpu, form), parameters, kept_bytes)
    plain = Work(loop_kernel(cpu, form), parameters) if any(map(dims.symbols, sizes)) else None
    return Work(window_kernel(cpu, window), parameters, fallback=plain)


def _interleaving(cpu: Target, form: LoopForm, length: int) -> int:
    """A polynomial or a reduction is a long chain of dependent operations, and two can overlap.

    Without AVX, the masked end of a row goes lane by lane, so it is kept short.
    """
    has_chain = any(step.reduces or step.function in POLYNOMIALS for step in form.steps)
    is_long = dims.may_reach(length, 2 * _INTERLEAVED * cpu.lanes)
    return _INTERLEAVED if has_chain and is_long and "avx" in cpu.features else 1


def loop_form(
    shape: Shape,
    layouts: tuple[Layout, ...],
    scalars: tuple[Scalar, ...],
    steps: tuple[Step, ...],
    row_axes: tuple[int, ...],
) -> tuple[LoopForm, Shape, tuple[Shape, ...]]:
    """An expression on the fewest axes: its form, their sizes, and each operand's strides."""
    broadcast = [
        [0 if size == 1 else stride for size, stride in zip(sizes, strides, strict=True)]
        for _, sizes, strides in layouts
    ]
    flags = [axis in row_axes for axis in range(len(shape))]
    sizes, strides, in_row = merge_axes(shape, broadcast, flags)
    pairs = zip(layouts, strides, strict=True)
    operands = tuple(OperandForm.of(dtype, each, in_row) for (dtype, _, _), each in pairs)
    contiguous = all(each[-1] in (0, 1) for each in strides)
    form = LoopForm(operands, tuple(each.dtype for each in scalars), steps, in_row, contiguous)
    return form, sizes, strides


def loop_parameters(
    sizes: Shape, strides: tuple[Shape, ...], scalars: tuple[Scalar, ...]
) -> tuple[int, ...]:
    signed = [each.bits - (each.bits >> 63 << 64) for each in scalars]
    return (*sizes, *sum(strides, ()), *signed)
