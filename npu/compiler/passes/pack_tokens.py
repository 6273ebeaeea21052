"""Padding removal: runs batches of different lengths together, on their packed tokens."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from npu.compiler.ir.graph import Graph, Node, Op, with_sizes
from npu.compiler.ir.primitives import (
    Broadcast,
    Concat,
    Contract,
    Elementwise,
    Gather,
    Input,
    Reduce,
    Reshape,
    Scan,
    Slice,
    Transpose,
    require,
)
from npu.isa import dims
from npu.isa.dims import Dim, Dims

_AXES = (dims.symbol("batch"), dims.symbol("length"))


def in_group(name: str, group: int) -> str:
    """The name that an input, an output or a symbol has in one group."""
    return f"{name}_{group}"


def with_common_axes(graph: Graph) -> Graph:
    """x: [a, b], y: [c, d]  ->  x: [batch, length], y: [batch, length]

    Raises ValueError unless each input has two dynamic axes, and the graph can take them so.
    """
    names = [tuple(map(dims.symbol_name, node.shape)) for node in graph.inputs]
    axes = {(name, common) for own in names for name, common in zip(own, _AXES, strict=True)}
    symbols = {name: common for name, common in axes if name}
    require(len(symbols) == len(axes) and graph.is_straight_line, "its axes cannot be common")
    return graph.rewrite(
        lambda node, inputs: Node.make(with_sizes(node.op, symbols), inputs, node.origin, node.half)
    )


def pack_tokens(graph: Graph, groups: int) -> Graph:
    """y = attention(x @ w), where x is [batch, length, width]

    ->  p = concat(x_0: [batch_0 * length_0, width], x_1: [batch_1 * length_1, width]) @ w
        y_0 = attention(p[: batch_0 * length_0]);  y_1 = attention(p[batch_0 * length_0 :])

    The result computes what `groups` separate runs of the graph would. A node that treats each
    token, or each text, alone is computed once, on the rows of all groups. Any other node is
    copied for each group, so no group sees another, whatever the model does. The slices are views,
    and the parts of a concatenation are computed in place. No constant is added.

    The graph must be as `with_common_axes` gives it.
    """
    return _Packer(graph, groups).packed_graph()


class _Rows(NamedTuple):
    """A shape as the axes that make its rows, up to the last dynamic one, and a row's shape."""

    outer: Dims
    row: Dims

    @property
    def total(self) -> Dim:
        return dims.product(self.outer)


def _rows_of(node: Node) -> _Rows:
    free = [axis for axis, size in enumerate(node.shape) if not isinstance(size, int)]
    rank = free[-1] + 1 if free else 0
    return _Rows(node.shape[:rank], node.shape[rank:])


def _has(node: Node, rows: _Rows) -> bool:
    return _rows_of(node).outer == rows.outer


