"""The kernel for the MME: FP32 rows times panels, a block of registers at a time.

Panels are widened as they are loaded, so FP16 weights are never copied. Each sum runs along the
depth in order, whatever block it falls in.

Operands: the dense rows, the panels, the target.
Parameters: batch, rows, depth, panels; the panels' three strides; the target's two strides;
whether to accumulate.
"""

from functools import cache

from npu.emulator.jit.code import Code, Value
from npu.emulator.jit.pointers import Pointer, words
from npu.emulator.jit.target import MachineCode, Target
from npu.isa.dtypes import DType
from npu.isa.instructions import PANEL

_BLOCK_VECTORS = 2


@cache
def matmul_kernel(target: Target, panel_type: DType) -> MachineCode:
    code = Code(target, "matmul", 3)
    addresses, parameters = words(code.arguments[0]), words(code.arguments[1])
    left, out = Pointer.to(DType.FP32, addresses[0]), Pointer.to(DType.FP32, addresses[2])
    right = Pointer.to(panel_type, addresses[1])
    batch, rows, depth, panels = parameters.first(4)
    right_batch_stride, panel_stride, depth_stride = (parameters + 4).first(3)
    out_batch_stride, out_stride, accumulate = (parameters + 7).first(3)
    lanes = target.lanes
    # Each row of a block takes two vector registers for its sums, and one for its address.
    tallest = 8 if target.vector_registers == 32 else 6
    blocks = (rows + (tallest - 1)) / tallest
    prefetch_stride = (depth_stride + blocks - 1) / blocks

    def block(height: int, a: Pointer, b: Pointer, c: Pointer, upcoming: Pointer) -> None:
        places = [(i, j) for i in range(height) for j in range(_BLOCK_VECTORS)]
        targets = {(i, j): c + out_stride * i + j * lanes for i, j in places}
        sums = {place: code.variable(code.constant(0.0, DType.FP32, lanes)) for place in places}
        with code.when(accumulate > 0):
            for place in places:
                sums[place].set(targets[place].load(lanes))
        a_rows = [a + depth * i for i in range(height)]
        with code.count(depth) as k:
            (upcoming + k * prefetch_stride).prefetch()
            columns = [
                (b + k * depth_stride + j * lanes).load(lanes) for j in range(_BLOCK_VECTORS)
            ]
            for i in range(height):
                factor = a_rows[i][k].splat(lanes)
                for j, column in enumerate(columns):
                    sums[i, j].set(factor.multiply_add(column, sums[i, j].get()))
        for place in places:
            targets[place].store(sums[place].get())

    def first_row(number: Value) -> Value:
        """Blocks differ in height by one at most: a short last block would idle the FMA units."""
        return rows * number / blocks

    with code.count(batch) as item, code.count(panels) as panel:
        b = right + item * right_batch_stride + panel * panel_stride
        with code.count(blocks) as number, code.count(PANEL, _BLOCK_VECTORS * lanes) as column:
            row = first_row(number)
            height = first_row(number + 1) - row
            a = left + (item * rows + row) * depth
            c = out + item * out_batch_stride + row * out_stride + panel * PANEL + column
            # Weights come from main memory: each block fetches its share of the next panel.
            upcoming = b + panel_stride + number * depth * prefetch_stride
            for each in range(1, tallest + 1):
                with code.when(height.equals(each)):
                    block(each, a, b + column, c, upcoming)
    return code.finish(0)
