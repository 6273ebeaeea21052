"""Writes scans as slices and elementwise nodes, once a bound on their lengths is known."""

import math

from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Scan, fixed
from npu.isa import dims
from npu.isa.dims import Estimate

# Below this, another pass over the elements costs less than the kernels that would save it.
_FEW_ELEMENTS = 8192


def expand_scans(graph: Graph, bound: Estimate = dims.typical) -> Graph:
    """cumsum(x: [4])  ->  y = concat(x[:1], x[:3] + x[1:]); concat(y[:2], y[:2] + y[2:])

    None of the new nodes is stored in FP16. The result is right for lengths up to their `bound`.
    """

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if not isinstance(node.op, Scan):
            return node.with_inputs(inputs)
        b, (x,) = Builder(node.origin), inputs
        if any(map(dims.symbols, x.shape)):
            return _by_doubling(b, node.op, x, bound(x.shape[node.op.axis]))
        return _scan(b, node.op, x)

    return graph.rewrite(rule) if graph.has(Scan) else graph


def _scan(b: Builder, op: Scan, x: Node) -> Node:
    shape = fixed(x.shape)
    is_large = math.prod(shape) > _FEW_ELEMENTS and shape[op.axis] > 2
    return _by_pairs(b, op, x) if is_large else _by_doubling(b, op, x, shape[op.axis])


def _by_doubling(b: Builder, op: Scan, x: Node, longest: int) -> Node:
    """The Hillis-Steele scan: each pass doubles how many elements each result covers."""
    axis, length, covered = op.axis, x.shape[op.axis], 1
    while covered < longest:
        done = dims.minimum(covered, length)
        earlier, later = (b.slice(x, axis, start, length - done) for start in (0, done))
        x = b.concat([b.slice(x, axis, 0, done), b.apply(op.function, earlier, later)], axis)
        covered *= 2
    return x


def _by_pairs(b: Builder, op: Scan, x: Node) -> Node:
    """The work-efficient scan: a scan of pairs gives the odd results, and those the even."""
    axis, shape = op.axis, fixed(x.shape)
    pairs, unpaired = divmod(shape[axis], 2)
    before, after = shape[:axis], shape[axis + 1 :]

    def every_second(start: int, count: int) -> Node:
        return b.slice(x, axis, start, count, 2)

    odd = _scan(b, op, b.apply(op.function, every_second(0, pairs), every_second(1, pairs)))
    count = pairs - 1 + unpaired
    following = b.slice(odd, axis, 0, count)
    even = b.apply(op.function, following, every_second(2, count))
    sides = [b.reshape(each, (*before, count, 1, *after)) for each in (following, even)]
    middle = b.reshape(b.concat(sides, axis + 1), (*before, 2 * count, *after))
    first, last = b.slice(x, axis, 0, 1), b.slice(odd, axis, count, pairs - count)
    return b.concat([first, middle, last], axis)
