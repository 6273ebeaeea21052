"""Prepares a graph for lowering with its lengths still symbolic.

`specialise` checks each node once its lengths are known. Here those checks become shape guards.
"""

from collections.abc import Mapping, Sequence

from npu.compiler.analysis.fusion import scalar_value
from npu.compiler.ir.graph import Graph, Node, with_sizes
from npu.compiler.ir.primitives import (
    Broadcast,
    Concat,
    Contract,
    Elementwise,
    Fourier,
    Reduce,
    Reshape,
    Scatter,
    Slice,
    Sort,
    Window,
)
from npu.compiler.ir.quantised import MAX_SCALED_DEPTH
from npu.compiler.lowering.expansion.specialise import (
    MAX_POSITIONS,
    identity_of,
    positions_in,
    simplified,
)
from npu.compiler.lowering.looped.assumptions import Assumptions, NotLoopableError
from npu.isa import dims
from npu.isa.dims import Dim, Dims
from npu.isa.dtypes import DType
from npu.isa.instructions import Word


def generalise(graph: Graph, assume: Assumptions, exact: bool = False) -> Graph:
    """add(x: [n], y: [m])  ->  add(x, y[:n]) if n == m; or add(x, y[:1]) if the example has m == 1

    Unless it is to be `exact`, symbols get values only where the nodes to come depend on them: in
    the length of a Fourier transform, or the step of a slice.
    """
    lengths = (size for node in graph.nodes for size in _must_be_known(node))
    needed = {name for size in lengths for name in dims.symbols(size)}
    needed.update(name for node in graph.nodes for name in node.symbols if exact)
    known: dict[str, Dim] = {name: assume.value(name) for name in sorted(needed)}
    positions: Dim = 0
    static_positions = 0

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        nonlocal positions, static_positions
        if isinstance(node.op, Elementwise | Broadcast):
            for axis, length in enumerate(node.shape):
                if dims.is_broadcast(length) and repr(length) not in known:
                    known[repr(length)] = _main_length(inputs, axis, length, known, assume)
                    assume.equal(length, known[repr(length)])
            shape = tuple(dims.substitute(length, known) for length in node.shape)
            inputs = tuple(_fitted(x, shape, assume) for x in inputs)
        elif isinstance(node.op, Concat):
            inputs = _alike(inputs, node.op.axis, assume)
        op = with_sizes(node.op, known) if known else node.op
        new = Node.make(op, inputs, node.origin, node.half)
        _require_valid(new, assume)
        positions += (count := positions_in(new))
        static_positions += count if isinstance(count, int) else 0
        if static_positions > MAX_POSITIONS:  # Before they are allocated.
            raise NotLoopableError
        if isinstance(op, Contract) and node.dtype is DType.INT32 and dims.symbols(_depth(node)):
            assume.at_least(MAX_SCALED_DEPTH, _depth(new))
        if isinstance(op, Reduce | Contract) and assume.estimate(_depth(new)) == 0:
            assume.equal(_depth(new), 0)
            return identity_of(new)
        return new if any(map(dims.symbols, new.shape)) or new.symbols else simplified(new)

    general = graph.rewrite(rule)
    assume.at_least(MAX_POSITIONS, positions)
    return general


def _must_be_known(node: Node) -> Dims:
    if isinstance(node.op, Fourier):
        return node.inputs[0].shape[-2:]
    return (node.op.step,) if isinstance(node.op, Slice) else ()


def _depth(node: Node) -> Dim:
    """How many elements go into each result of a reduction or a product."""
    shape = node.inputs[0].shape
    axes = node.op.axes if isinstance(node.op, Reduce) else range(node.rank - 1, len(shape))
    return dims.product(shape[axis] for axis in axes)


def _main_length(
    operands: Sequence[Node], axis: int, whole: Dim, known: Mapping[str, Dim], assume: Assumptions
) -> Dim:
    """The length of the operand that broadcasts least. With one formula for it, more can fuse."""
    lengths = [x.shape[axis] for x in sorted(operands, key=lambda x: x.shape.count(1))]
    full = (x for x in lengths if x != 1 and assume.estimate(x) == assume.estimate(whole))
    return next(full, dims.substitute(whole, known))


def _fitted(x: Node, shape: Dims, assume: Assumptions) -> Node:
    """`x`, with each length either the constant one or the same formula as in `shape`."""
    for axis, (own, whole) in enumerate(zip(x.shape, shape, strict=True)):
        if own not in (1, whole):
            length = 1 if assume.estimate(own) == 1 != assume.estimate(whole) else whole
            assume.equal(own, length)
            if isinstance(own, dims.Symbolic):
                x = Node.make(Slice(axis, 0, length), (x,), x.origin, x.half)
    return x


def _alike(parts: Sequence[Node], axis: int, assume: Assumptions) -> tuple[Node, ...]:
    """The parts with the same formulas on the other axes, so they provably fill the result."""
    shape = next((x for x in parts if scalar_value(x) is None), parts[0]).shape
    return tuple(
        _fitted(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :]), assume) for x in parts
    )


def _require_valid(node: Node, assume: Assumptions) -> None:
    def agree(a: Sequence[Dim], b: Sequence[Dim]) -> None:
        for pair in zip(a, b, strict=True):
            assume.equal(*pair)

    shape, operands = node.shape, [each.shape for each in node.inputs]
    for length in shape:
        assume.at_least(length, 0)
    match node.op:
        case Elementwise() | Broadcast():
            for own in operands:
                agree(own, [1 if a == 1 else b for a, b in zip(own, shape, strict=True)])
        case Contract(batch_rank, _, packed_columns, _, encoding):
            left, right = operands
            agree(left[:batch_rank], right[:batch_rank])
            word = Word.of(node.inputs[0].dtype, encoding)
            together = 1 if packed_columns is None else word.depth
            assume.equal((_depth(node) + together - 1) // together, right[-2])
        case Scatter():
            table, indices, updates = operands
            agree(indices + table[1:], updates)
        case Concat(axis):
            for own in operands:
                agree(own[:axis] + own[axis + 1 :], shape[:axis] + shape[axis + 1 :])
        case Reshape():
            assume.equal(dims.product(operands[0]), dims.product(shape))
        case Slice(axis, start, size, step):
            for index in (start, start + (size - 1) * step):
                assume.at_least(index, 0, size)
                assume.at_least(operands[0][axis] - 1, index, size)
        case Sort(count):
            assume.at_least(operands[0][-1], count)
        case Window(sizes):
            for places in shape[1 : 1 + len(sizes)]:
                assume.at_least(places, 1)
