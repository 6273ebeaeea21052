"""Shape specialisation: replaces every symbolic length by its value for one set of inputs."""

import math
from collections.abc import Mapping

import numpy as np

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node, with_sizes
from npu.compiler.ir.primitives import Constant, Contract, Iota, Reduce, Sizes, Sort, fixed
from npu.compiler.ir.quantised import MAX_SCALED_DEPTH
from npu.errors import InputError, quoted
from npu.isa import dims
from npu.isa.dtypes import DType
from npu.isa.functions import reduction_identity

# For all the iotas and sorts of a graph together: their positions are stored in its program.
MAX_POSITIONS = 1 << 26


def specialise(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """reshape(x: [batch,4], [4*batch])  ->  reshape(x: [3,4], [12])

    Raises InputError if some node cannot take the shapes that it now gets.
    """
    positions = 0

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        nonlocal positions
        try:
            new = Node.make(with_sizes(node.op, sizes), inputs, node.origin, node.half)
            positions += positions_in(new)
            if positions > MAX_POSITIONS:
                raise ValueError(f"its ranges of positions come to over {MAX_POSITIONS} numbers")
            _check_depth(node, new)
            return simplified(new)
        except (ValueError, OverflowError) as error:
            given = ", ".join(f"{name}={size}" for name, size in sizes.items() if name[0] != "_")
            where = f"node {quoted(node.origin)}: {error}"
            raise InputError(f"the model cannot take {given or 'these shapes'}: {where}") from None

    return graph.rewrite(rule)


def positions_in(node: Node) -> int:
    if isinstance(node.op, Sort):
        return fixed(node.inputs[0].shape)[-1]
    return fixed(node.shape)[0] if isinstance(node.op, Iota) else 0


def _check_depth(node: Node, new: Node) -> None:
    """Reject an INT32 sum that could wrap. For a fixed depth, the frontend has used floats."""
    if isinstance(node.op, Contract) and node.dtype is DType.INT32:
        before, depth = (dims.product(x.inputs[0].shape[node.rank - 1 :]) for x in (node, new))
        if before != depth and isinstance(depth, int) and depth > MAX_SCALED_DEPTH:
            raise ValueError(
                f"a sum of {depth} products of bytes could wrap around in INT32; keep it to "
                f"{MAX_SCALED_DEPTH}, or export the model with this length fixed"
            )


def simplified(node: Node) -> Node:
    """What depends on shapes alone becomes a constant, and so does a reduction of nothing."""
    match node.op:
        case Sizes(values, dtype, shape):
            with np.errstate(over="ignore"):  # As any cast to FP16 may.
                data = np.array(values, np.int64).astype(dtype.numpy).reshape(shape)
            return Node.make(Constant(data, dtype), (), node.origin)
        case Iota(int(size)):
            return Node.make(Constant(np.arange(size), node.dtype), (), node.origin)
        case Reduce() | Contract() if math.prod(fixed(node.inputs[0].shape)) == 0:
            return identity_of(node)
    return node


def identity_of(node: Node) -> Node:
    """The result of a reduction or a product of nothing."""
    b = Builder(node.origin)
    function = node.op.function if isinstance(node.op, Reduce) else "add"
    return b.broadcast(b.constant(reduction_identity(function, node.dtype), node.dtype), node.shape)
