"""A tied embedding: one constant that is a product's matrix and, transposed, a table."""

from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Gather, Transpose
from npu.isa.dtypes import DType

_SWAP = Transpose((1, 0))


def tied_table(matrix: Node) -> Node:
    """Its transpose. That is not folded, which would make a second constant."""
    return Node.make(_SWAP, (matrix,), matrix.origin)


def tied_matrix(node: Node) -> Node | None:
    """The matrix, if `node` gathers from a `tied_table` and takes no negative index."""
    if node.op != Gather(from_end=False) or node.inputs[0].op != _SWAP:
        return None
    (matrix,) = node.inputs[0].inputs
    return matrix if matrix.value is not None and matrix.dtype is DType.FP32 else None
