"""Matrix products."""

from npu.compiler.frontend.operator import Context, operator
from npu.compiler.ir.graph import Node
from npu.compiler.ir.primitives import Contract
from npu.compiler.ir.quantised import as_quantised, integer_product
from npu.isa import dims
from npu.isa.dtypes import DType


def contract(b: Context, left: Node, right: Node, batch_rank: int, depth_rank: int = 1) -> Node:
    """As the primitive. The MME takes FP32 and quantised bytes, and the VME other types."""
    op = Contract(batch_rank, depth_rank)
    if product := integer_product(b, op, as_quantised(b, left), as_quantised(b, right)):
        return product
    if left.dtype is DType.FP32:
        return b.emit(op, left, right)
    outer = left.shape[:-depth_rank]
    depth = dims.product(left.shape[-depth_rank:])
    if dims.differ(depth, right.shape[-2]):
        raise ValueError(f"cannot multiply {left.type} by {right.type}")
    spread = (*right.shape[:batch_rank], *(1,) * (len(outer) - batch_rank), *right.shape[-2:])
    products = b.mul(b.reshape(left, (*outer, depth, 1)), b.reshape(right, spread))
    return b.squeeze(b.reduce("add", products, [len(outer)]), [len(outer)])


@operator("MatMul")
def matmul(b: Context, left: Node, right: Node) -> Node:
    if right.rank == 1:
        product = matmul(b, left, b.reshape(right, (*right.shape, 1)))
        return b.squeeze(product, [product.rank - 1])
    if all(size == 1 for size in right.shape[:-2]):
        product = contract(b, left, b.reshape(right, right.shape[-2:]), 0)
        return b.with_rank(product, right.rank - (left.rank == 1))
    rank = max(left.rank, right.rank)
    operands = [b.with_rank(each, rank) for each in (left, right)]
    batch = tuple(map(dims.broadcast, *(each.shape[:-2] for each in operands)))
    rows, columns = (b.broadcast(each, batch + each.shape[-2:]) for each in operands)
    product = contract(b, rows, columns, len(batch))
    return b.squeeze(product, [rank - 2]) if left.rank == 1 else product


@operator("Gemm")
def gemm(b: Context, left: Node, right: Node, bias: Node | None = None) -> Node:
    def scaled(x: Node, name: str) -> Node:
        factor = b.attribute(name, 1.0)
        if x.dtype.kind != "f" and factor % 1:
            raise ValueError(f"{name} must be whole for integers")
        return x if factor == 1 else b.mul(x, factor)

    left = b.move_axis(left, -1, -2) if b.attribute("transA", 0) else left
    right = b.transpose(right, (1, 0) if b.attribute("transB", 0) else (0, 1))
    product = scaled(contract(b, left, right, 0), "alpha")
    if bias is None or b.attribute("beta") == 0:
        b.ignore("beta")
        return product
    return b.add(product, scaled(bias, "beta"))
