"""Selects the native GEMM for a product."""

from collections.abc import Sequence

from npu.emulator.jit.calls.call import Work
from npu.emulator.jit.calls.rows import Rows
from npu.emulator.jit.kernels.blocking import SLICE_WORDS, tallest_block
from npu.emulator.jit.kernels.dot_products import WORD_BYTES, widens_bytes
from npu.emulator.jit.kernels.matmul import (
    EPILOGUE_OPERANDS,
    GemmForm,
    Sizes,
    matmul_kernel,
)
from npu.emulator.jit.llvm.target import Target
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.encodings import Encoding
from npu.isa.instructions import PANEL
from npu.isa.tile import Tile


def gemm_work(
    cpu: Target,
    left: DType,
    right: DType,
    sizes: Sizes,
    ahead_bytes: int,
    accumulates: bool = False,
    rows: Rows | None = None,
    epilogue: Sequence[Tile] = (),
    encoding: Encoding | None = None,
    lead: int = 0,
) -> Work:
    """The GEMM for these sizes. Its scratch is for a widened slice of a panel.

    It prefetches the operands of its `epilogue`, as if all their rows were equally far apart.
    `lead` is for encoded panels alone: rows of bytes have theirs already.
    """
    right = DType.FP32 if encoding else right
    widens = widens_bytes(cpu, right)
    types = DType.INT16 if widens else left.in_registers, right
    prefetched = [n * x.dtype.size_bytes for x in epilogue for n in (x.strides[-2], PANEL)]
    prefetched += [0, 0] * (EPILOGUE_OPERANDS - len(epilogue))
    parameters = (*sizes.flat, int(accumulates), ahead_bytes, *prefetched, lead)
    reading = (bool(rows.tables), rows.skips_zeros) if rows else (False, False)

    def work(keeps: bool) -> Work:
        return Work(matmul_kernel(cpu, GemmForm(*types, keeps, *reading, encoding)), parameters)

    if encoding:  # A slice may start and end inside a word.
        depth = SLICE_WORDS + 2 * encoding.depth
        return work(False)._replace(scratch_bytes=depth * PANEL * WORD_BYTES)
    has_blocks = dims.may_reach(sizes.rows, tallest_block(cpu, *types) + 1)
    if not (has_blocks and (widens or right is DType.FP16)):
        return work(False)
    plain = work(False) if dims.symbols(sizes.rows) else None
    return work(True)._replace(scratch_bytes=SLICE_WORDS * PANEL * WORD_BYTES, fallback=plain)
