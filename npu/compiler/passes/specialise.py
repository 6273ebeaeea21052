"""Fixes every length, for one set of input shapes."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace

import numpy as np

from npu.compiler import dims
from npu.compiler.builder import Builder
from npu.compiler.graph import Graph, Node, Op
from npu.compiler.primitives import Constant, Contract, Iota, Reduce, Sizes, fixed
from npu.errors import InputError, quoted
from npu.isa.functions import reduction_identity

# Iotas are stored in the program.
_MAX_IOTA = 1 << 26
# Beyond any card's memory, and short of where offsets in bytes would overflow.
_MAX_ELEMENTS = 1 << 56


def specialise(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """reshape(x: [batch,4], [4*batch])  ->  reshape(x: [3,4], [12])

    Raises InputError if some node cannot take the shapes that it now gets.
    """

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        try:
            return _simplified(Node.make(_fixed(node.op, sizes), inputs, node.origin, node.half))
        except (ValueError, OverflowError) as error:
            given = ", ".join(f"{name}={size}" for name, size in sizes.items() if name[0] != "_")
            where = f"node {quoted(node.origin)}: {error}"
            raise InputError(f"the model cannot take {given or 'these shapes'}: {where}") from None

    return graph.rewrite(rule)


def _fixed(op: Op, sizes: Mapping[str, int]) -> Op:
    changes: dict[str, object] = {}
    for field in fields(op):
        value = getattr(op, field.name)
        if isinstance(value, dims.Symbolic):
            changes[field.name] = dims.evaluate(value, sizes)
        elif isinstance(value, tuple):
            changes[field.name] = tuple(dims.evaluate(each, sizes) for each in value)
    return replace(op, **changes) if changes else op  # type: ignore[arg-type]


def _simplified(node: Node) -> Node:
    """What depends on shapes alone becomes a constant, and so does a reduction of nothing."""
    if math.prod(size or 1 for size in fixed(node.shape)) > _MAX_ELEMENTS:
        raise ValueError(f"{node.type} is too large")
    match node.op:
        case Sizes(values, dtype, shape):
            data = np.array(values, np.int64).astype(dtype.numpy).reshape(shape)
            return Node.make(Constant(data, dtype), (), node.origin)
        case Iota(int(size)):
            if size > _MAX_IOTA:
                raise ValueError(f"a range of {size} numbers is too long")
            return Node.make(Constant(np.arange(size), node.dtype), (), node.origin)
        case Reduce() | Contract() if math.prod(fixed(node.inputs[0].shape)) == 0:
            b = Builder(node.origin)
            function = node.op.function if isinstance(node.op, Reduce) else "add"
            identity = b.constant(reduction_identity(function, node.dtype), node.dtype)
            return b.broadcast(identity, node.shape)
    return node
