"""Operator fusion: groups the nodes into fusions, each a kernel that computes one stored tensor.

A fusion is elementwise nodes around either one contraction (its epilogue: bias, activation and
residual) or any number of reductions over the same rows (a softmax, a layer norm). Intermediate
values never leave FP32 registers, so a tensor that is rounded to FP16 always ends its fusion.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Contract, Fusable, Reduce, View, fixed
from npu.isa import dims
from npu.isa.dims import Estimate
from npu.isa.dtypes import Array
from npu.isa.instructions import MAX_VECTOR_INPUTS, MAX_VECTOR_STEPS
from npu.isa.tile import Shape

# Each view of a chain asks for its `scalar_value`, which would take quadratic time without a bound.
_MAX_VIEWS = 16

# The shape that a reduction works on, and the axes that it reduces.
Rows = tuple[Shape, tuple[int, ...]]


@dataclass
class Fusion:
    root: Node
    steps: list[Node] = field(default_factory=list)  # In reverse topological order.
    operands: dict[Node, None] = field(default_factory=dict)
    contraction: Node | None = None
    rows: Rows | None = None

    def take(self, node: Node) -> None:
        self.operands = self._operands_with(node)
        if isinstance(node.op, Contract):
            self.contraction = node
        else:
            self.steps.append(node)
            self.rows = _rows(node) or self.rows

    def _operands_with(self, node: Node) -> dict[Node, None]:
        added = () if isinstance(node.op, Contract) else node.inputs
        return dict.fromkeys(each for each in (*self.operands, *added) if each is not node)

    def has_room_for(self, node: Node, row_bytes: int | None, estimate: Estimate) -> bool:
        tiles = [each for each in self._operands_with(node) if scalar_value(each) is None]
        if len(tiles) >= MAX_VECTOR_INPUTS or len(self.steps) >= MAX_VECTOR_STEPS:
            return False
        if row_bytes is None:
            return True
        shape, axes = _rows(node) or self.rows or ((), ())
        row_length = math.prod(estimate(shape[axis]) for axis in axes)
        return row_length * sum(x.dtype.size_bytes for x in (*tiles, self.root)) <= row_bytes

    def suits(self, node: Node, statistic_of: Rows | None) -> bool:
        """`statistic_of` is the rows that `node` is computed from, if it has a value for each."""
        shape = self.root.shape
        if isinstance(node.op, Contract):
            return not self.contraction and not self.rows and node.shape == shape
        if rows := _rows(node):
            if self.rows:
                return rows == self.rows
            return not self.contraction and shape in (rows[0], node.shape)
        shapes = (shape, self.rows[0]) if self.rows else (shape,)
        return node.shape in shapes or bool(statistic_of and statistic_of[0] in shapes)


def scalar_value(node: Node) -> Array | None:
    """The scalar that it repeats, if it is a view of a constant of one element."""
    for _ in range(_MAX_VIEWS):
        if not isinstance(node.op, View):
            break
        node = node.inputs[0]
    return node.data if node.value is not None and node.value.size == 1 else None


def _rows(node: Node) -> Rows | None:
    return (fixed(node.inputs[0].shape), node.op.axes) if isinstance(node.op, Reduce) else None


def find_fusions(
    graph: Graph, row_bytes: int | None = None, estimate: Estimate = dims.typical
) -> dict[Node, Fusion]:
    """Each fusion by its root. A node joins its users' fusion, if they all have the same one.

    Without `row_bytes`, a row of any length fits. With it, a symbolic one counts as its `estimate`.
    """
    users = defaultdict(list)
    statistics: dict[Node, Rows | None] = {}
    for node in graph.nodes:
        statistics[node] = _rows(node)
        for each in node.inputs:
            users[each].append(node)
            if node.function and each.shape == node.shape:
                statistics[node] = statistics[node] or statistics[each]

    stored = {*graph.outputs.values(), *(node for node in graph.nodes if node.half)}
    fusions: dict[Node, Fusion] = {}
    root_of: dict[Node, Node] = {}  # Of the nodes whose operands can be in registers.
    for node in reversed(graph.nodes):
        if not isinstance(node.op, Fusable):
            continue
        root, *others = {root_of.get(user) for user in users[node]} or {None}
        fusion = fusions[root] if root and not others and node not in stored else None
        if not (
            fusion
            and fusion.suits(node, statistics[node])
            and fusion.has_room_for(node, row_bytes, estimate)
        ):
            fusion = fusions[node] = Fusion(node)
        fusion.take(node)
        if not isinstance(node.op, Contract):
            root_of[node] = fusion.root
    return fusions
