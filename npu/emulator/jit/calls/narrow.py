"""The calls that multiply by encoded panels without widening them first."""

from dataclasses import replace

from npu.emulator.jit.calls.call import Work
from npu.emulator.jit.kernels.matmul import Sizes
from npu.emulator.jit.kernels.narrow_matmul import narrow_matmul_kernel
from npu.emulator.jit.kernels.narrow_rows import FEW_ROWS, narrow_rows_kernel, record_bytes
from npu.emulator.jit.llvm.target import Target
from npu.isa.encodings import Encoding


def records_work(cpu: Target, encoding: Encoding, sizes: Sizes, lead: int = 0) -> Work:
    """Its scratch is for the records. If it declines, the plain GEMM must do the product."""
    count = _word_count(encoding, sizes, lead)
    parameters = (sizes.rows, sizes.row_bytes, sizes.words, lead, count)
    rows = sizes.rows if encoding.quantises_rows else FEW_ROWS
    size_bytes = rows * count * record_bytes(encoding)
    return Work(narrow_rows_kernel(cpu, replace(encoding, scales=None)), parameters, size_bytes)


def narrow_work(
    cpu: Target, encoding: Encoding, sizes: Sizes, accumulates: bool = False, lead: int = 0
) -> Work:
    counts = sizes.rows, _word_count(encoding, sizes, lead), sizes.columns
    strides = *sizes.right_strides[1:], sizes.target_strides[1]
    return Work(narrow_matmul_kernel(cpu, encoding), (*counts, *strides, int(accumulates)))


def _word_count(encoding: Encoding, sizes: Sizes, lead: int) -> int:
    return (lead + sizes.words + encoding.depth - 1) // encoding.depth