class _Packer:
    """A node is shared, packed or copied. Its other form is made when a reader needs that."""

    def __init__(self, graph: Graph, groups: int) -> None:
        self._graph, self._groups = graph, range(groups)
        batch, length = _AXES
        self._totals = (batch * length, batch)
        self._symbols = [
            {repr(x): dims.symbol(in_group(repr(x), group)) for x in _AXES}
            for group in self._groups
        ]
        self._shared: set[Node] = set()  # They depend on no input and no length.
        self._packed: dict[Node, Node] = {}
        self._copies: dict[Node, list[Node]] = {}
        self._joins: dict[Node, Node] = {}  # The packed form of copied nodes.

    def packed_graph(self) -> Graph:
        for node in self._graph.nodes:
            rows = _rows_of(node)
            if not node.symbols and self._shared.issuperset(node.inputs):
                self._shared.add(node)
            elif rows.total in self._totals and (packed := self._on_rows(node, rows)):
                self._packed[node] = packed
            else:
                self._copies[node] = [self._copy(node, group) for group in self._groups]
        inputs = (self._part(x, group) for group in self._groups for x in self._graph.inputs)
        outputs = {
            in_group(name, group): self._part(node, group)
            for group in self._groups
            for name, node in self._graph.outputs.items()
        }
        return Graph(tuple(inputs), outputs)

    def _on_rows(self, node: Node, rows: _Rows) -> Node | None:
        """The node for the packed rows, if row i of it depends on row i of its operands alone."""
        op, inputs = node.op, node.inputs
        operands: Iterable[Node]
        # Packing the operands of light work would only add copies, and could break a fusion.
        follows = any(each in self._packed for each in inputs)
        match op:
            case Gather() if inputs[0] in self._shared:
                operands = inputs[0], self._whole(inputs[1])
            case Contract(batch_rank=0) if inputs[1] in self._shared and _has(inputs[0], rows):
                operands = self._whole(inputs[0]), inputs[1]
            case Elementwise() if follows:
                operands = (self._broadcast(each, rows) for each in inputs)
            case Reshape() if follows and _rows_of(inputs[0]).total == rows.total:
                return _reshaped(self._packed[inputs[0]], self._packed_shape(rows))
            case _ if follows and all(_has(each, rows) for each in inputs):
                if (within := self._within_rows(node, rows)) is None:
                    return None
                op, operands = within, map(self._whole, inputs)
            case _:
                return None
        return Node.make(op, tuple(operands), node.origin, node.half)

    def _within_rows(self, node: Node, rows: _Rows) -> Op | None:
        """Its primitive with the axes renumbered, if it works on no axis that makes the rows."""
        rank = len(rows.outer)
        match op := node.op:
            case Broadcast():
                return Broadcast(self._packed_shape(rows))
            case Reduce(_, axes) if min(axes, default=0) >= rank:
                return replace(op, axes=tuple(axis - rank + 1 for axis in axes))
            case Slice(axis) | Scan(_, axis) | Concat(axis) if axis >= rank and not node.symbols:
                return replace(op, axis=axis - rank + 1)
            case Transpose(order) if order[:rank] == tuple(range(rank)):
                return Transpose((0, *(axis - rank + 1 for axis in order[rank:])))
        return None

    def _broadcast(self, x: Node, rows: _Rows) -> Node:
        """An operand of an elementwise node, with a row for each of these rows, or one for all."""
        outer, row = x.shape[: len(rows.outer)], x.shape[len(rows.outer) :]
        if x in self._shared and dims.product(outer) == 1:
            return _reshaped(x, (1, *row))
        if _has(x, rows):
            return self._whole(x)
        row = tuple(1 if size == 1 else full for size, full in zip(row, rows.row, strict=True))
        parts = [
            _view(Broadcast(self._sized((*rows.outer, *row), group)), self._part(x, group))
            for group in self._groups
        ]
        return self._joined(parts, _Rows(rows.outer, row))

    def _whole(self, node: Node) -> Node:
        if node not in self._packed and node not in self._joins:
            self._joins[node] = self._joined(self._copies[node], _rows_of(node))
        return self._packed.get(node) or self._joins[node]

    def _joined(self, parts: list[Node], rows: _Rows) -> Node:
        shapes = (self._sized((rows.total, *rows.row), group) for group in self._groups)
        flat = tuple(map(_reshaped, parts, shapes))
        return Node.make(Concat(0), flat, parts[0].origin, all(each.half for each in flat))

    def _part(self, node: Node, group: int) -> Node:
        if node in self._shared:
            return node
        if node not in self._copies:
            counts = [dims.substitute(_rows_of(node).total, symbols) for symbols in self._symbols]
            self._copies[node] = [
                _reshaped(
                    _view(Slice(0, sum(counts[:each]), counts[each]), self._packed[node]),
                    self._sized(node.shape, each),
                )
                for each in self._groups
            ]
        return self._copies[node][group]

    def _copy(self, node: Node, group: int) -> Node:
        op = with_sizes(node.op, self._symbols[group])
        if isinstance(op, Input):
            op = replace(op, name=in_group(op.name, group))
        inputs = tuple(self._part(each, group) for each in node.inputs)
        return Node.make(op, inputs, node.origin, node.half)

    def _packed_shape(self, rows: _Rows) -> Dims:
        return (sum(dims.substitute(rows.total, each) for each in self._symbols), *rows.row)

    def _sized(self, shape: Dims, group: int) -> Dims:
        return tuple(dims.substitute(size, self._symbols[group]) for size in shape)


def _view(op: Op, x: Node) -> Node:
    return Node.make(op, (x,), x.origin, x.half)


def _reshaped(x: Node, shape: Dims) -> Node:
    return x if x.shape == shape else _view(Reshape(shape), x)
