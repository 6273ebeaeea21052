"""Cuts a compiled graph into a subgraph for each of the model's ONNX nodes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from npu.compiler.ir.control import Control, Result
from npu.compiler.ir.graph import Graph, Node, in_order
from npu.compiler.ir.primitives import Constant, Input, Iota, Sizes
from npu.isa import dims
from npu.isa.dtypes import DType


@dataclass(frozen=True)
class NodeSubgraph:
    """`graph` computes `outputs` from `inputs`, and then a list of the values of `symbols`."""

    members: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    symbols: Sequence[str]
    graph: Graph


def with_computable_tensors(graph: Graph) -> Graph:
    """Drop named tensors that are constant, or need control flow that the outputs do not."""
    symbols = {name for node in graph.inputs for name in node.symbols}.union(graph.definitions)
    lost: set[Node] = set()
    for node in graph.unused:
        if isinstance(node.op, Control) or node.symbols - symbols or lost.intersection(node.inputs):
            lost.add(node)
    tensors = {name: x for name, x in graph.tensors.items() if x not in lost and x.data is None}
    return replace(graph, tensors=tensors)


def cut(graph: Graph, results: Sequence[Sequence[Node]]) -> list[NodeSubgraph]:
    """Each subgraph has the nodes that its `results` need and that no earlier one has."""
    siblings = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Result):
            siblings[node.inputs[0]].append(node)

    def needs(node: Node) -> list[Node]:
        return [*node.inputs, *graph.definitions_for(node)]

    taken, memberships = set(graph.inputs), []
    for roots in results:
        members = in_order(roots, needs, taken)
        # A loop runs once, so all its results belong together.
        members = in_order([*members, *(x for m in members for x in siblings[m])], needs, taken)
        taken.update(x for x in members if not isinstance(x.op, Constant | Sizes | Iota))
        memberships.append(members)

    parts: list[NodeSubgraph] = []
    wanted: set[Node] = set()
    mentioned: set[str] = set()
    for members, roots in zip(memberships[::-1], results[::-1], strict=True):
        outputs = list(dict.fromkeys([*roots, *(x for x in members if x in wanted)]))
        mentioned.update(name for x in outputs for size in x.shape for name in dims.symbols(size))
        parts.append(_part(members, outputs, graph.definitions, mentioned))
        wanted.update(parts[-1].inputs)
        mentioned.update(name for node in members for name in node.symbols)
    return parts[::-1]


def _part(
    members: Sequence[Node],
    outputs: Sequence[Node],
    definitions: Mapping[str, Node],
    mentioned: Iterable[str],
) -> NodeSubgraph:
    inside = set(members)
    operands = (*(x for node in members for x in node.inputs), *outputs)
    inputs = list(dict.fromkeys(x for x in operands if x not in inside))
    own = {x: Node.make(Input(x.origin, x.dtype, x.shape)) for x in inputs}
    for node in members:
        own[node] = node.with_inputs(tuple(own[x] for x in node.inputs))
    defined = {name: own[node] for name, node in definitions.items() if node in inside}
    symbols = sorted(defined.keys() & mentioned)
    sizes = Node.make(Sizes(tuple(map(dims.symbol, symbols)), DType.INT64, (len(symbols),)))
    results = {str(n): x for n, x in enumerate([*(own[x] for x in outputs), sizes])}
    graph = Graph(tuple(own[x] for x in inputs), results, defined)
    return NodeSubgraph(members, inputs, outputs, symbols, graph)
