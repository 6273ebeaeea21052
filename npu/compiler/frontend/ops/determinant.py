"""Det, by Gaussian elimination with a trip of a loop for each column."""

from collections.abc import Sequence

from npu.compiler.frontend.operator import Context, operator
from npu.compiler.frontend.ops.positions import counting
from npu.compiler.ir.flow_builder import Trip
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import DType


@operator("Det")
def determinant(b: Context, x: Node) -> Node:
    batch, size = x.shape[:-2], x.shape[-2]
    down, across = x.rank - 2, x.rank - 1
    rows, columns = counting(b, size, DType.INT64, 1), counting(b, size, DType.INT64)

    def picked(matrix: Node, is_wanted: Node, axis: int) -> Node:
        return b.reduce("add", b.apply("select", is_wanted, matrix, 0), [axis])

    def eliminate(number: Node, state: Sequence[Node], _: Sequence[Node]) -> Trip:
        matrix, product = state
        is_row, is_column = (b.apply("eq", each, number) for each in (rows, columns))
        sizes = b.apply("abs", picked(matrix, is_column, across))
        best = b.call(
            "ArgMax", b.apply("select", b.apply("lt", rows, number), -1, sizes), axis=down
        )
        is_best = b.apply("eq", rows, best)
        pivot_row = picked(matrix, is_best, down)
        # The row that gives way takes the pivot's place. Rows up to this one are not read again.
        matrix = b.apply("select", is_best, picked(matrix, is_row, down), matrix)
        pivot = picked(pivot_row, is_column, across)
        divisor = b.apply("select", b.apply("eq", pivot, 0), 1, pivot)
        matrix = b.sub(matrix, b.mul(b.div(picked(matrix, is_column, across), divisor), pivot_row))
        signed = b.apply("select", b.apply("eq", best, number), pivot, b.apply("neg", pivot))
        return Trip([matrix, b.mul(product, signed)])

    square = b.cast(b.reshape(x, (*batch, size, size)), DType.FP64)
    ones = b.broadcast(b.constant(1, DType.FP64), (*batch, 1, 1))
    state, _ = b.loop(b.sizes(size), [square, ones], eliminate)
    return b.cast(b.reshape(state[1], batch), x.dtype)
