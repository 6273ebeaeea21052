"""A graph as a sequence of layers, between any two of which it can be cut.

A layer is what one kernel computes. A cut inside one would store a value that the whole model keeps
in registers. Views belong to no layer: each reader rematerialises them.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from npu.compiler.analysis.fusion import find_fusions
from npu.compiler.ir.graph import Graph, Node, under_views
from npu.compiler.ir.primitives import ConstantLike, Input, View
from npu.compiler.lowering.budget import row_bytes
from npu.hardware.spec import CardSpec
from npu.isa import dims
from npu.isa.memory import aligned

# The cuts must serve every shape, so they are chosen for one in which each free length is this.
_TYPICAL_LENGTH = 61


@dataclass(frozen=True)
class Layer:
    """`reads` are its live-in tensors. `outputs` names the model's outputs that it computes."""

    nodes: tuple[Node, ...]
    reads: tuple[Node, ...]
    outputs: tuple[str, ...]

    @property
    def constants(self) -> list[Node]:
        return [node for node in self.reads if node.data is not None]

    @property
    def operands(self) -> list[Node]:
        """What earlier layers have computed for it."""
        return [node for node in self.reads if _is_computed(node)]


def find_layers(graph: Graph, spec: CardSpec) -> list[Layer]:
    """In topological order. The graph must be static."""
    roots = _kernel_roots(graph, spec)
    members = defaultdict(list)
    for node in filter(_is_computed, graph.nodes):
        members[roots.get(node, node)].append(node)
    gives = defaultdict(list)
    for name, node in graph.outputs.items():
        gives[under_views(node)].append(name)
    layers = []
    for node in graph.nodes:
        if own := members.get(node):
            read = dict.fromkeys(under_views(each) for member in own for each in member.inputs)
            outside = tuple(each for each in read if each not in own)
            layers.append(Layer(tuple(own), outside, tuple(gives[node])))
        elif gives.get(node):  # An input or a constant, given back as it is.
            layers.append(Layer((), (node,), tuple(gives[node])))
    return layers


def constant_bytes(node: Node) -> int:
    return 0 if node.data is None else aligned(node.data.nbytes)


def typical_bytes(node: Node) -> int:
    return math.prod(map(_typical_length, node.shape)) * node.stored_type().size_bytes


def _is_computed(node: Node) -> bool:
    return not isinstance(node.op, Input | ConstantLike | View)


def _typical_length(dim: dims.Dim) -> int:
    try:
        return max(dims.evaluate(dim, defaultdict(lambda: _TYPICAL_LENGTH)), 0)
    except (ArithmeticError, ValueError):  # The model cannot take that length.
        return _TYPICAL_LENGTH


def _kernel_roots(graph: Graph, spec: CardSpec) -> dict[Node, Node]:
    """For each node that is fused, the result of its kernel."""
    originals: dict[Node, Node] = {}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        # Not `specialise`, which would refuse lengths that the model cannot take.
        typical = replace(node, inputs=inputs, shape=tuple(map(_typical_length, node.shape)))
        originals[typical] = node
        return typical

    fusions = find_fusions(graph.rewrite(rule), row_bytes(spec))
    return {
        originals[node]: originals[root]
        for root, fusion in fusions.items()
        for node in (*fusion.steps, fusion.contraction)
        if node
    }
