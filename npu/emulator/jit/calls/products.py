"""Selects the native GEMM, and the kernels that prepare its left operand."""

from collections.abc import Iterator, Sequence
from functools import partial

from npu.emulator.jit.calls.call import Call, Location, Work, after
from npu.emulator.jit.calls.vector import copy_work, layout_of, loop_work
from npu.emulator.jit.kernels.blocking import SLICE_WORDS, tallest_block
from npu.emulator.jit.kernels.dot_products import SIGN_BIT, WORD_BYTES, flips_rows, widens_bytes
from npu.emulator.jit.kernels.matmul import (
    EPILOGUE_OPERANDS,
    GemmForm,
    Sizes,
    matmul_kernel,
)
from npu.emulator.jit.kernels.offsets import offsets_kernel
from npu.emulator.jit.llvm.target import Target
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.instructions import PANEL, Scalar, Step
from npu.isa.tile import Shape, Tile, merge_axes


def gemm_work(
    cpu: Target,
    left: DType,
    right: DType,
    sizes: Sizes,
    ahead_bytes: int,
    accumulates: bool = False,
    is_indirect: bool = False,
    skips_zeros: bool = False,
    epilogue: Sequence[Tile] = (),
) -> Work:
    """The GEMM for these sizes. Its scratch is for a widened slice of a panel.

    It prefetches the operands of its `epilogue`, as if all their rows were equally far apart.
    """
    widens = widens_bytes(cpu, right)
    types = DType.INT16 if widens else left.in_registers, right
    prefetched = [n * x.dtype.size_bytes for x in epilogue for n in (x.strides[-2], PANEL)]
    prefetched += [0, 0] * (EPILOGUE_OPERANDS - len(epilogue))
    parameters = (*sizes.flat, int(accumulates), ahead_bytes, *prefetched)

    def work(keeps: bool) -> Work:
        return Work(
            matmul_kernel(cpu, GemmForm(*types, keeps, is_indirect, skips_zeros)), parameters
        )

    has_blocks = dims.may_reach(sizes.rows, tallest_block(cpu, *types) + 1)
    if not (has_blocks and (widens or right is DType.FP16)):
        return work(False)
    plain = work(False) if dims.symbols(sizes.rows) else None
    return work(True)._replace(scratch_bytes=SLICE_WORDS * PANEL * WORD_BYTES, fallback=plain)


def unfolded_word_bytes(cpu: Target, right: DType) -> int:
    """What a word of the depth takes in a row that `im2col` has made."""
    return 2 * WORD_BYTES if widens_bytes(cpu, right) else WORD_BYTES


def needs_conversion(cpu: Target, left: DType, right: DType) -> bool:
    """Whether the GEMM cannot take the left operand's elements as they are."""
    return left is DType.FP16 or widens_bytes(cpu, right) or flips_rows(cpu, left, right)


def offsets_work(cpu: Target, shape: Shape, strides_bytes: Sequence[int]) -> Work:
    sizes, (strides,), _ = merge_axes(shape, [strides_bytes], [False] * len(shape))
    return Work(offsets_kernel(cpu, len(sizes)), (*sizes, *strides))


def im2col(
    cpu: Target,
    left: Tile,
    right: DType,
    rows: Tile,
    padded: int,
    source: Location,
    target: Location,
) -> Iterator[Call]:
    """Unfold the left operand into the dense `rows`, which start `rows.address` elements in.

    Floats become FP32. For 8-bit types K is zero-padded to a multiple of 4, so all `padded`
    elements are cleared first.
    """
    if left.dtype is DType.FP32:
        yield Call(copy_work(cpu, left, rows), (source, target))
        return
    if left.dtype is DType.FP16:
        layouts = layout_of(left), (DType.FP32, rows.shape, rows.strides)
        yield Call(loop_work(cpu, left.shape, layouts), (source, target))
        return
    flipped, widens = flips_rows(cpu, left.dtype, right), widens_bytes(cpu, right)
    given, dtype = (left.dtype, DType.INT16) if widens else (DType.UINT8, DType.UINT8)
    zero = (Scalar(dtype, SIGN_BIT if flipped else 0),)
    if padded != 0:
        yield Call(loop_work(cpu, (padded,), ((dtype, (padded,), (1,)),), zero), (target,))
    layouts = (given, left.shape, left.strides), (dtype, rows.shape, rows.strides)
    unfold = partial(loop_work, cpu, left.shape, layouts)
    if flipped:
        work = unfold(zero, (Step("xor", dtype, (0, 1)),))
    else:
        work = unfold((), (Step("cast", dtype, (0,)),) if widens else ())
    yield Call(work, (source, after(target, rows.address * dtype.size_bytes)))
