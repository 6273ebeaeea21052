"""How the native GEMM cuts its rows into register blocks, and its depth into slices."""

from npu.emulator.jit.kernels.dot_products import flips_rows
from npu.emulator.jit.llvm.code import Value
from npu.emulator.jit.llvm.target import MAX_LANES, Target
from npu.isa.dtypes import DType

# So many words of 128 rows, and of two panels, fit a second-level cache of 1 MiB.
SLICE_WORDS = 768


def tallest_block(target: Target, row_type: DType, panel_type: DType) -> int:
    """Each row of a block takes two vector registers for its sums, and one for its address."""
    if target.vector_registers == 32:
        return 8
    return 4 if flips_rows(target, row_type, panel_type) else 6


class RowBlocks:
    """They differ in height by one at most: a short last block would idle the FMA units."""

    def __init__(self, rows: Value, tallest: int) -> None:
        self.count = (rows + (tallest - 1)) / tallest
        self._shortest, self._taller = rows / self.count, rows % self.count

    def first_row(self, number: Value) -> Value:
        return number * self._shortest + number.intrinsic("smin", self._taller)

    def height(self, number: Value) -> Value:
        return (self._shortest + 1).where(number < self._taller, self._shortest)


def slice_step(depth: Value, most: int = SLICE_WORDS) -> Value:
    """The words of each slice but the last. They are whole vectors, and as even as that allows."""
    slices = (depth + (most - 1)) / most
    return ((depth + slices - 1) / slices + (MAX_LANES - 1)) & -MAX_LANES
